"""Latency against the number of calls in flight: cancelling all of them, and just one."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks.experiment import Experiment, Skipped
from benchmarks.latency import workloads
from benchmarks.latency.sides import cancel_experiment
from benchmarks.latency.workloads import ACCOUNT, HANDLE, SLEEPING, TRIGGERS
from benchmarks.plan import Plan
from benchmarks.results import Case

# For each size, the rounds and the trials in each round.
_EFFORT = {1: (4, 50), 100: (4, 25), 1_000: (5, 1), 10_000: (3, 1)}
# A thread or a connection for each call sets a lower ceiling than a task does.
_OTHER_SIZES = {
    workloads.SHIELDED: (100, 1_000, 10_000),
    workloads.COOPERATIVE_THREAD: (100, 1_000),
    workloads.BLOCKED_THREAD: (100, 1_000),
    workloads.HTTP_READ: (100, 1_000),
}


def experiments(plan: Plan) -> Iterator[Experiment | Skipped]:
    for size in plan.sizes(*_EFFORT):
        rounds, trials = _EFFORT[size]
        for trigger in TRIGGERS:
            # The triggers section has these for a single call.
            if size > 1 or trigger == HANDLE:
                case = Case(SLEEPING, trigger, size)
                yield cancel_experiment(plan, case, rounds=rounds, trials=trials)
        for trigger in (HANDLE, ACCOUNT):
            case = Case(SLEEPING, trigger, size, busy=True)
            yield cancel_experiment(plan, case, rounds=rounds, trials=trials if size == 1 else 1)
    for size in plan.sizes(100, 1_000, 10_000):
        for busy in (False, True):
            case = Case(SLEEPING, HANDLE, bystanders=size - 1, busy=busy)
            yield cancel_experiment(plan, case, rounds=2, trials=50 if busy else 250)
    for workload, sizes in _OTHER_SIZES.items():
        for size in plan.sizes(*sizes) if plan.is_full else sizes[:1]:
            case = Case(workload, HANDLE, size)
            yield cancel_experiment(plan, case, rounds=3 if size == 100 else 2, trials=1)
    if plan.is_full:
        case = Case(workloads.SPINNING_PROCESS, HANDLE, 4)
        yield cancel_experiment(plan, case, rounds=2, trials=1)
