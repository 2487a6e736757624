"""The time of a whole run in which the model asks for many calls at once, for each call."""

from __future__ import annotations

import gc
from functools import partial
from time import perf_counter

from benchmarks.agents.conversation import Script, Setup
from benchmarks.agents.roster import Contender
from benchmarks.experiment import Batch, InvalidTrial, Side
from benchmarks.loops import run_on
from benchmarks.results import Case

TURN = "turn"
STREAMED_TURN = "streamed turn"


async def add(a: int, b: int) -> str:
    return f"sum={a + b};"


def turn_side(contender: Contender, case: Case, trials: int) -> Side:
    measure = partial(_measure, contender, case, trials)
    return Side(case, contender.name, partial(run_on, contender.loop, measure), contender.load)


async def _measure(contender: Contender, case: Case, trials: int) -> Batch:
    costs = []
    async with contender.load()(Setup(add, streams=case.workload == STREAMED_TURN)) as converse:
        await converse(Script(2)).ask()
        for _ in range(trials):
            script = Script(case.size)
            conversation = converse(script)
            gc.collect()
            began = perf_counter()
            await conversation.ask()
            costs.append((perf_counter() - began) / case.size)
            results = script.last_history().results
            for call_id, arguments in script.calls.items():
                if await add(**arguments) not in results.get(call_id, ""):
                    raise InvalidTrial(f"the model did not get the result of {call_id}")
    return Batch({"cost": costs})
