"""Drives the pipeline in the caller's own task or thread, with no supervisor."""

from __future__ import annotations

import inspect
import time
from collections.abc import Awaitable, Callable
from typing import Any, final

import trio

from agentlab._checks import check_account
from agentlab.kernel.endings import Ending
from agentlab.kernel.pipeline import Pipeline, unknown_tool
from agentlab.kernel.requests import Fallback, Permit
from agentlab.outcomes import Cancellation, Completion, Report
from agentlab.signal import Signal
from agentlab.tools.tool import ToolSpec, is_async_callable


class _AsyncHook(BaseException):
    """Carries a refusal past the pipeline, which would take an `Exception` for the hook's own."""


@final
class Dispatch(Pipeline):
    def __init__(
        self,
        name: str,
        spec: ToolSpec | None,
        *,
        execution_id: str,
        account: str,
        context: Any,
        fallback: Fallback | None,
        permit: Permit | None,
        dispatch_other: Callable[..., Awaitable[Report]] | None = None,
    ) -> None:
        check_account(account)
        if spec is not None:
            if spec.place == "process":
                raise TypeError(
                    f"tool {name!r} has run_in='process', and dispatch has no workers: "
                    "run it with open_supervisor"
                )
            self.spec = spec
        super().__init__(name, execution_id, account, None, None)
        self.context = context
        self.fallback = fallback
        self.permit = permit
        self._is_known = spec is not None
        self._dispatch_other = dispatch_other
        self._may_await = True

    async def drive(self, arguments: Any) -> Report:
        await trio.lowlevel.checkpoint()
        began = trio.current_time()
        completion = Completion.NOT_STARTED
        ending = await self._prepare(arguments)
        if ending is None:
            await trio.lowlevel.checkpoint_if_cancelled()
            completion = Completion.SETTLED
            signal = self.open_invocation().signal
            try:
                ending = await (self.run() if self.spec.is_async else self._run_in_thread(signal))
            except Exception as error:
                ending = self.raised(error)
            except BaseException:
                signal.cancel()
                raise
        return self.report(ending, completion, Cancellation.NONE, trio.current_time() - began)

    def drive_sync(self, arguments: Any) -> Report:
        handler = self.spec.function if self._is_known else None
        parts = {"handler": handler, "fallback": self.fallback, "permit": self.permit}
        for role, part in parts.items():
            if part is not None and is_async_callable(part):
                raise self._refusal(role)
        self._may_await = False
        began = time.monotonic()
        completion = Completion.NOT_STARTED
        try:
            # With only sync hooks the coroutine never suspends, so one step runs it all.
            self._prepare(arguments).send(None)
        except StopIteration as finished:
            ending: Ending | None = finished.value
        except _AsyncHook as hook:
            raise self._refusal(hook.args[0]) from None
        if ending is None:
            completion = Completion.SETTLED
            self.open_invocation()
            try:
                ending = self.run_sync()
            except Exception as error:
                ending = self.raised(error)
        return self.report(ending, completion, Cancellation.NONE, time.monotonic() - began)

    def _refusal(self, role: str) -> TypeError:
        return TypeError(
            f"dispatch_sync cannot run tool {self.name!r}, because its {role} is async: "
            "use `await dispatch(...)`"
        )

    async def _prepare(self, arguments: Any) -> Ending | None:
        if not self._is_known:
            return unknown_tool(self.name)
        return self.screen(arguments) or await self.clear()

    async def consult(self, hook: Any, request: object) -> Any:
        if self._may_await:
            return await super().consult(hook, request)
        answer = hook(request)
        if inspect.isawaitable(answer):
            if inspect.iscoroutine(answer):
                answer.close()
            raise _AsyncHook("permit" if hook is self.permit else "fallback")
        return answer

    async def _run_in_thread(self, signal: Signal) -> Ending:
        """A cancel cannot stop the thread, so it sets the signal and waits."""
        ending: Ending | BaseException

        async def forward_cancel() -> None:
            try:
                await thread_ended.wait()
            except trio.Cancelled:
                signal.cancel()
                raise

        thread_ended = trio.Event()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(forward_cancel)
            try:
                ending = await trio.to_thread.run_sync(self.run_sync)
            except trio.Cancelled:
                raise
            except BaseException as error:
                # Raised below, so that it comes out as itself and not in the nursery's group.
                ending = error
            thread_ended.set()
        if isinstance(ending, BaseException):
            raise ending
        return ending

    async def call_other(self, name: str, arguments: Any) -> Report:
        if self._dispatch_other is None:
            return await super().call_other(name, arguments)
        return await self._dispatch_other(
            name, arguments, account=self.account, context=self.context
        )
