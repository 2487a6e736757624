"""The few primitives that let one harness drive both Trio and asyncio."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, Literal, TypeVar

import trio

T = TypeVar("T")
Loop = Literal["trio", "asyncio"]
Event = trio.Event | asyncio.Event
Job = Callable[[], Coroutine[Any, Any, object]]
Spawn = Callable[[Job], object]


def run_on(loop: Loop, main: Callable[[], Coroutine[Any, Any, T]]) -> T:
    return trio.run(main) if loop == "trio" else asyncio.run(main())


async def sleep(seconds: float) -> None:
    await (trio.sleep if trio.lowlevel.in_trio_task() else asyncio.sleep)(seconds)


def new_event() -> Event:
    return trio.Event() if trio.lowlevel.in_trio_task() else asyncio.Event()


@asynccontextmanager
async def fail_after(seconds: float) -> AsyncIterator[None]:
    """Raises `TimeoutError` on either loop."""
    if not trio.lowlevel.in_trio_task():
        async with asyncio.timeout(seconds):
            yield
        return
    with trio.move_on_after(seconds) as scope:
        yield
    if scope.cancelled_caught:
        raise TimeoutError(f"still waiting after {seconds:g} s")


def background_tasks() -> AbstractAsyncContextManager[Spawn]:
    """Gives a function that starts a task. Leaving the block cancels the tasks."""
    return _trio_tasks() if trio.lowlevel.in_trio_task() else _asyncio_tasks()


@asynccontextmanager
async def _trio_tasks() -> AsyncIterator[Spawn]:
    async with trio.open_nursery() as nursery:
        yield nursery.start_soon
        nursery.cancel_scope.cancel()


@asynccontextmanager
async def _asyncio_tasks() -> AsyncIterator[Spawn]:
    tasks: list[asyncio.Task[object]] = []
    async with asyncio.TaskGroup() as group:

        def spawn(job: Job) -> asyncio.Task[object]:
            tasks.append(group.create_task(job()))
            return tasks[-1]

        yield spawn
        for task in tasks:
            task.cancel()
