"""The scope trigger: callers that are cancelled from outside, all together."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from typing import cast

import trio

from benchmarks.latency.harness import Fire
from benchmarks.latency.trial import Trial
from benchmarks.loops import Job, Spawn


def start_in_scope(spawn: Spawn, calls: Iterable[Job], trial: Trial) -> Fire:
    """Gives each call a caller, inside one cancel scope on Trio or one task group on asyncio."""

    async def caller(call: Job) -> None:
        try:
            await call()
        finally:
            trial.note_release()

    async def in_nursery(scope: trio.CancelScope) -> None:
        with scope:
            async with trio.open_nursery() as nursery:
                for call in calls:
                    nursery.start_soon(caller, call)

    async def in_task_group() -> None:
        async with asyncio.TaskGroup() as group:
            for call in calls:
                group.create_task(caller(call))

    if not trio.lowlevel.in_trio_task():
        return cast(asyncio.Task[None], spawn(in_task_group)).cancel
    scope = trio.CancelScope()
    spawn(lambda: in_nursery(scope))
    return scope.cancel
