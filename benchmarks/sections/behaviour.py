"""What each runtime does at a deadline and after a cancel, found by running it."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from benchmarks.agents import roster
from benchmarks.agents.probes import Answer, probe_deadline, probe_history
from benchmarks.agents.roster import Contender
from benchmarks.experiment import Batch, Experiment, Side, Skipped
from benchmarks.loops import run_on
from benchmarks.plan import Plan
from benchmarks.results import Case, Finding

_CONTENDERS = (
    *(*roster.IN_PROCESS, roster.SDK_RUNNER, roster.MCP_SDK),
    *(roster.BARE_TRIO, roster.BARE_ASYNCIO),
)
_TOOLS = {
    "sleeping": "sleeping task",
    "stubborn": "task that resists",
    "blocking": "blocked thread",
}
HISTORY_IS_VALID = "history valid after a cancel"
RESULT_IS_KEPT = "finished call kept"


def _probe(contender: Contender, overrun: float) -> Batch:
    deadlines: dict[str, Answer] = {}
    late_results: dict[str, Answer] = {}
    for kind, label in _TOOLS.items():
        held, late = run_on(contender.loop, partial(probe_deadline, contender, kind, overrun))
        deadlines[f"deadline holds: {label}"] = held
        if kind != "sleeping":
            late_results[f"late result: {label}"] = late
    valid: Answer = ("has no history", None)
    kept = valid
    if contender.has_model:
        valid, kept = run_on(contender.loop, partial(probe_history, contender))
    answers = deadlines | late_results | {HISTORY_IS_VALID: valid, RESULT_IS_KEPT: kept}
    return Batch(
        findings=[
            Finding("behaviour", contender.name, question, *answer)
            for question, answer in answers.items()
        ]
    )


def experiments(plan: Plan) -> Iterator[Experiment | Skipped]:
    yield from roster.missing(*_CONTENDERS)
    sides = [
        Side(Case("probes"), each.name, partial(_probe, each, plan.overrun), each.load)
        for each in roster.installed(*_CONTENDERS)
    ]
    yield Experiment(sides, rounds=1)
