"""Parks calls, fires a trigger, and takes the two latencies. Every runtime goes through this."""

from __future__ import annotations

import gc
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from functools import partial
from time import perf_counter

from benchmarks.experiment import Batch, InvalidTrial, Side
from benchmarks.latency.trial import Trial
from benchmarks.latency.workloads import (
    DEADLINE,
    HELD,
    IN_THE_LOOP,
    SLEEPING,
    SPINNING_PROCESS,
    UNCOOPERATIVE,
)
from benchmarks.loops import Loop, fail_after, run_on, sleep
from benchmarks.plan import GRACE
from benchmarks.results import Case

Fire = Callable[[], object]
# Starts a trial's callers, and gives the function that cancels their calls.
Launch = Callable[[Trial], Fire]
OpenRuntime = Callable[[Case], AbstractAsyncContextManager[Launch]]

BUSY_CALLERS = 10
PATIENCE = 60.0


def hold_time(size: int) -> float:
    """How long after the trigger a held workload goes on: well past the release of its callers."""
    return 2 * GRACE + (size - 1) * 100e-6


def latency_side(
    case: Case, runtime: str, loop: Loop, open_runtime: OpenRuntime, trials: int
) -> Side:
    return Side(case, runtime, partial(run_on, loop, partial(_measure, open_runtime, case, trials)))


async def _measure(open_runtime: OpenRuntime, case: Case, trials: int) -> Batch:
    released: list[float] = []
    stopped: list[float] = []
    lead = _first_lead(case)
    warm_ups = 0 if case.workload in UNCOOPERATIVE else 10 if case.workload == SLEEPING else 1
    async with open_runtime(case) as launch:
        for _ in range(min(warm_ups, trials)):
            await _run_trial(launch, case, 1, lead=min(lead, 0.01))
        gc.collect()
        while len(released) < trials:
            latencies = await _run_trial(launch, case, case.size, lead)
            if latencies is not None:
                released.append(latencies[0])
                stopped.append(latencies[1])
            elif (lead := 2 * lead) > PATIENCE:
                raise InvalidTrial("the calls never all started before their deadline")
    return Batch({"released": released, "stopped": stopped})


def _first_lead(case: Case) -> float:
    """A guess at how far off a deadline must be for every call to start before it."""
    if case.workload == SPINNING_PROCESS:
        return 0.8 * case.size
    return (0.003 if case.workload in IN_THE_LOOP else 0.008) + case.size * 150e-6


async def _run_trial(
    launch: Launch, case: Case, size: int, lead: float
) -> tuple[float, float] | None:
    """Seconds to the last release and the last stop, or None if the deadline came too early."""
    trial = Trial(case.workload, size, perf_counter() + lead if case.trigger == DEADLINE else None)
    async with fail_after(PATIENCE + lead):
        try:
            fire = launch(trial)
            is_parked = await _wait_until_parked(trial, case)
            if trial.due is not None:
                triggered_at = trial.due
                is_parked = is_parked and perf_counter() < trial.due
            elif is_parked:
                triggered_at = perf_counter()
                fire()
            else:
                raise InvalidTrial("a call ended before it was cancelled")
            if case.workload in HELD:
                await sleep(max(0, triggered_at + hold_time(size) - perf_counter()))
                trial.let_work_end()
            await trial.all_released.wait()
        finally:
            trial.let_work_end()
        if not is_parked:
            return None
        while len(trial.stop_times()) < size:
            await sleep(0.0005)
    if min(trial.released_at, *trial.stop_times()) <= triggered_at:
        raise InvalidTrial("a call ended before its trigger")
    return trial.released_at - triggered_at, max(trial.stop_times()) - triggered_at


async def _wait_until_parked(trial: Trial, case: Case) -> bool:
    # Polling without a pause would keep the GIL from threads, and a core from other processes.
    pause = 0 if case.workload in IN_THE_LOOP else 0.001
    while not trial.has_started():
        if trial.all_released.is_set():
            return False
        await sleep(pause)
    if trial.size > 1:
        # Or a collection that the set-up had nearly earned would land on one side by chance.
        gc.collect()
    # What the starts set in motion must come to rest.
    for seconds in (pause, 0, 0):
        await sleep(seconds)
    return True
