"""Takes a call in the caller's own task, without an await, and spawns its actor."""

from __future__ import annotations

from collections.abc import Container
from contextvars import copy_context
from functools import partial
from threading import get_ident
from typing import Any

import trio

from agentlab._checks import check_account, check_hook, check_id, check_seconds
from agentlab.kernel.endings import Ending
from agentlab.kernel.pipeline import check_tool_name, execution_ids, unknown_tool
from agentlab.kernel.registry import ToolRegistry
from agentlab.kernel.requests import Fallback
from agentlab.outcomes import CallAdmitted, Status
from agentlab.signal import Signal
from agentlab.supervisor.actor import Actor
from agentlab.supervisor.connector_registry import ConnectorRegistry
from agentlab.supervisor.counters import Counters
from agentlab.supervisor.runtime import Runtime
from agentlab.supervisor.settlement import Phase
from agentlab.supervisor.stalls import StallWatch, watched_tool
from agentlab.supervisor.verdicts import circuit_open, overloaded

# Inner calls may borrow their outer call's slots, so only this bounds a runaway recursion.
MAX_NESTING = 32

_WAITING = Phase.WAITING


class Admission:
    def __init__(
        self,
        runtime: Runtime,
        registry: ToolRegistry,
        connectors: ConnectorRegistry,
        timeout: float | None,
        stall_watch: StallWatch | None,
    ) -> None:
        self._runtime = runtime
        self._registry = registry
        self._fallback, self._permit = registry.fallback, registry.permit
        self._connectors = connectors
        self._timeout = timeout
        self._stall_watch = stall_watch
        self._ids = execution_ids()
        limits = runtime.limits
        self._limits_every_call = bool(limits.max_concurrency or limits.max_concurrency_per_account)

    @trio.lowlevel.enable_ki_protection
    def admit(
        self,
        name: str,
        arguments: Any,
        outer: Actor | None = None,
        /,
        *,
        account: str = "default",
        timeout: float | None = None,
        signal: Signal | None = None,
        call_id: str | None = None,
        run_id: str | None = None,
        fallback: Fallback | None = None,
        context: Any = None,
        allowed: Container[str] | None = None,
    ) -> Actor:
        runtime = self._runtime
        if runtime.is_closed or get_ident() != runtime.thread_id:
            runtime.check_usable()
        if type(name) is not str or type(account) is not str or not account:
            check_tool_name(name)
            check_account(account)
        if call_id is not None or run_id is not None:
            check_id("call_id", call_id)
            check_id("run_id", run_id)
        if fallback is None:
            fallback = self._fallback
        else:
            check_hook("fallback", fallback)
        if signal is not None and not isinstance(signal, Signal):
            raise TypeError(f"signal must be an agentlab.Signal, not {type(signal).__name__}")
        if timeout is None:
            timeout = self._timeout
        else:
            check_seconds("timeout", timeout)
            timeout = timeout if self._timeout is None else min(timeout, self._timeout)
        if isinstance(allowed, str):
            raise TypeError("allowed must be a collection of tool names, not one str")

        actor = Actor(runtime, name, next(self._ids), account, call_id, run_id)
        actor.fallback, actor.permit, actor.context = fallback, self._permit, context
        found = self._registry.get(name) if allowed is None or name in allowed else None
        if found is None:
            refusal: Ending | None = unknown_tool(name)
        else:
            actor.spec = found._spec
            refusal = actor.screen(arguments)

        # Nothing below may raise: from here on the call is owed a settlement.
        # Unknown tools share one set of counters, or a model could invent names without end.
        key = None if found is None else name
        counters = runtime.counters.get(key) or runtime.counters.setdefault(key, Counters())
        actor.counters = counters
        counters.in_phase[_WAITING] += 1
        if account in runtime.unsettled:
            runtime.unsettled[account][actor] = None
        else:
            runtime.unsettled[account] = {actor: None}
        if runtime.observers or self._stall_watch is not None:
            self._introduce(actor)
        if runtime.is_cancelled:
            actor.stop(Status.CANCELLED, None)
        if signal is not None:
            actor.caller_signal = signal
            actor.remove_hook = signal.on_cancel(actor.cancel_by_signal)
        if refusal is None and actor.stop_status is None:
            refusal = self._reserve(actor, outer)
        if refusal is not None or actor.stop_status is not None:
            actor.end(refusal)
            return actor

        if timeout is not None:
            runtime.set_deadline(actor, actor.admitted_at + timeout)
        if actor.spec.signature.wants_invocation:
            actor.admission = self
            actor.connectors = self._connectors._resolve(account)
        # Shielded, so that every cancel reaches the actor through the supervisor's mailbox.
        actor.scope = trio.CancelScope(shield=True)
        task_name = "agentlab tool " + name
        if actor.variables is None:
            runtime.nursery.start_soon(actor.act, name=task_name)
        else:
            actor.variables.run(partial(runtime.nursery.start_soon, actor.act, name=task_name))
        return actor

    def _introduce(self, actor: Actor) -> None:
        actor.variables = variables = copy_context()
        if self._stall_watch is not None:
            variables.run(watched_tool.set, (self._stall_watch, actor.name))
        for observer in self._runtime.observers:
            if observer.on_admit is not None:
                event = CallAdmitted(
                    actor.execution_id, actor.name, actor.account, actor.call_id, actor.run_id
                )
                variables.run(self._runtime.notify, observer.on_admit, event)

    def _reserve(self, actor: Actor, outer: Actor | None) -> Ending | None:
        """Take a place now, since Trio may run the actors of one tick in either order."""
        runtime, spec = self._runtime, actor.spec
        must_clear = actor.needs_clearance
        if spec.breaker is not None:
            actor.has_breaker = True
            # A call that may wait for a person should not be the probe meanwhile.
            probe = None if must_clear else actor.execution_id
            if not runtime.breakers.allows(actor.name, actor.account, probe, actor.admitted_at):
                return circuit_open()
        lender = None
        if outer is not None:
            actor.depth, lender = outer.depth + 1, outer.ticket
            if actor.depth > MAX_NESTING:
                return overloaded(f"calls are nested more than {MAX_NESTING} deep")
        is_limited = self._limits_every_call or spec.place != "task" or spec.max_concurrency
        if must_clear or is_limited or lender is not None:
            slots = runtime.slots
            actor.ticket = ticket = slots.ticket(spec, actor.account, lender)
            if not (slots.join_queue(ticket) if must_clear else slots.request(ticket)):
                return overloaded()
        return None
