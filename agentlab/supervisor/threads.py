"""Runs a sync handler in a thread that the supervisor can outwait or abandon."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

import trio

from agentlab.kernel.endings import Ending

if TYPE_CHECKING:
    from agentlab.supervisor.actor import Actor


class ToolThread:
    """Stands in as the thread's limiter, because Trio releases that when the thread really ends.

    So the thread, not the actor's task, ends the call. The task is free to leave at a cancel,
    which is what makes `trio.from_thread.check_cancelled` work and abandoning possible. From then
    on `trio.testing.active_thread_count` misses the thread; its name, "agentlab tool NAME",
    marks it for as long as it works.
    """

    def __init__(self, actor: Actor) -> None:
        self._actor = actor
        self._ending: Ending | BaseException | None = None

    async def run(self) -> None:
        await trio.to_thread.run_sync(
            self._work,
            thread_name=f"agentlab tool {self._actor.name}",
            abandon_on_cancel=True,
            limiter=cast(trio.CapacityLimiter, self),
        )

    def _work(self) -> None:
        try:
            self._ending = self._actor.run_sync()
        except BaseException as error:
            self._ending = error

    async def acquire_on_behalf_of(self, borrower: object) -> None:
        # No checkpoint: nothing may come between the decision to enter and the thread's start.
        self._actor.is_in_thread = True

    def release_on_behalf_of(self, borrower: object) -> None:
        ending, self._ending = self._ending, None
        if ending is None:  # The thread could not be started, and the task gets that error.
            self._actor.is_in_thread = False
        else:
            self._actor.end(ending)
