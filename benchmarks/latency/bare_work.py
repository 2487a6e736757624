"""The workloads without agentlab, each as its loop's documentation would have it cancelled."""

from __future__ import annotations

import asyncio
import sys
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from math import inf
from typing import Any

import httpx
import trio

from benchmarks.latency import spinner, workloads
from benchmarks.latency.trial import Trial
from benchmarks.latency.witness import shared_witness
from benchmarks.results import Case

Work = Callable[[Trial], Coroutine[Any, Any, None]]
InThread = Callable[[Callable[[], None]], Awaitable[None]]


@asynccontextmanager
async def open_bare_work(case: Case) -> AsyncIterator[Work]:
    is_trio = trio.lowlevel.in_trio_task()
    if case.workload == workloads.HTTP_READ:
        limits = httpx.Limits(max_connections=case.size)
        async with httpx.AsyncClient(limits=limits, timeout=None, trust_env=False) as client:
            yield partial(_read_body, client)
        return
    with ThreadPoolExecutor(case.size + 1) as pool:
        in_thread: InThread
        if is_trio:
            limiter = trio.CapacityLimiter(inf)
            in_thread = partial(trio.to_thread.run_sync, abandon_on_cancel=True, limiter=limiter)
        else:
            in_thread = partial(asyncio.get_running_loop().run_in_executor, pool)
        works: dict[str, Work] = {
            workloads.SLEEPING: _sleep_on_trio if is_trio else _sleep_on_asyncio,
            workloads.SHIELDED: _shield_on_trio if is_trio else _shield_on_asyncio,
            workloads.SPINNING_PROCESS: _spin_on_trio if is_trio else _spin_on_asyncio,
            workloads.COOPERATIVE_THREAD: partial(_cooperate, in_thread),
            workloads.BLOCKED_THREAD: partial(_block, in_thread),
        }
        yield works[case.workload]


async def _sleep_on_trio(trial: Trial) -> None:
    with trial.working():
        await trio.sleep_forever()


async def _sleep_on_asyncio(trial: Trial) -> None:
    with trial.working():
        await asyncio.Future()


async def _shield_on_trio(trial: Trial) -> None:
    with trial.working(), trio.CancelScope(shield=True):
        await trial.tasks_may_end.wait()


async def _shield_on_asyncio(trial: Trial) -> None:
    async def shielded() -> None:
        with trial.working():
            await trial.tasks_may_end.wait()

    await asyncio.shield(shielded())


def _wait_in_thread(trial: Trial, event: threading.Event) -> None:
    with trial.working():
        event.wait()


async def _cooperate(in_thread: InThread, trial: Trial) -> None:
    should_stop = threading.Event()
    try:
        await in_thread(partial(_wait_in_thread, trial, should_stop))
    finally:
        should_stop.set()


async def _block(in_thread: InThread, trial: Trial) -> None:
    await in_thread(partial(_wait_in_thread, trial, trial.threads_may_end))


def _spinner_command(trial: Trial) -> list[str]:
    return [sys.executable, "-IS", spinner.__file__, str(shared_witness().port), trial.token]


async def _spin_on_trio(trial: Trial) -> None:
    # Trio spawns in a thread, which beside a busy loop may return long after the child is up.
    trial.spawning += 1
    async with trio.open_nursery() as nursery:
        await nursery.start(partial(trio.run_process, _spinner_command(trial), check=False))
        trial.spawning -= 1


async def _spin_on_asyncio(trial: Trial) -> None:
    process = await asyncio.create_subprocess_exec(*_spinner_command(trial))
    try:
        await process.wait()
    except asyncio.CancelledError:
        process.kill()
        await process.wait()
        raise


async def _read_body(client: httpx.AsyncClient, trial: Trial) -> None:
    async with client.stream("GET", f"{shared_witness().url}/{trial.token}") as response:
        with trial.working():
            await response.aread()
