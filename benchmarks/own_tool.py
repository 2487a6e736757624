"""Cancels a user's own tool again and again, and says how it took it."""

from __future__ import annotations

from collections import Counter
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
    Tool,
    ToolRegistry,
    open_supervisor,
)
from benchmarks.experiment import Batch, Experiment, InvalidTrial, Side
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


def experiments(own: OwnTool, plan: Plan) -> list[Experiment]:
    measure = partial(trio.run, _measure, own, own.trials or plan.trials(100))
    return [Experiment([Side(Case(own.tool.name, "handle"), AGENTLAB, measure)], rounds=1)]


async def _measure(own: OwnTool, trials: int) -> Batch:
    released: list[float] = []
    stopped: list[float] = []
    endings: Counter[str] = Counter()
    run_in = own.tool.run_in
    # Timed from its admission, because a task that holds the loop delays the news of its start.
    starts_at_once = run_in is None and not (own.registry.permit or own.registry.fallback)
    async with open_supervisor(own.registry, shutdown_grace=0) as supervisor:
        for _ in range(trials):
            with supervisor.events(account=_ACCOUNT) as events:
                started_at = perf_counter()
                call = supervisor.start(own.tool.name, own.arguments, account=_ACCOUNT)
                await _wait_for_start(call, events)
            if not starts_at_once:
                started_at = perf_counter()
            due = started_at + own.cancel_after
            await trio.sleep(max(0, due - perf_counter()))
            cancelled_at = perf_counter()
            is_late = cancelled_at - due > _STALL
            if is_late:
                # Counting from the late cancel would hide the very delay that the tool caused.
                cancelled_at = due
            call.cancel()
            outcome = (await call.wait()).outcome
            released_at = perf_counter()
            if outcome.completion is Completion.NOT_STARTED and outcome.error is not None:
                raise InvalidTrial(f"the tool did not run: {outcome.error.message}")
            has_ended_first = outcome.status is not Status.CANCELLED
            if has_ended_first and not (is_late and outcome.duration > own.cancel_after):
                endings[f"{ENDED_FIRST} ({outcome.status})"] += 1
                await _wait_for_end(call, own.patience)
                continue
            released.append(released_at - cancelled_at)
            if outcome.completion is Completion.SETTLED:
                stopped.append(released_at - cancelled_at)
            elif await _wait_for_end(call, own.patience):
                stopped.append(perf_counter() - cancelled_at)
            else:
                endings[NEVER_STOPPED] += 1
                # The times of those that did stop would pass for the whole story.
                stopped.clear()
                break
            endings[HELD_THE_LOOP if is_late and run_in is None else _ending(outcome, run_in)] += 1

    batch = Batch(findings=[_finding(ending, count) for ending, count in endings.items()])
    if released:
        batch.samples["released"] = released
    if stopped:
        batch.samples["stopped"] = stopped
    return batch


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
