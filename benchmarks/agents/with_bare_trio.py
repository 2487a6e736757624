"""Tool calls under `trio.move_on_after`, for the behaviour table."""

from __future__ import annotations

import inspect
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from math import inf

import trio

from benchmarks.agents.conversation import Conversation, History, NewConversation, Script, Setup


class _Calls(Conversation):
    def __init__(self, setup: Setup, script: Script) -> None:
        self._setup = setup
        self._script = script
        self._results = dict.fromkeys(script.calls, "timed out")

    async def _call(self, call_id: str) -> None:
        call = partial(self._setup.function, **self._script.calls[call_id])
        with trio.move_on_after(self._setup.timeout or inf):
            if inspect.iscoroutinefunction(call):
                self._results[call_id] = await call()
            else:
                self._results[call_id] = await trio.to_thread.run_sync(call, abandon_on_cancel=True)

    async def ask(self) -> None:
        async with trio.open_nursery() as self._nursery:
            for call_id in self._results:
                self._nursery.start_soon(self._call, call_id)
        self._script.last_history = partial(History, list(self._results), self._results)

    def cancel(self) -> None:
        self._nursery.cancel_scope.cancel()


@asynccontextmanager
async def open_loop(setup: Setup) -> AsyncIterator[NewConversation]:
    yield partial(_Calls, setup)
