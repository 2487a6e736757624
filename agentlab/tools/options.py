"""A tool's options, and the checks on numbers that the supervisor's options share."""

from __future__ import annotations

from typing import Any, Literal, TypedDict, final

import msgspec


def check_seconds(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number of seconds, not {type(value).__name__}")
    if not value >= 0:
        raise ValueError(f"{name} must be zero or more seconds, not {value!r}")


def check_count(name: str, value: object, *, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be an int, not {type(value).__name__}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")


@final
class Breaker(msgspec.Struct, frozen=True, kw_only=True):
    """Refuse an account's calls to a tool for `cooldown` seconds after `failures` in a row."""

    failures: int = 5
    cooldown: float = 30.0

    def __post_init__(self) -> None:
        check_count("failures", self.failures)
        check_seconds("cooldown", self.cooldown)


class ToolOptions(TypedDict, total=False):
    timeout: float | None
    background: bool
    run_in: Literal["thread", "process"] | None
    max_concurrency: int | None
    permission: Any
    breaker: Breaker | bool | None


def check_options(options: ToolOptions) -> None:
    for name in options.keys() - ToolOptions.__optional_keys__:
        known = ", ".join(ToolOptions.__annotations__)
        raise TypeError(f"there is no option {name!r}; the options are {known}")
    if (timeout := options.get("timeout")) is not None:
        check_seconds("timeout", timeout)
    if (max_concurrency := options.get("max_concurrency")) is not None:
        check_count("max_concurrency", max_concurrency)
    if not isinstance(options.get("background", False), bool):
        raise TypeError("background must be True or False")
    if (run_in := options.get("run_in")) not in (None, "thread", "process"):
        raise ValueError(f"run_in must be 'thread', 'process' or None, not {run_in!r}")
    if not isinstance(options.get("breaker"), Breaker | bool | None):
        raise TypeError("breaker must be True, False or an agentlab.Breaker")
