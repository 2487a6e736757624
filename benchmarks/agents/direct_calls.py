"""A conversation for what has no agent loop: it makes the script's calls at once, and no more."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable

from benchmarks.agents.conversation import CancelledAsTask, History, Script


class DirectCalls(CancelledAsTask):
    def __init__(self, call: Callable[[dict[str, int]], Awaitable[str]], script: Script) -> None:
        self._call = call
        self._script = script

    async def run(self) -> None:
        calls = self._script.calls
        results = await asyncio.gather(*map(self._call, calls.values()))
        self._script.last_history = lambda: History(
            list(calls), dict(zip(calls, results, strict=True))
        )
