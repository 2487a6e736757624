"""What one request lets the model call, and whether the response kept to that."""

from __future__ import annotations

from typing import Any, final

from agentlab import ProviderError
from agentlab.agent.provider import ModelResponse, NamedTool, ToolChoice
from agentlab.agent.toolset import WireTool, checked_names

# A response that ends so is not over: it is sent back for the model to continue.
CONTINUED = ("pause_turn", "compaction")


@final
class Offer:
    def __init__(self, tools: dict[str, WireTool], choice: ToolChoice) -> None:
        self._real_names = {tool.wire_name: tool.name for tool in tools.values()}
        self.choice = self.wire_choice = choice
        if isinstance(choice, NamedTool):
            checked_names([choice.name], tools)
            tools = {choice.name: tools[choice.name]}
            self.wire_choice = NamedTool(tools[choice.name].wire_name)
        elif choice not in ("auto", "required", "none"):
            raise ValueError(
                f"tool_choice must be 'auto', 'required', 'none' or a NamedTool, not {choice!r}"
            )
        self.tools = tools
        self.by_wire_name = {tool.wire_name: tool for tool in tools.values()}

    @property
    def params(self) -> list[dict[str, Any]]:
        return [tool.param for tool in self.tools.values()]

    def real_name(self, wire_name: object) -> str:
        return self._real_names.get(wire_name, wire_name) if isinstance(wire_name, str) else ""

    def check(self, response: ModelResponse) -> None:
        """Raise `ProviderError` unless the response is whole and honours the choice."""
        if not isinstance(response, ModelResponse):
            raise TypeError(f"a provider returns a ModelResponse, not {type(response).__name__}")
        content, stop_reason, choice = response.content, response.stop_reason, self.choice
        if not isinstance(stop_reason, str):
            raise ProviderError("the response ended before the model had finished")
        if not isinstance(content, list) or not all(type(block) is dict for block in content):
            raise ProviderError("the response's content is not a list of blocks")
        if choice == "auto":
            return
        called = [self.real_name(b.get("name")) for b in content if b.get("type") == "tool_use"]
        if isinstance(choice, NamedTool):
            demand = f"the request demanded tool {choice.name!r}"
            is_met, forbidden = bool(called), [name for name in called if name != choice.name]
        elif choice == "required":
            demand = "the request demanded a tool call"
            is_met, forbidden = _calls_any_tool(response), []
        else:
            demand = "the request allowed no tool call"
            is_met, forbidden = True, called
        if forbidden:
            raise ProviderError(f"{demand}, but the model called {forbidden[0][:200]!r}")
        if not is_met and stop_reason not in CONTINUED:
            raise ProviderError(
                f"{demand}, but the model called none (stop reason {stop_reason!r})"
            )

    def choice_after(self, response: ModelResponse) -> ToolChoice:
        """A paused response is not over, so its choice stands, unless a native call has met it."""
        is_met = self.choice == "required" and _calls_any_tool(response)
        return self.choice if response.stop_reason in CONTINUED and not is_met else "auto"


def _calls_any_tool(response: ModelResponse) -> bool:
    return any(str(block.get("type")).endswith("tool_use") for block in response.content)
