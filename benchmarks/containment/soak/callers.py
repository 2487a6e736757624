"""The soak's callers: they make each turn's calls, stop some of them, and have the turn audited."""

from __future__ import annotations

from collections import deque
from math import inf
from random import Random
from typing import Any, TypeVar

import trio

from agentlab import Signal, Supervisor
from benchmarks.containment.soak.audit import audit
from benchmarks.containment.soak.ledger import Entry, Ledger, Turn
from benchmarks.containment.soak.plans import TICK, Plan, draw_turn

T = TypeVar("T")

CALLERS = 32


class Callers:
    def __init__(self, supervisor: Supervisor, ledger: Ledger, random: Random) -> None:
        self._supervisor = supervisor
        self._ledger = ledger
        self._random = random
        self.turns_taken = 0
        # Both are shared by all accounts. One is set and replaced now and then, the other never.
        self._shared_signal = Signal()
        self._lasting_signal = Signal()

    async def call_until(self, admitted: int, idle_accounts: deque[int]) -> None:
        async def take_turns() -> None:
            while self._ledger.admitted < admitted:
                number = idle_accounts.popleft()
                turn = Turn(f"account {number}", may_trip_breaker=number % 2 == 1)
                plans = draw_turn(self._random, may_trip_breaker=turn.may_trip_breaker)
                await self.take_turn(turn, plans)
                idle_accounts.append(number)

        async with trio.open_nursery() as nursery:
            for _ in range(min(CALLERS, len(idle_accounts))):
                nursery.start_soon(take_turns)

    async def take_turn(self, turn: Turn, plans: list[Plan]) -> None:
        self.turns_taken += 1
        self._ledger.turns[turn.account] = turn
        with (
            self._supervisor.events(account=turn.account, buffer=inf) as events,
            self._supervisor.diagnostics(account=turn.account, buffer=inf) as lates,
        ):
            async with trio.open_nursery() as nursery:
                for plan in plans:
                    caller = self._execute if plan.stop in ("scope", "nothing") else self._start
                    nursery.start_soon(caller, turn.add(plan), turn)
                if self._random.random() < 0.3:
                    await self._set_a_signal(turn)
            await turn.wait_until_closed()
        for kind, detail in audit(turn, _buffered(events), _buffered(lates)):
            self._ledger.fault(kind, detail)
        del self._ledger.turns[turn.account]

    async def _set_a_signal(self, turn: Turn) -> None:
        if ticks := self._random.randint(0, 20):
            await trio.sleep(ticks * TICK)
        chance = self._random.random()
        if chance < 0.1:
            await trio.to_thread.run_sync(turn.signal.cancel)
        elif chance < 0.2:
            signal, self._shared_signal = self._shared_signal, Signal()
            signal.cancel()
        else:
            turn.signal.cancel()

    def _prepare(self, entry: Entry, turn: Turn) -> tuple[str, dict[str, Any], dict[str, Any]]:
        plan = entry.plan
        entry.signal = {
            "turn_signal": turn.signal,
            "shared_signal": self._shared_signal,
            "lasting_signal": self._lasting_signal,
        }.get(plan.stop)
        self._ledger.admitting = entry
        return (
            f"invented {self._ledger.admitted}" if plan.tool == "invented" else plan.tool,
            entry.result if plan.is_valid else {"key": "not a number"},
            {
                "account": turn.account,
                "run_id": plan.run_id,
                "timeout": plan.timeout,
                "signal": entry.signal,
            },
        )

    async def _execute(self, entry: Entry, turn: Turn) -> None:
        name, arguments, options = self._prepare(entry, turn)
        entry.was_asked_to_stop = entry.plan.stop == "scope"
        patience = entry.plan.stop_after * TICK if entry.was_asked_to_stop else inf
        with trio.move_on_after(patience) as scope:
            entry.report = await self._supervisor.execute_with_outcome(name, arguments, **options)
        if scope.cancelled_caught:
            entry.note_owner_cancelled()

    async def _start(self, entry: Entry, turn: Turn) -> None:
        name, arguments, options = self._prepare(entry, turn)
        call, plan = self._supervisor.start(name, arguments, **options), entry.plan
        if plan.stop in ("handle", "run"):
            if plan.stop_after:
                await trio.sleep(plan.stop_after * TICK)
            if plan.stop == "handle":
                _note_cancel([entry])
                call.cancel()
            else:
                admitted = turn.by_execution_id.values()
                _note_cancel([each for each in admitted if each.plan.run_id == plan.run_id])
                self._supervisor.cancel(account=turn.account, run_id=plan.run_id)
        entry.report = await call.wait()
        await call.finished()
        if entry.times_entered and not entry.has_ended:
            self._ledger.fault("dishonest", f"finished() returned early: {entry}")
        if plan.is_withheld:
            entry.was_undelivered = True
            call.withhold()
            call.withhold()


def _note_cancel(entries: list[Entry]) -> None:
    for entry in entries:
        entry.was_asked_to_stop = True
        # A thread may end at any moment, so only a task is sure to be caught in its handler.
        if entry.times_entered and not entry.has_ended and entry.plan.tool != "thread":
            entry.must_be_stopped = True


def _buffered(channel: trio.MemoryReceiveChannel[T]) -> list[T]:
    return [channel.receive_nowait() for _ in range(channel.statistics().current_buffer_used)]
