"""The pytest plugin. It has fixtures and no hooks, so a test that asks for none is unaffected."""

from __future__ import annotations

import inspect
from collections.abc import AsyncIterator, Callable, Iterator
from typing import TYPE_CHECKING, Any

import pytest

from agentlab import testing

if TYPE_CHECKING:
    from agentlab import Supervisor
    from agentlab.testing import (
        FakeAnthropic,
        FaultServer,
        Gate,
        MisbehavingTool,
        Recorder,
        VirtualClock,
    )
    from agentlab.testing.misbehaving import Kind


@pytest.fixture
def _agentlab_trio_test(request: pytest.FixtureRequest) -> None:
    """Say what is missing before pytest trips over an async fixture that nothing can run."""
    plugins = request.config.pluginmanager.get_plugins()
    if not any(getattr(plugin, "__name__", None) == "pytest_trio.plugin" for plugin in plugins):
        pytest.fail(
            "agentlab's async fixtures need pytest-trio, which is not installed or is disabled: "
            "install agentlab-trio[testing]",
            pytrace=False,
        )
    if request.node.get_closest_marker("trio") is None:
        pytest.fail(
            "agentlab's async fixtures need a Trio test: make it `async def`, and either mark it "
            "with @pytest.mark.trio or set `trio_mode = true`",
            pytrace=False,
        )


@pytest.fixture
async def fault_server(_agentlab_trio_test: None) -> AsyncIterator[FaultServer]:
    """A running `FaultServer`: an HTTP server on loopback that misbehaves to order."""
    async with testing.FaultServer() as server:
        yield server


@pytest.fixture
async def fake_anthropic(_agentlab_trio_test: None) -> AsyncIterator[FakeAnthropic]:
    """A running `FakeAnthropic`: a scripted Messages API."""
    async with testing.FakeAnthropic() as server:
        yield server


@pytest.fixture
def virtual_clock(request: pytest.FixtureRequest) -> VirtualClock:
    """Run this Trio test on a `VirtualClock`, which holds still while a thread is working."""
    if "virtual_clock" not in inspect.signature(request.function).parameters:
        pytest.fail(
            "pytest-trio would run this test on the real clock: "
            "make virtual_clock a parameter of the test function itself",
            pytrace=False,
        )
    return testing.VirtualClock()


@pytest.fixture
def gate() -> Iterator[Gate]:
    """A closed `Gate`. It is opened after the test, so that no thread is left at it."""
    gate = testing.Gate()
    yield gate
    gate.open()


@pytest.fixture
async def supervisor(_agentlab_trio_test: None) -> AsyncIterator[Supervisor]:
    """A running supervisor, with no tools yet, that must be left clean.

    Teardown fails on an unsettled call, a leaked task or thread, or counters that disagree with
    the events.
    """
    __tracebackhide__ = True
    async with testing.open_checked_supervisor() as supervisor:
        yield supervisor


@pytest.fixture
def recorder(supervisor: Supervisor) -> Iterator[Recorder]:
    """A `Recorder` of the events and diagnostics of `supervisor`, by account."""
    with testing.Recorder(supervisor) as recorder:
        yield recorder


@pytest.fixture
def misbehaving_tool(supervisor: Supervisor) -> Callable[..., MisbehavingTool]:
    """A function that makes a `MisbehavingTool` and registers it with `supervisor`."""

    def make(kind: Kind, **options: Any) -> MisbehavingTool:
        misbehaving = testing.MisbehavingTool(kind, **options)
        supervisor.registry.register(misbehaving.tool)
        return misbehaving

    return make
