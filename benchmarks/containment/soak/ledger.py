"""The soak's own books. They hold only open turns, so they cannot hide or fake a leak."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import trio

from agentlab import CallAdmitted, Outcome, Report, Signal
from benchmarks.containment.soak.plans import Plan


@dataclass(eq=False, slots=True)
class Entry:
    """Everything that was seen of one call, from outside the supervisor."""

    plan: Plan
    account: str
    key: int
    outer: Entry | None = None
    signal: Signal | None = None
    execution_id: str | None = None
    times_entered: int = 0
    has_ended: bool = False
    had_ended_at_settlement: bool = False
    was_asked_to_stop: bool = False
    must_be_stopped: bool = False
    was_undelivered: bool = False
    left_unsettled: bool = False
    report: Report | None = None
    outcomes: list[Outcome] = field(default_factory=list)
    late_outcomes: list[Outcome] = field(default_factory=list)
    settled: Signal = field(default_factory=Signal)

    @property
    def result(self) -> dict[str, Any]:
        """Both the call's arguments, and what its handler returns."""
        return {"account": self.account, "key": self.key}

    @property
    def late_settlements_due(self) -> int:
        outcome = self.outcomes[0]
        was_overruled = outcome.cancellation == "requested" and outcome.completion != "not_started"
        return int(was_overruled or self.was_undelivered)

    @property
    def is_closed(self) -> bool:
        if self.execution_id is None:
            return True
        return bool(self.outcomes) and len(self.late_outcomes) >= self.late_settlements_due

    def note_owner_cancelled(self) -> None:
        """`Cancelled` has come out of the wait for this call, which must have settled by now."""
        self.left_unsettled = self.execution_id is not None and not self.outcomes
        # Only a handler that ran, and ended by itself, has a result for its owner to miss.
        has_result = bool(self.times_entered and self.outcomes)
        self.was_undelivered = has_result and self.outcomes[0].cancellation == "none"


class Turn:
    """One account's calls. The account makes no others meanwhile."""

    def __init__(self, account: str, *, may_trip_breaker: bool) -> None:
        self.account = account
        self.may_trip_breaker = may_trip_breaker
        self.entries: list[Entry] = []
        self.by_execution_id: dict[str, Entry] = {}
        self.signal = Signal()
        self.changed = trio.lowlevel.ParkingLot()

    def add(self, plan: Plan, outer: Entry | None = None) -> Entry:
        self.entries.append(Entry(plan, self.account, len(self.entries), outer))
        return self.entries[-1]

    async def wait_until_closed(self) -> None:
        while not all(entry.is_closed for entry in self.entries):
            await self.changed.park()


class Ledger:
    def __init__(self) -> None:
        self.turns: dict[str, Turn] = {}
        # The call that is being admitted: nothing can run between noting it and `on_admit`.
        self.admitting: Entry | None = None
        self.admitted = 0
        self.totals: Counter[str] = Counter()
        self.endings: Counter[tuple[str, str, str]] = Counter()
        self.faults: Counter[str] = Counter()
        self.first_faults: dict[str, str] = {}

    def fault(self, kind: str, detail: object) -> None:
        self.faults[kind] += 1
        self.first_faults.setdefault(kind, str(detail))

    def entry(self, account: str, key: int) -> Entry:
        return self.turns[account].entries[key]

    def note_admission(self, event: CallAdmitted) -> None:
        entry, self.admitting = self.admitting, None
        self.admitted += 1
        if entry is None or entry.account != event.account:
            self.fault("crossed", f"nobody made {event}")
            return
        entry.execution_id = event.execution_id
        self.turns[entry.account].by_execution_id[event.execution_id] = entry

    def note_outcome(self, outcome: Outcome) -> None:
        self.totals[outcome.status] += 1
        code = outcome.error.code if outcome.error else "no error"
        self.endings[code, outcome.completion, outcome.cancellation] += 1
        if (entry := self._find(outcome)) is not None:
            entry.outcomes.append(outcome)
            entry.had_ended_at_settlement = entry.has_ended
            entry.settled.cancel()

    def note_late(self, outcome: Outcome) -> None:
        self.totals["late"] += 1
        if (entry := self._find(outcome)) is not None:
            entry.late_outcomes.append(outcome)

    def _find(self, outcome: Outcome) -> Entry | None:
        turn = self.turns.get(outcome.account)
        if turn is None or outcome.execution_id not in turn.by_execution_id:
            self.fault("twice", f"no open call of its account matches {outcome}")
            return None
        turn.changed.unpark_all()
        return turn.by_execution_id[outcome.execution_id]
