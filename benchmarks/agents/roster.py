"""Which runtimes take part, and how each is imported."""

from __future__ import annotations

import importlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec

from benchmarks import results
from benchmarks.agents.conversation import OpenLoop
from benchmarks.experiment import Skipped
from benchmarks.loops import Loop

TELEMETRY_OFF = {
    "ANTHROPIC_OPEN_TELEMETRY": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "LANGSMITH_TRACING": "false",
    "LANGSMITH_TRACING_V2": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
}


@dataclass(frozen=True)
class Contender:
    name: str
    adapter: str
    loop: Loop
    # What a user imports to get it.
    module: str
    has_model: bool = True

    @property
    def is_installed(self) -> bool:
        return find_spec(self.module.partition(".")[0]) is not None

    def load(self) -> OpenLoop:
        os.environ.update(TELEMETRY_OFF)
        open_loop: OpenLoop = importlib.import_module(f"benchmarks.agents.{self.adapter}").open_loop
        return open_loop


AGENTLAB = Contender(results.AGENTLAB, "with_agentlab", "trio", "agentlab")
PYDANTIC_AI = Contender(results.PYDANTIC_AI, "with_pydantic_ai", "asyncio", "pydantic_ai")
OPENAI_AGENTS = Contender(results.OPENAI_AGENTS, "with_openai_agents", "asyncio", "agents")
LANGGRAPH = Contender(results.LANGGRAPH, "with_langgraph", "asyncio", "langgraph.prebuilt")
MCP_SDK = Contender(results.MCP_SDK, "with_mcp", "asyncio", "mcp", has_model=False)
AGENTLAB_ON_SDK = Contender(results.AGENTLAB_ON_SDK, "with_agentlab_on_sdk", "trio", "anthropic")
SDK_RUNNER = Contender(results.SDK_RUNNER, "with_sdk_runner", "asyncio", "anthropic")
BARE_TRIO = Contender(results.BARE_TRIO, "with_bare_trio", "trio", "trio", has_model=False)
BARE_ASYNCIO = Contender(
    results.BARE_ASYNCIO, "with_bare_asyncio", "asyncio", "asyncio", has_model=False
)

IN_PROCESS = (AGENTLAB, PYDANTIC_AI, OPENAI_AGENTS, LANGGRAPH)
ON_THE_SDK = (AGENTLAB_ON_SDK, SDK_RUNNER)


def installed(*contenders: Contender) -> list[Contender]:
    return [contender for contender in contenders if contender.is_installed]


def missing(*contenders: Contender) -> Iterator[Skipped]:
    for contender in contenders:
        if not contender.is_installed:
            yield Skipped(f"{contender.name}: not installed; it is in the dependency group peers")
