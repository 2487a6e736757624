"""Concurrency limits, and the fair queue in front of them.

A call needs one slot in each of several pools, and takes them all at once or none. One account's
calls with the same needs wait in one lane, and a lane is parked at a pool that is full. So a
freed slot looks only at lanes that it can help, and serves their accounts in turn.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable
from itertools import count
from typing import final

import msgspec
import trio

from agentlab._checks import check_count
from agentlab.tools.tool import ToolSpec

# A pool is its name and size. Pools that accounts share come first, so they choose first.
Pool = tuple[Hashable, int]
Needs = tuple[Pool, ...]


@final
class Limits(msgspec.Struct, frozen=True, kw_only=True):
    max_concurrency: int | None
    max_concurrency_per_account: int | None
    max_queued: int | None
    max_queued_per_account: int | None
    max_threads: int | None
    max_threads_per_account: int | None
    max_processes: int | None
    max_processes_per_account: int | None

    def __post_init__(self) -> None:
        for name, value in msgspec.structs.asdict(self).items():
            if value is not None:
                check_count(name, value, least=0 if "queued" in name else 1)

    def needs(self, spec: ToolSpec, account: str) -> Needs:
        workers = own_workers = None
        if spec.place == "thread":
            workers, own_workers = self.max_threads, self.max_threads_per_account
        elif spec.place == "process":
            workers, own_workers = self.max_processes, self.max_processes_per_account
        pools = (
            ("calls", self.max_concurrency),
            (spec.place, workers),
            (("tool", spec.name), spec.max_concurrency),
            (("calls", account), self.max_concurrency_per_account),
            ((spec.place, account), own_workers),
        )
        return tuple([(name, size) for name, size in pools if size is not None])


@final
class Ticket:
    """One call's place in the queue, and then its slots."""

    __slots__ = ("account", "granted", "holds", "lane", "lender", "needs", "order", "queued")

    def __init__(self, account: str, needs: Needs, lender: Ticket | None) -> None:
        self.account = account
        self.needs = needs
        # The ticket of the call that made this one with `invocation.call`.
        self.lender = lender
        self.queued = False
        self.lane: _Lane | None = None
        self.granted: trio.Event | None = None
        # The call itself and its unfinished inner calls, which may be using its slots.
        self.holds = 0
        self.order = 0


class _Lane:
    __slots__ = ("key", "parked_at", "tickets")

    def __init__(self, key: tuple[str, Needs]) -> None:
        self.key = key
        self.tickets: OrderedDict[Ticket, None] = OrderedDict()
        self.parked_at: Hashable = None

    def oldest(self) -> Ticket:
        return next(iter(self.tickets))


class Slots:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._used: dict[Hashable, int] = {}
        self._lanes: dict[tuple[str, Needs], _Lane] = {}
        self._parked: dict[Hashable, OrderedDict[str, list[_Lane]]] = {}
        self._queued = 0
        self._queued_by_account: dict[Hashable, int] = {}
        self._order = count()

    def ticket(self, spec: ToolSpec, account: str, lender: Ticket | None) -> Ticket:
        if lender is not None:
            lender.holds += 1
        return Ticket(account, self._limits.needs(spec, account), lender)

    def join_queue(self, ticket: Ticket) -> bool:
        """Count the call as waiting. False if there is no room to wait."""
        if ticket.queued:
            return True
        own = self._queued_by_account.get(ticket.account, 0)
        limit, own_limit = self._limits.max_queued, self._limits.max_queued_per_account
        if (limit is not None and self._queued >= limit) or (
            own_limit is not None and own >= own_limit
        ):
            return False
        ticket.queued = True
        self._queued += 1
        self._queued_by_account[ticket.account] = own + 1
        return True

    def request(self, ticket: Ticket) -> bool:
        """Take the slots now, or leave `ticket.granted` to wait on. False if overloaded."""
        full = self._first_full(ticket.needs)
        if full is not None and ticket.lender is not None:
            ticket.needs = tuple(_borrow(pool, ticket.lender) for pool in ticket.needs)
            full = self._first_full(ticket.needs)
        if full is None:
            self._grant(ticket)
            return True
        if not self.join_queue(ticket):
            return False
        key = (ticket.account, ticket.needs)
        lane = self._lanes.get(key)
        if lane is None:
            lane = self._lanes[key] = _Lane(key)
            self._park(lane, full)
        lane.tickets[ticket] = None
        ticket.lane, ticket.order, ticket.granted = lane, next(self._order), trio.Event()
        return True

    def release(self, ticket: Ticket) -> None:
        """The call's work is over, whether or not it ever had its slots."""
        self._leave_queue(ticket)
        if not ticket.holds:
            self._leave_lane(ticket)
            ticket.needs, ticket.holds = (), 1
        freed: Ticket | None = ticket
        while freed is not None:
            freed.holds -= 1
            if freed.holds:
                break
            for name, _ in freed.needs:
                _decrement(self._used, name)
            for name, _ in freed.needs:
                self._serve(name)
            freed = freed.lender

    def _serve(self, name: Hashable) -> None:
        while name in self._parked:
            account, lanes = next(iter(self._parked[name].items()))
            lane = min(lanes, key=lambda each: each.oldest().order)
            # A tool that was replaced may have brought another size to its pool.
            if self._used.get(name, 0) >= dict(lane.key[1])[name]:
                return
            full = self._first_full(lane.key[1])
            if full is None:
                self._parked[name].move_to_end(account)
                ticket = lane.oldest()
                self._leave_lane(ticket)
                self._grant(ticket)
            else:
                self._unpark(lane)
                self._park(lane, full)

    def _first_full(self, needs: Needs) -> Hashable | None:
        for name, size in needs:
            if self._used.get(name, 0) >= size:
                return name
        return None

    def _grant(self, ticket: Ticket) -> None:
        for name, _ in ticket.needs:
            self._used[name] = self._used.get(name, 0) + 1
        ticket.holds = 1
        self._leave_queue(ticket)
        if ticket.granted is not None:
            ticket.granted.set()

    def _leave_queue(self, ticket: Ticket) -> None:
        if ticket.queued:
            ticket.queued = False
            self._queued -= 1
            _decrement(self._queued_by_account, ticket.account)

    def _leave_lane(self, ticket: Ticket) -> None:
        lane, ticket.lane = ticket.lane, None
        if lane is not None:
            del lane.tickets[ticket]
            if not lane.tickets:
                self._unpark(lane)
                del self._lanes[lane.key]

    def _park(self, lane: _Lane, name: Hashable) -> None:
        lane.parked_at = name
        self._parked.setdefault(name, OrderedDict()).setdefault(lane.key[0], []).append(lane)

    def _unpark(self, lane: _Lane) -> None:
        accounts, account = self._parked[lane.parked_at], lane.key[0]
        accounts[account].remove(lane)
        if not accounts[account]:
            del accounts[account]
            if not accounts:
                del self._parked[lane.parked_at]


def _borrow(pool: Pool, lender: Ticket | None) -> Pool:
    """Where an outer call holds a slot of this pool, its inner calls take turns in that slot."""
    while lender is not None:
        for name, _ in lender.needs:
            if (name.name if isinstance(name, _Loan) else name) == pool[0]:
                return _Loan(lender, pool[0]), 1
        lender = lender.lender
    return pool


class _Loan(msgspec.Struct, frozen=True):
    lender: Ticket
    name: Hashable


def _decrement(counts: dict[Hashable, int], key: Hashable) -> None:
    if counts[key] == 1:
        del counts[key]
    else:
        counts[key] -= 1
