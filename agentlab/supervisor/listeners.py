"""Subscribers' channels and the host's observers. Neither can hold up or change a call."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import inf
from typing import Generic, TypeVar, final

import msgspec
import trio

from agentlab._checks import check_account, check_count, check_id
from agentlab.outcomes import CallAdmitted, Outcome
from agentlab.tools.tool import is_async_callable

T = TypeVar("T")


def check_callback(callback: object) -> None:
    if not callable(callback) or is_async_callable(callback):
        raise TypeError(f"a callback must be a plain, synchronous function, not {callback!r}")


@final
class Observer(msgspec.Struct, frozen=True, eq=False):
    on_settle: Callable[[Outcome], object]
    on_admit: Callable[[CallAdmitted], object] | None
    on_late: Callable[[Outcome], object] | None


class Topic(Generic[T]):
    """Channels by account, and within an account by run id, or None for all of its runs."""

    def __init__(self) -> None:
        self.accounts: dict[str, dict[str | None, dict[trio.MemorySendChannel[T], None]]] = {}

    @contextmanager
    @trio.lowlevel.enable_ki_protection
    def subscribe(
        self, account: str, run_id: str | None, buffer: float
    ) -> Iterator[trio.MemoryReceiveChannel[T]]:
        check_account(account)
        check_id("run_id", run_id)
        if buffer != inf:
            check_count("buffer", buffer, least=0)
        send, receive = trio.open_memory_channel[T](inf if buffer == inf else buffer)
        runs = self.accounts.setdefault(account, {})
        channels = runs.setdefault(run_id, {})
        channels[send] = None
        try:
            # Only the sending end closes, so what was buffered can still be read.
            with send:
                yield receive
        finally:
            del channels[send]
            if not channels:
                del runs[run_id]
                if not runs:
                    del self.accounts[account]

    def publish(self, account: str, run_id: str | None, item: T) -> tuple[int, int]:
        """How many subscribers got it, and how many were full."""
        runs = self.accounts.get(account, {})
        delivered = dropped = 0
        for key in (None,) if run_id is None else (None, run_id):
            for channel in runs.get(key, ()):
                try:
                    channel.send_nowait(item)
                    delivered += 1
                except trio.WouldBlock:
                    dropped += 1
                except (trio.BrokenResourceError, trio.ClosedResourceError):
                    pass
        return delivered, dropped

    def close(self) -> None:
        for runs in self.accounts.values():
            for channels in runs.values():
                for channel in channels:
                    channel.close()
