"""Opens a supervisor, and closes it with every call settled."""

from __future__ import annotations

import logging
from collections.abc import AsyncIterator, Iterable
from contextlib import ExitStack, asynccontextmanager
from typing import Any

import trio

from agentlab._checks import check_seconds
from agentlab.kernel.registry import ToolRegistry
from agentlab.kernel.requests import Fallback, Permit
from agentlab.supervisor.actor import Envelope
from agentlab.supervisor.admission import Admission
from agentlab.supervisor.connector_registry import Bindable, ConnectorRegistry
from agentlab.supervisor.runtime import Runtime
from agentlab.supervisor.settlement import Message
from agentlab.supervisor.slots import Limits
from agentlab.supervisor.stalls import StallWatch
from agentlab.supervisor.supervisor import Supervisor
from agentlab.tools.tool import Tool

_logger = logging.getLogger("agentlab")


@asynccontextmanager
@trio.lowlevel.enable_ki_protection
async def open_supervisor(
    tools: Iterable[Tool[..., Any]] | ToolRegistry = (),
    *,
    timeout: float | None = None,
    grace: float = 0.05,
    shutdown_grace: float = 5.0,
    fallback: Fallback | None = None,
    permit: Permit | None = None,
    connectors: Iterable[Bindable] = (),
    max_concurrency: int | None = None,
    max_concurrency_per_account: int | None = None,
    max_queued: int | None = 100_000,
    max_queued_per_account: int | None = 20_000,
    max_threads: int | None = 256,
    max_threads_per_account: int | None = 64,
    max_processes: int | None = 32,
    max_processes_per_account: int | None = 8,
    stall_warning: float | None = None,
) -> AsyncIterator[Supervisor]:
    """Open a supervisor for the length of an `async with` block.

    Leaving the block, or cancelling a scope around it, cancels and settles every unsettled call.
    The exit then waits up to `shutdown_grace` for what lingers, kills processes and abandons
    threads. It has to wait for a task that shields itself.

    Args:
        timeout: Seconds that any call may take, from its admission.
        grace: Seconds that a handler gets to unwind before its call settles as `unknown`.
        stall_warning: Log a tool that holds the event loop for more than this many seconds.

    Each `max_` option is a limit, or None for no limit.
    """
    if not isinstance(tools, ToolRegistry):
        registry = ToolRegistry(tools, fallback=fallback, permit=permit)
    elif fallback is None and permit is None:
        registry = tools
    else:
        raise TypeError("fallback and permit belong to the registry: pass them to ToolRegistry")
    check_seconds("grace", grace)
    check_seconds("shutdown_grace", shutdown_grace)
    for name, seconds in (("timeout", timeout), ("stall_warning", stall_warning)):
        if seconds is not None:
            check_seconds(name, seconds)
    limits = Limits(
        max_concurrency=max_concurrency,
        max_concurrency_per_account=max_concurrency_per_account,
        max_queued=max_queued,
        max_queued_per_account=max_queued_per_account,
        max_threads=max_threads,
        max_threads_per_account=max_threads_per_account,
        max_processes=max_processes,
        max_processes_per_account=max_processes_per_account,
    )
    connector_registry = ConnectorRegistry(connectors)
    await trio.lowlevel.checkpoint_if_cancelled()

    # Kept out of the nursery, which would wrap it in a group.
    error: BaseException | None = None
    with ExitStack() as stack:
        stall_watch = None if stall_warning is None else StallWatch(stall_warning)
        if stall_watch is not None:
            trio.lowlevel.add_instrument(stall_watch)
            stack.callback(trio.lowlevel.remove_instrument, stall_watch)
        try:
            async with trio.open_nursery() as nursery:
                runtime = Runtime(limits, grace)
                admission = Admission(runtime, registry, connector_registry, timeout, stall_watch)
                closer = _Closer(runtime, shutdown_grace)
                nursery.start_soon(runtime.run, name="agentlab supervisor")
                nursery.start_soon(closer.run, name="agentlab closer")
                try:
                    with runtime.block:
                        await runtime.has_nursery.wait()
                        await closer.is_watching.wait()
                        yield Supervisor(runtime, admission, registry, connector_registry)
                except BaseException as raised:
                    error = raised
                nursery.cancel_scope.shield = True
                closer.begin()
        except BaseExceptionGroup as group:
            # The tasks raise nothing, so this is a Ctrl-C during the exit.
            error = _chained(group.exceptions[0] if len(group.exceptions) == 1 else group, error)
    if runtime.exit_signal is not None:
        error = _chained(runtime.exit_signal, error)
    if error is None:
        await trio.lowlevel.checkpoint_if_cancelled()
        return
    context = error.__context__
    try:
        raise error
    finally:
        # `raise` has put whatever the caller was handling in its place.
        error.__context__ = context
        del error, context


def _chained(error: BaseException, displaced: BaseException | None) -> BaseException:
    if displaced is not None and displaced is not error and error.__context__ is None:
        error.__context__ = displaced
    return error


class _Closer:
    """The task that notices a cancel around the block, and later carries out the shutdown."""

    def __init__(self, runtime: Runtime, shutdown_grace: float) -> None:
        self._runtime = runtime
        self._shutdown_grace = shutdown_grace
        self._parked: trio.lowlevel.Task | None = None
        self.is_watching = trio.Event()

    def begin(self) -> None:
        self._runtime.is_closed = True
        self._runtime.cancel_all()
        if self._parked is not None:
            trio.lowlevel.reschedule(self._parked)

    def _on_cancel(self, raise_cancel: object) -> trio.lowlevel.Abort:
        # Trio calls this within the cancel itself, before any actor can take another step. No
        # user code may run here, so the interrupts are left to the supervisor task.
        self._runtime.cancel_all(at_once=False)
        return trio.lowlevel.Abort.FAILED

    @trio.lowlevel.enable_ki_protection
    async def run(self) -> None:
        runtime = self._runtime
        if not runtime.is_closed:
            self._parked = trio.lowlevel.current_task()
            self.is_watching.set()
            await trio.lowlevel.wait_task_rescheduled(self._on_cancel)
        try:
            with trio.CancelScope(shield=True):
                await runtime.wait_until_settled()
            # Not shielded: a Ctrl-C during the exit cancels the nursery, and cuts this short.
            with trio.move_on_after(self._shutdown_grace):
                await runtime.wait_until_finished()
        except trio.Cancelled:
            pass
        self._give_up_on_the_rest()
        with trio.CancelScope(shield=True):
            await runtime.wait_until_finished()
        runtime.close()

    def _give_up_on_the_rest(self) -> None:
        for actor in list(self._runtime.lingering):
            if actor.has_ended:
                continue
            if actor.is_in_thread:
                action = "abandoning the thread of"
                self._runtime.post(Envelope(actor, Message.ABANDON))
            elif actor.kill is not None:
                action = "killing the process of"
                actor.kill()
            else:
                action = "waiting for the shielded task of"
            _logger.warning("closing: %s tool %r (%s)", action, actor.name, actor.execution_id)
