"""The Anthropic SDK's tool runner on a message thread, which sends only the new messages."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from anthropic import beta_async_tool

from benchmarks.agents.conversation import (
    TOOL_DESCRIPTION,
    TOOL_NAME,
    CancelledAsTask,
    NewConversation,
    Script,
    Setup,
)
from benchmarks.agents.messages_api import MODEL, ClientFor, open_clients


class _Conversation(CancelledAsTask):
    def __init__(self, setup: Setup, client_for: ClientFor, script: Script) -> None:
        function = setup.as_async()

        # The runner has no deadline for a tool, so the tool brings its own.
        async def with_timeout(a: int, b: int) -> str:
            async with asyncio.timeout(setup.timeout):
                return str(await function(a, b))

        tool = beta_async_tool(
            function if setup.timeout is None else with_timeout,
            name=TOOL_NAME,
            description=TOOL_DESCRIPTION,
        )
        client = client_for(script)
        self._thread = client.beta.messages.thread(model=MODEL, max_tokens=1024, tools=[tool])
        self._streams = setup.streams
        self._script = script

    async def run(self) -> None:
        self._thread.append({"role": "user", "content": "go"})
        if not self._streams:
            await self._thread.tool_runner().until_done()
            return
        runner = self._thread.tool_runner(stream=True)
        try:
            async for stream in runner:
                async for event in stream:
                    if event.type == "text":
                        self._script.note_text()
        finally:
            await runner.close()


@asynccontextmanager
async def open_loop(setup: Setup) -> AsyncIterator[NewConversation]:
    async with open_clients() as client_for:
        yield partial(_Conversation, setup, client_for)
