"""The triggers on bare asyncio. A call is a task, and a scope is a task group."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial

from benchmarks.bare import add
from benchmarks.latency.bare_work import Work, open_bare_work
from benchmarks.latency.harness import BUSY_CALLERS, Fire, Launch
from benchmarks.latency.scoped_callers import start_in_scope
from benchmarks.latency.trial import Trial
from benchmarks.latency.workloads import SCOPE
from benchmarks.loops import background_tasks
from benchmarks.results import Case


@asynccontextmanager
async def open_bare_asyncio(case: Case) -> AsyncIterator[Launch]:
    async with (
        open_bare_work(case) as work,
        asyncio.TaskGroup() as group,
        background_tasks() as spawn,
    ):

        def launch(trial: Trial) -> Fire:
            if case.trigger == SCOPE:
                return start_in_scope(spawn, [partial(work, trial)] * trial.size, trial)
            call = work if trial.due is None else partial(_with_timeout, work)
            tasks = [asyncio.create_task(call(trial)) for _ in range(trial.size)]
            for task in tasks:
                group.create_task(_wait_for(task, trial))

            def cancel_each() -> None:
                for task in tasks:
                    task.cancel()

            return cancel_each

        for _ in range(case.bystanders):
            spawn(asyncio.Event().wait)
        for _ in range(BUSY_CALLERS if case.busy else 0):
            spawn(_keep_busy)
        yield launch


async def _with_timeout(work: Work, trial: Trial) -> None:
    async with asyncio.timeout(trial.time_left()):
        await work(trial)


async def _wait_for(task: asyncio.Task[None], trial: Trial) -> None:
    with suppress(asyncio.CancelledError, TimeoutError):
        await task
    trial.note_release()


async def _keep_busy() -> None:
    while True:
        await asyncio.create_task(add(1, 2))
