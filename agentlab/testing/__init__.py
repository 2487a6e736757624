"""A test kit for structured concurrency: for any Trio code, and for agentlab's tools.

Names are imported on first use. pytest loads this package in every project that has agentlab
installed, and must not pay for Hypothesis, httpx or the Anthropic SDK there.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from agentlab.testing.fake_anthropic import FakeAnthropic
    from agentlab.testing.fault_server import FaultServer

__all__ = [
    "FakeAnthropic",
    "FaultServer",
]

_MODULE_OF = {
    "FakeAnthropic": "fake_anthropic",
    "FaultServer": "fault_server",
}

# Hidden from type checkers, which would otherwise accept any misspelt name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
