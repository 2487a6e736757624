"""`agentlab chat`: talk to a Claude model that can call your tools."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any, final

import click
import trio
from rich.console import Group
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from agentlab import (
    CallProgress,
    CallSettled,
    CallStarted,
    ProviderError,
    Report,
    ToolRegistry,
    open_supervisor,
)
from agentlab.agent import Agent, RunFinished, StreamEvent, TextDelta
from agentlab.cli.display import open_console, outcome_text, plain, plain_json
from agentlab.cli.loading import InputError, load_registry
from agentlab.cli.options import checked_seconds

if TYPE_CHECKING:
    import anthropic

_PREVIEW_CHARS = 200
_MAX_LIVE_ROWS = 10


@final
class _Transcript:
    """Prints the conversation. On a terminal, each running call has a row that updates in place."""

    def __init__(self) -> None:
        self._console = open_console()
        self._running: dict[str, Text] = {}
        self._shown: set[str] = set()
        self._spinner = Spinner("dots")
        self._live: Live | None = None
        self._is_mid_line = False

    def show(self, event: StreamEvent) -> None:
        match event:
            case TextDelta(text):
                self.write(plain(text))
            case CallStarted():
                self._update(event, "running")
            case CallProgress():
                self._update(event, f"running {_preview(event.data)}")
            case CallSettled():
                self.show_report(event.report)
            case RunFinished(result) if result.stop_reason not in ("end_turn", "idle"):
                self.note(f"stopped: {result.stop_reason}")

    def show_report(self, report: Report) -> None:
        outcome = report.outcome
        if outcome.execution_id in self._shown:  # A background call comes by hook and by event.
            return
        self._shown.add(outcome.execution_id)
        self._running.pop(outcome.execution_id, None)
        result = "" if outcome.error else f": {_preview(report.result)}"
        self._print(Text.assemble(_label(outcome.tool), outcome_text(outcome), result))

    def note(self, text: str, style: str = "dim") -> None:
        self._print(Text(f"[{plain(text, one_line=True)}]", style))

    def write(self, text: str) -> None:
        self._stop_live()
        print(text, end="", flush=True)
        self._is_mid_line = not text.endswith("\n")

    def note_line_ended(self) -> None:
        """The terminal has echoed the user's newline."""
        self._is_mid_line = False

    def end_run(self) -> None:
        self._stop_live()
        self._end_line()

    def _update(self, event: CallStarted | CallProgress, status: str) -> None:
        row = Text.assemble(_label(event.tool), status)
        if not self._console.is_interactive:
            self._print(row)
        elif event.execution_id not in self._shown:
            self._running[event.execution_id] = row
            if self._live is None:
                self._end_line()
                self._live = Live(console=self._console, get_renderable=self._rows, transient=True)
                self._live.start(refresh=True)

    def _rows(self) -> Group:
        rows = list(self._running.values())
        if len(rows) > _MAX_LIVE_ROWS:
            rows[_MAX_LIVE_ROWS:] = [Text(f"  and {len(rows) - _MAX_LIVE_ROWS} more")]
        frame = self._spinner.render(self._console.get_time())
        return Group(*(Text.assemble(row, " ", str(frame)) for row in rows))

    def _print(self, line: Text) -> None:
        self._end_line()
        self._console.print(line, soft_wrap=True)

    def _end_line(self) -> None:
        if self._is_mid_line:
            self.write("\n")

    def _stop_live(self) -> None:
        if self._live is not None:
            self._live.stop()
            self._live = None


def _label(tool: str) -> Text:
    return Text(f"  {plain(tool[:_PREVIEW_CHARS], one_line=True)} ", "bold")


def _preview(value: Any) -> str:
    text = plain_json(value)
    return text if len(text) <= _PREVIEW_CHARS else f"{text[:_PREVIEW_CHARS]}..."


