"""Tool calls under `asyncio.timeout`, for the behaviour table."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from benchmarks.agents.conversation import NewConversation, Setup
from benchmarks.agents.direct_calls import DirectCalls


@asynccontextmanager
async def open_loop(setup: Setup) -> AsyncIterator[NewConversation]:
    async def call(arguments: dict[str, int]) -> str:
        try:
            async with asyncio.timeout(setup.timeout):
                return str(await setup.as_async()(**arguments))
        except TimeoutError:
            return "timed out"

    yield partial(DirectCalls, call)
