"""Cancels a user's own tool again and again, and says how it took it."""

from __future__ import annotations

import threading
from collections import Counter
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any

import trio

from agentlab import (
    Call,
    CallStarted,
    Cancellation,
    Completion,
    Outcome,
    Status,
    Supervisor,
    Tool,
    ToolRegistry,
    open_supervisor,
)
from benchmarks.experiment import Batch, Experiment, InvalidTrial, Side
from benchmarks.latency.workloads import HANDLE
from benchmarks.plan import Plan
from benchmarks.results import AGENTLAB, Case, Finding

SECTION = "tool"
HONOURED = "honoured the cancel"
ENDED_IN_GRACE = "returned or raised within the grace"
OUTLIVED_GRACE = "outlived the grace"
KILLED = "was killed when the grace ended"
NEVER_STOPPED = "had not stopped when the wait ran out"
HELD_THE_LOOP = "held the event loop, so the cancel came late"
ENDED_FIRST = "ended before the cancel"

_ADVICE = {
    ENDED_IN_GRACE: "let Cancelled go on; in a thread, call invocation.signal.raise_if_cancelled()",
    OUTLIVED_GRACE: "shorten its shields, poll invocation.signal, or use run_in='process'",
    KILLED: "poll invocation.signal to stop sooner and keep the worker",
    NEVER_STOPPED: "only run_in='process' can stop such a tool",
    HELD_THE_LOOP: "make it a sync function, or use run_in='process'",
    ENDED_FIRST: "lower --cancel-after, or give it arguments that take longer",
}
_STALL = 0.05
_ACCOUNT = "default"


@dataclass(frozen=True)
class OwnTool:
    registry: ToolRegistry
    tool: Tool[..., Any]
    arguments: dict[str, Any]
    cancel_after: float
    patience: float
    trials: int | None


@dataclass(frozen=True)
class _Trial:
    ending: str
    released: float | None = None
    stopped: float | None = None


def experiments(own: OwnTool, plan: Plan) -> list[Experiment]:
    measure = partial(_measure, own, own.trials or plan.trials(100))
    return [Experiment([Side(Case(own.tool.name, HANDLE), AGENTLAB, measure)], rounds=1)]


def _measure(own: OwnTool, count: int) -> Batch:
    # In a thread that can be left behind: a task that shields itself for good never lets Trio end.
    outcome: Future[list[_Trial]] = Future()
    thread = threading.Thread(target=trio.run, args=(_run_trials, own, count, outcome), daemon=True)
    thread.start()
    trials = outcome.result()
    thread.join(own.patience)

    endings = Counter(trial.ending for trial in trials)
    batch = Batch(findings=[_finding(ending, count) for ending, count in endings.items()])
    if released := [trial.released for trial in trials if trial.released]:
        batch.samples["released"] = released
    # If one never stopped, the times of the others would pass for the whole story.
    if released and NEVER_STOPPED not in endings:
        batch.samples["stopped"] = [trial.stopped for trial in trials if trial.stopped]
    return batch


async def _run_trials(own: OwnTool, count: int, outcome: Future[list[_Trial]]) -> None:
    trials: list[_Trial] = []
    try:
        async with open_supervisor(own.registry, shutdown_grace=0) as supervisor:
            for _ in range(count):
                trials.append(await _run_trial(own, supervisor))
                if trials[-1].ending == NEVER_STOPPED:
                    break
            outcome.set_result(trials)
    except BaseException as error:
        if not outcome.done():
            is_exit = not isinstance(error, Exception)
            outcome.set_exception(InvalidTrial(f"the tool raised {error!r}") if is_exit else error)


async def _run_trial(own: OwnTool, supervisor: Supervisor) -> _Trial:
    run_in = own.tool.run_in
    with supervisor.events(account=_ACCOUNT) as events:
        started_at = perf_counter()
        call = supervisor.start(own.tool.name, own.arguments, account=_ACCOUNT)
        await _wait_for_start(call, events)
    # A plain task counts from its admission: if it holds the loop, it delays the news of its start.
    if run_in or own.registry.permit or own.registry.fallback:
        started_at = perf_counter()
    due = started_at + own.cancel_after
    with trio.move_on_after(max(0, due - perf_counter())):
        await call.wait()
    cancelled_at = perf_counter()
    has_held_the_loop = run_in is None and cancelled_at - due > _STALL
    if has_held_the_loop:
        # Counting from the late cancel would hide the very delay that the tool caused.
        cancelled_at = due
    call.cancel()
    outcome = (await call.wait()).outcome
    released = perf_counter() - cancelled_at

    if outcome.completion is Completion.NOT_STARTED and outcome.error is not None:
        raise InvalidTrial(f"the tool did not run: {outcome.error.message}")
    stopped = released
    if outcome.completion is Completion.UNKNOWN:
        if not await _wait_for_end(call, own.patience):
            return _Trial(NEVER_STOPPED, released)
        stopped = perf_counter() - cancelled_at
    if has_held_the_loop and outcome.duration > own.cancel_after:
        return _Trial(HELD_THE_LOOP, released, stopped)
    if outcome.status is not Status.CANCELLED:
        return _Trial(f"{ENDED_FIRST} ({outcome.status})")
    return _Trial(_ending(outcome, run_in), released, stopped)


async def _wait_for_start(call: Call, events: trio.MemoryReceiveChannel[Any]) -> None:
    async for event in events:
        if isinstance(event, CallStarted) or call.report is not None:
            return


async def _wait_for_end(call: Call, patience: float) -> bool:
    with trio.move_on_after(patience) as scope:
        await call.finished()
    return not scope.cancelled_caught


def _ending(outcome: Outcome, run_in: str | None) -> str:
    if outcome.cancellation is Cancellation.ACKNOWLEDGED:
        return HONOURED
    if outcome.completion is Completion.SETTLED:
        return ENDED_IN_GRACE
    return KILLED if run_in == "process" else OUTLIVED_GRACE


def _finding(ending: str, count: int) -> Finding:
    advice = _ADVICE.get(ending.partition(" (")[0])
    answer = f"{count} trial{'s' * (count != 1)}" + (f": {advice}" if advice else "")
    return Finding(SECTION, AGENTLAB, ending, answer, ending == HONOURED)
