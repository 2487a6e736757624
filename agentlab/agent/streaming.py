"""Drives a run in a task of its own, and hands out its events."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from math import inf
from typing import final

import trio

from agentlab import CallProgress, CallSettled, CallStarted
from agentlab.agent.results import RunFinished, StreamEvent
from agentlab.agent.run import Run

# Past this many unread events, progress is dropped. No other event ever is.
MAX_UNREAD_FOR_PROGRESS = 10_000

_CallEvents = trio.MemoryReceiveChannel[CallStarted | CallProgress | CallSettled]


@final
class _EventStream(trio.abc.ReceiveChannel[StreamEvent]):
    """The run's events, and then its exception if it had one."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._send, self._receive = trio.open_memory_channel[StreamEvent](inf)
        self._call_events: _CallEvents | None = None
        self.unraised: BaseException | None = None

    async def receive(self) -> StreamEvent:
        try:
            return await self._receive.receive()
        except trio.EndOfChannel:
            if self.unraised is None:
                raise
        error, self.unraised = self.unraised, None
        raise error

    async def aclose(self) -> None:
        self._run.cancel()
        await self._receive.aclose()

    def emit(self, event: StreamEvent) -> None:
        with suppress(trio.BrokenResourceError):
            self._send.send_nowait(event)

    async def catch_up(self) -> None:
        # The relay holds no event exactly while it waits for one.
        while self._call_events and not self._call_events.statistics().tasks_waiting_receive:
            await trio.lowlevel.checkpoint()

    async def _relay(self, call_events: _CallEvents) -> None:
        # Shielded, so that it passes on the settlements which a cancel causes.
        with trio.CancelScope(shield=True), suppress(trio.EndOfChannel):
            while True:
                try:
                    event = call_events.receive_nowait()
                except trio.WouldBlock:
                    event = await call_events.receive()
                if (
                    not isinstance(event, CallProgress)
                    or self._send.statistics().current_buffer_used < MAX_UNREAD_FOR_PROGRESS
                ):
                    self.emit(event)
        self._call_events = None

    @trio.lowlevel.enable_ki_protection
    async def produce(self) -> None:
        run, conversation = self._run, self._run.conversation
        result = None
        with self._send:
            async with trio.open_nursery() as nursery:
                try:
                    with conversation.settings.supervisor.events(
                        account=conversation.account, run_id=run.id, buffer=inf
                    ) as self._call_events:
                        nursery.start_soon(self._relay, self._call_events, name="agentlab relay")
                        result = await run.drive(self)
                except trio.Cancelled:
                    raise
                except BaseException as error:
                    self.unraised = error
                finally:
                    run.is_over = True
            if result is not None:
                self.emit(RunFinished(result))


@asynccontextmanager
@trio.lowlevel.enable_ki_protection
async def open_stream(run: Run) -> AsyncIterator[trio.abc.ReceiveChannel[StreamEvent]]:
    stream = _EventStream(run)
    # Kept out of the nursery, which would wrap it in a group.
    error: BaseException | None = None
    async with trio.open_nursery() as nursery:
        nursery.start_soon(stream.produce, name="agentlab run")
        try:
            await trio.lowlevel.checkpoint()
            yield stream
        except BaseException as raised:
            error = raised
        run.cancel()
        nursery.cancel_scope.shield = True
    if error is None:
        error, stream.unraised = stream.unraised, None
    if error is not None:
        try:
            raise error
        finally:
            del error  # Its traceback refers to this frame.
    await trio.lowlevel.checkpoint_if_cancelled()
