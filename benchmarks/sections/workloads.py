"""One call of each workload, cancelled by its handle: idle, and beside a busy account."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks.experiment import Experiment, Skipped
from benchmarks.latency.sides import cancel_experiment
from benchmarks.latency.workloads import HANDLE, TOOL_WORKLOADS, UNCOOPERATIVE
from benchmarks.plan import Plan
from benchmarks.results import Case


def experiments(plan: Plan) -> Iterator[Experiment | Skipped]:
    for workload in TOOL_WORKLOADS:
        idle, busy = Case(workload, HANDLE), Case(workload, HANDLE, busy=True)
        if workload in UNCOOPERATIVE:
            yield cancel_experiment(plan, idle, rounds=10, trials=10 if plan.is_full else 1)
            yield cancel_experiment(plan, busy, rounds=2, trials=4)
        else:
            yield cancel_experiment(plan, idle, rounds=5, trials=80)
            yield cancel_experiment(plan, busy, rounds=4, trials=25)
