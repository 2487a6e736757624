"""The Python heap that one parked call holds."""

from __future__ import annotations

import asyncio
import gc
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial

import trio

from agentlab import open_supervisor, tool
from benchmarks.bare import BareCall
from benchmarks.experiment import Batch, Experiment, Side
from benchmarks.loops import background_tasks, run_on, sleep
from benchmarks.plan import Plan
from benchmarks.results import AGENTLAB, BARE_ASYNCIO, BARE_TRIO, Case

PARKED_CALLS = Case("parked call", size=1_000)


class _Parking:
    def __init__(self) -> None:
        self._parked = 0

    async def on_trio(self) -> None:
        self._parked += 1
        await trio.sleep_forever()

    async def on_asyncio(self) -> None:
        self._parked += 1
        await asyncio.Future()

    async def weigh(self, start: Callable[[], object]) -> Batch:
        gc.collect()
        tracemalloc.start()
        try:
            handles = [start() for _ in range(PARKED_CALLS.size)]
            while self._parked < len(handles):
                await sleep(0.001)
            await sleep(0.001)
            gc.collect()
            return Batch({"memory": [tracemalloc.get_traced_memory()[0] / len(handles)]})
        finally:
            tracemalloc.stop()


async def _agentlab() -> Batch:
    parking = _Parking()
    async with open_supervisor([tool(name="park")(parking.on_trio)]) as supervisor:
        return await parking.weigh(lambda: supervisor.start("park", {}))


async def _bare_trio() -> Batch:
    parking = _Parking()
    async with trio.open_nursery() as nursery:
        batch = await parking.weigh(lambda: BareCall(nursery, parking.on_trio))
        nursery.cancel_scope.cancel()
    return batch


async def _bare_asyncio() -> Batch:
    parking = _Parking()
    async with background_tasks() as spawn:
        return await parking.weigh(lambda: spawn(parking.on_asyncio))


def experiments(plan: Plan) -> Iterator[Experiment]:
    sides = [
        Side(PARKED_CALLS, AGENTLAB, partial(run_on, "trio", _agentlab)),
        Side(PARKED_CALLS, BARE_TRIO, partial(run_on, "trio", _bare_trio)),
        Side(PARKED_CALLS, BARE_ASYNCIO, partial(run_on, "asyncio", _bare_asyncio)),
    ]
    yield Experiment(sides, plan.rounds(3))
