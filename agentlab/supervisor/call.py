"""The handle that `Supervisor.start` returns."""

from __future__ import annotations

from collections.abc import Callable
from typing import final

import trio

from agentlab.outcomes import Report
from agentlab.supervisor.actor import Actor
from agentlab.supervisor.listeners import check_callback
from agentlab.supervisor.settlement import Message, Phase


@final
class Call:
    """A call that runs, and is counted, whether or not anybody waits for it."""

    __slots__ = ("_actor",)

    def __init__(self, actor: Actor) -> None:
        self._actor = actor

    def __repr__(self) -> str:
        state = "unsettled" if self.report is None else self.report.outcome.status
        return f"<Call {self.execution_id} of {self.tool!r}: {state}>"

    @property
    def execution_id(self) -> str:
        return self._actor.execution_id

    @property
    def tool(self) -> str:
        return self._actor.name

    @property
    def account(self) -> str:
        return self._actor.account

    @property
    def call_id(self) -> str | None:
        return self._actor.call_id

    @property
    def run_id(self) -> str | None:
        return self._actor.run_id

    @property
    def report(self) -> Report | None:
        """None until the call has settled."""
        return self._actor.settlement

    def cancel(self, reason: object = None) -> None:
        """Ask the call to stop, from any thread. After its end, this does nothing."""
        self._actor.cancel(reason)

    @trio.lowlevel.enable_ki_protection
    async def wait(self) -> Report:
        """Wait until the call has settled. Cancelling this cancels only the wait."""
        return await self._actor.wait_settled()

    @trio.lowlevel.enable_ki_protection
    async def finished(self) -> None:
        """Wait until the call has settled and its work here has really ended.

        Cancelling this cancels only the wait.
        """
        actor = self._actor
        if actor.phase in (Phase.FINISHED, Phase.REPORTED):
            await trio.lowlevel.checkpoint()
            return
        if actor.finished is None:
            actor.finished = trio.Event()
        await actor.finished.wait()

    def on_settled(self, callback: Callable[[Report], object]) -> None:
        """Call `callback(report)` once, like an observer, or now if the call has settled."""
        check_callback(callback)
        actor = self._actor
        if actor.settlement is None:
            actor.callbacks += (callback,)
        else:
            actor.runtime.notify(callback, actor.settlement)

    @trio.lowlevel.enable_ki_protection
    def withhold(self) -> None:
        """Send the settled result to its account's diagnostics, because it cannot be delivered.

        A call gives at most one late settlement, so this does nothing where one has been sent,
        or where the call lingers and its end will send one.
        """
        if self._actor.settlement is None:
            raise RuntimeError("only a settled call can be withheld: `await call.wait()` first")
        self._actor.runtime.post_from_any_thread(self._actor, Message.WITHHOLD)
