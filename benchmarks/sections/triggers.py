"""One call of each workload, stopped by each trigger other than its handle."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks.experiment import Experiment, Skipped
from benchmarks.latency.sides import cancel_experiment
from benchmarks.latency.workloads import (
    DEADLINE,
    HANDLE,
    HELD,
    SPINNING_PROCESS,
    TOOL_WORKLOADS,
    TRIGGERS,
)
from benchmarks.plan import Plan
from benchmarks.results import Case


def experiments(plan: Plan) -> Iterator[Experiment | Skipped]:
    for workload in TOOL_WORKLOADS:
        for trigger in TRIGGERS:
            case = Case(workload, trigger)
            if trigger == HANDLE:
                continue
            if workload == SPINNING_PROCESS:
                # Every trial of this costs a new worker process.
                if plan.is_full or trigger == DEADLINE:
                    yield cancel_experiment(plan, case, rounds=1, trials=3)
            elif workload in HELD:
                yield cancel_experiment(plan, case, rounds=2, trials=4)
            else:
                yield cancel_experiment(plan, case, rounds=4, trials=25)
