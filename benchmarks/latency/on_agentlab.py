"""The workloads as agentlab tools, and the five triggers."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any

import trio

from agentlab import Call, Invocation, Signal, Supervisor, Tool, open_supervisor, tool
from benchmarks.bare import add
from benchmarks.experiment import InvalidTrial
from benchmarks.latency import workloads
from benchmarks.latency.harness import BUSY_CALLERS, Fire, Launch
from benchmarks.latency.scoped_callers import start_in_scope
from benchmarks.latency.spinner import spin
from benchmarks.latency.trial import Trial
from benchmarks.latency.witness import shared_witness
from benchmarks.loops import Spawn
from benchmarks.results import Case

_ACCOUNT = "measured"


class _Stage:
    trial: Trial

    def __init__(self, case: Case, nursery: trio.Nursery) -> None:
        self._case = case
        self._nursery = nursery
        self.launched = 0

    async def sleep(self) -> None:
        with self.trial.working():
            await trio.sleep_forever()

    async def shield(self) -> None:
        with self.trial.working(), trio.CancelScope(shield=True):
            await self.trial.tasks_may_end.wait()

    def cooperate(self, invocation: Invocation) -> None:
        with self.trial.working():
            invocation.signal.wait_blocking()
            invocation.signal.raise_if_cancelled()

    def block(self) -> None:
        with self.trial.working():
            self.trial.threads_may_end.wait()

    async def read_body(self, invocation: Invocation) -> None:
        trial = self.trial
        async with invocation.connector("witness").stream("GET", f"/{trial.token}") as response:
            with trial.working():
                await response.read()

    def work_tool(self) -> Tool[..., Any]:
        if self._case.workload == workloads.SPINNING_PROCESS:
            return tool(name="work", run_in="process")(spin)
        handlers: dict[str, Any] = {
            workloads.SLEEPING: self.sleep,
            workloads.SHIELDED: self.shield,
            workloads.COOPERATIVE_THREAD: self.cooperate,
            workloads.BLOCKED_THREAD: self.block,
            workloads.HTTP_READ: self.read_body,
        }
        return tool(name="work")(handlers[self._case.workload])

    def launch(self, supervisor: Supervisor, trial: Trial) -> Fire:
        self.trial = trial
        self.launched += trial.size
        arguments = {}
        if self._case.workload == workloads.SPINNING_PROCESS:
            arguments = {"port": shared_witness().port, "token": trial.token}
        trigger = self._case.trigger
        if trigger == workloads.SCOPE:
            execute = partial(supervisor.execute_with_outcome, "work", arguments, account=_ACCOUNT)
            return start_in_scope(self._nursery.start_soon, [execute] * trial.size, trial)

        signal = Signal()
        start = partial(supervisor.start, "work", arguments, account=_ACCOUNT)
        if trigger == workloads.SIGNAL:
            start = partial(start, signal=signal)
        calls = [start(timeout=trial.time_left()) for _ in range(trial.size)]
        for call in calls:
            self._nursery.start_soon(_wait_for, call, trial)

        def cancel_each() -> None:
            for call in calls:
                call.cancel()

        if trigger == workloads.ACCOUNT:
            return partial(supervisor.cancel, account=_ACCOUNT)
        return signal.cancel if trigger == workloads.SIGNAL else cancel_each


async def _wait_for(call: Call, trial: Trial) -> None:
    await call.wait()
    trial.note_release()


def start_busy_account(supervisor: Supervisor, spawn: Spawn) -> None:
    async def keep_calling() -> None:
        while True:
            await supervisor.execute("add", {"a": 1, "b": 2}, account="busy")

    supervisor.registry.register(tool(add))
    for _ in range(BUSY_CALLERS):
        spawn(keep_calling)


async def park() -> None:
    await trio.sleep_forever()


@asynccontextmanager
async def open_agentlab(case: Case) -> AsyncIterator[Launch]:
    async with AsyncExitStack() as stack:
        connectors = []
        if case.workload == workloads.HTTP_READ:
            from agentlab.connectors import Connector

            connector = Connector("witness", shared_witness().url, max_connections=case.size)
            connectors.append(await stack.enter_async_context(connector))
        # The thread limits are lifted, so that every call is in flight and none is queued.
        supervisor = await stack.enter_async_context(
            open_supervisor(
                [tool(park)],
                connectors=connectors,
                max_threads=None,
                max_threads_per_account=None,
            )
        )
        nursery = await stack.enter_async_context(trio.open_nursery())
        stage = _Stage(case, nursery)
        supervisor.registry.register(stage.work_tool())
        for _ in range(case.bystanders):
            supervisor.start("park", {}, account="bystander")
        if case.busy:
            start_busy_account(supervisor, nursery.start_soon)

        yield partial(stage.launch, supervisor)

        nursery.cancel_scope.cancel()
        counted = supervisor.statistics(tool="work")
        stops = counted.timed_out if case.trigger == workloads.DEADLINE else counted.cancelled
        if stops != stage.launched:
            raise InvalidTrial(f"{stage.launched} calls were stopped, but it counted {counted}")
        if supervisor.statistics(tool="park").cancelled:
            raise InvalidTrial("the trigger reached another account's calls")
