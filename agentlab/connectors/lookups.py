"""Fetches credentials in tasks that belong to the connector, so that callers can share them."""

from __future__ import annotations

import copy
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

import trio

from agentlab.connectors.errors import Fault, report_raise

_T = TypeVar("_T")


class Lookup(Generic[_T]):
    value: _T

    def __init__(self) -> None:
        self.fault: Fault | None = None
        self.done = trio.Event()


class Lookups:
    def __init__(self, nursery: trio.Nursery, *, timeout: float) -> None:
        self._nursery = nursery
        self._timeout = timeout
        self._graces: dict[trio.CancelScope, float] = {}
        self._closed = False

    async def share(
        self,
        running: dict[str, Lookup[_T]],
        account: str,
        work: Callable[[], Awaitable[_T]],
        *,
        grace: float = 0.0,
    ) -> _T:
        """Join the account's lookup in `running`, or start one. Cancelling cancels only the wait.

        `grace` is how long the work may go on once the connector closes.
        """
        if self._closed:
            raise Fault("the connector was closed")
        lookup = running.get(account)
        if lookup is None:
            lookup = running[account] = Lookup()
            scope = trio.CancelScope(deadline=trio.current_time() + self._timeout, shield=True)
            self._graces[scope] = grace

            async def run() -> None:
                try:
                    await self._run(lookup, work, scope)
                finally:
                    del running[account], self._graces[scope]
                    lookup.done.set()

            self._nursery.start_soon(run, name="agentlab.connectors: credentials")
        await lookup.done.wait()
        if lookup.fault is not None:
            raise copy.copy(lookup.fault)
        return lookup.value

    def close(self) -> None:
        self._closed = True
        for scope, grace in self._graces.items():
            scope.deadline = min(scope.deadline, trio.current_time() + grace)

    async def _run(
        self, lookup: Lookup[_T], work: Callable[[], Awaitable[_T]], scope: trio.CancelScope
    ) -> None:
        lookup.fault = Fault("the lookup was interrupted")
        try:
            with scope:
                lookup.value = await work()
                lookup.fault = None
        except Fault as fault:
            lookup.fault = copy.copy(fault)
        except Exception as error:
            lookup.fault = Fault(report_raise("the host's credential callback", error))
        if scope.cancelled_caught and not self._closed:
            lookup.fault = Fault(f"auth_timeout, {self._timeout:g} s, passed", timed_out=True)
