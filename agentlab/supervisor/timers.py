"""Deadlines and graces, for the supervisor task to wake on."""

from __future__ import annotations

import heapq
from collections import OrderedDict
from collections.abc import Iterator
from itertools import count
from math import inf
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from agentlab.supervisor.actor import Actor

# [due, tie-breaker, actor], with None for the actor once it is cleared.
Timer = list[Any]


class Timers:
    def __init__(self, grace: float) -> None:
        self._grace = grace
        self._deadlines: list[Timer] = []
        self._cleared = 0
        self._order = count()
        # All graces are equally long, so they fall due in the order that they began.
        self._graces: OrderedDict[Actor, float] = OrderedDict()
        self._beginning: dict[Actor, None] = {}
        self._just_begun: dict[Actor, None] = {}

    def __bool__(self) -> bool:
        return bool(self._deadlines or self._graces or self._beginning)

    def tighten(self, actor: Actor, due: float) -> None:
        if actor.deadline <= due:
            return
        self.clear_deadline(actor)
        actor.deadline = due
        actor.timer = [due, next(self._order), actor]
        heapq.heappush(self._deadlines, actor.timer)

    def clear_deadline(self, actor: Actor) -> None:
        if actor.timer is None:
            return
        actor.timer[2] = None
        actor.timer = None
        self._cleared += 1
        if 2 * self._cleared > len(self._deadlines):
            self._deadlines = [entry for entry in self._deadlines if entry[2] is not None]
            heapq.heapify(self._deadlines)
            self._cleared = 0

    def request_grace(self, actor: Actor) -> None:
        self._beginning[actor] = None

    def begin_graces(self, now: float) -> None:
        """Called last in a round, so that a mass cancel's own bookkeeping uses up no grace."""
        for actor in self._beginning:
            self._graces[actor] = now + self._grace
        self._just_begun, self._beginning = self._beginning, {}

    def clear_grace(self, actor: Actor) -> None:
        self._beginning.pop(actor, None)
        self._just_begun.pop(actor, None)
        self._graces.pop(actor, None)

    def pop_overdue(self, now: float) -> Iterator[Actor]:
        while self._next_deadline() <= now:
            actor = heapq.heappop(self._deadlines)[2]
            actor.timer = None
            yield actor

    def pop_out_of_grace(self, now: float) -> Iterator[Actor]:
        """Spares graces from the last round: after a stall, their actors may not have run yet."""
        while self._next_grace() <= now and next(iter(self._graces)) not in self._just_begun:
            yield self._graces.popitem(last=False)[0]

    def next_due(self) -> float:
        return min(self._next_deadline(), self._next_grace())

    def _next_deadline(self) -> float:
        while self._deadlines and self._deadlines[0][2] is None:
            heapq.heappop(self._deadlines)
            self._cleared -= 1
        return self._deadlines[0][0] if self._deadlines else inf

    def _next_grace(self) -> float:
        return next(iter(self._graces.values()), inf)