@final
class _Chat:
    def __init__(self, agent: Agent, transcript: _Transcript) -> None:
        self._agent = agent
        self._transcript = transcript
        self._is_interactive = sys.stdin.isatty()
        self._is_at_prompt = False
        self._scope = trio.CancelScope()
        self._exit_status = 0

    async def run(self) -> int:
        with trio.open_signal_receiver(signal.SIGINT) as interrupts:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._handle, interrupts)
                try:
                    with self._scope:
                        await self._converse()
                except BrokenPipeError:  # As in `agentlab chat ... | head`.
                    self._exit_status = 1
                nursery.cancel_scope.cancel()
        return self._exit_status

    async def _converse(self) -> None:
        if self._is_interactive:
            self._transcript.note("Ctrl-C cancels a turn. Ctrl-D leaves.")
        while line := await self._read_line():
            if line.strip() or self._agent.background_calls:
                await self._take_turn(line.strip() or None)
        while not self._is_interactive and not self._exit_status and self._agent.background_calls:
            await self._take_turn(None)
        self._transcript.end_run()

    async def _read_line(self) -> str:
        if self._is_interactive:
            if count := len(self._agent.background_calls):
                self._transcript.note(f"{count} in the background: Enter waits, Ctrl-C cancels")
            self._transcript.write("> ")
        self._is_at_prompt = True
        line = await trio.to_thread.run_sync(_read_raw_line, abandon_on_cancel=True)
        self._is_at_prompt = False
        if line.endswith(b"\n"):
            self._transcript.note_line_ended()
        return line.decode(sys.stdin.encoding, "replace")

    async def _take_turn(self, prompt: str | None) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        try:
            # Ctrl-C ends a turn through the agent, so that its calls' outcomes are still shown.
            with trio.CancelScope(shield=True):
                async with self._agent.stream(prompt) as events:
                    async for event in events:
                        self._transcript.show(event)
        except ProviderError as error:
            self._transcript.note(f"error: {error}", "red")
            if not self._is_interactive:
                self._exit_status = self._exit_status or 1
        finally:
            self._transcript.end_run()

    async def _handle(self, interrupts: AsyncIterator[int]) -> None:
        async for _ in interrupts:
            if not self._is_interactive:
                self._exit_status = 128 + signal.SIGINT
                self._scope.cancel()
                self._agent.cancel()
            elif self._is_at_prompt:
                count = self._agent.cancel_background()
                self._transcript.note(f"cancelled {count}" if count else "Ctrl-D leaves.")
                self._transcript.write("> ")
            else:
                self._agent.cancel()


def _read_raw_line() -> bytes:
    # Unbuffered: an abandoned thread would hold the buffer's lock while Python exits.
    line = bytearray()
    while not line.endswith(b"\n") and (byte := os.read(sys.stdin.fileno(), 1)):
        line += byte
    return bytes(line)


def _open_client() -> anthropic.AsyncAnthropic:
    # Imported here, since it takes seconds and `agentlab --help` imports this module.
    import anthropic

    try:
        client = anthropic.AsyncAnthropic()
    except anthropic.AnthropicError as error:
        raise InputError(f"cannot load the API credentials: {error}") from None
    if not (client.api_key or client.auth_token or client.credentials):
        raise InputError("there is no API key: set ANTHROPIC_API_KEY")
    return client


async def _chat(
    registry: ToolRegistry,
    client: anthropic.AsyncAnthropic,
    timeout: float | None,
    provider_options: dict[str, Any],
    agent_options: dict[str, Any],
) -> int:
    from agentlab.agent.anthropic import AnthropicProvider

    transcript = _Transcript()
    async with client, open_supervisor(registry, timeout=timeout) as supervisor:
        try:
            provider = AnthropicProvider(client=client, **provider_options)
            agent = Agent(supervisor, provider, on_settled=transcript.show_report, **agent_options)
        except (TypeError, ValueError) as error:
            raise InputError(str(error)) from None
        return await _Chat(agent, transcript).run()


@click.command()
@click.argument("target", metavar="FILE_OR_MODULE")
@click.option("--model", default="claude-sonnet-5-6", show_default=True, help="The model to ask.")
@click.option("--system", help="The system prompt.")
@click.option("--account", default="default", show_default=True, help="Whose calls these are.")
@click.option("--timeout", type=float, callback=checked_seconds, help="Seconds for each tool call.")
@click.option("--max-tokens", default=4096, show_default=True, help="Tokens in one response.")
@click.option("--max-turns", default=25, show_default=True, help="Requests for one message.")
def command(
    target: str, model: str, max_tokens: int, timeout: float | None, **agent_options: Any
) -> None:
    """Talk to a Claude model that can call your tools.

    Each line is one message. Ctrl-C cancels the turn and keeps the conversation, and Ctrl-D
    leaves. The key comes from ANTHROPIC_API_KEY.
    """
    registry = load_registry(target)
    provider_options = {"model": model, "max_tokens": max_tokens}
    sys.exit(trio.run(_chat, registry, _open_client(), timeout, provider_options, agent_options))
