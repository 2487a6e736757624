"""Checks on the arguments that `Agent` and `EventAgent` share."""

from __future__ import annotations

from agentlab import Supervisor
from agentlab.agent.history import checked_content
from agentlab.agent.provider import Block


def check_supervisor(supervisor: object) -> None:
    if not isinstance(supervisor, Supervisor):
        raise TypeError(
            f"expected a Supervisor, not {type(supervisor).__name__}: "
            "get one from `async with open_supervisor(tools) as supervisor`"
        )


def checked_account(account: object) -> str:
    if not isinstance(account, str):
        raise TypeError(f"account must be a str, not {type(account).__name__}")
    if not account:
        raise ValueError("account must not be empty")
    return account


def checked_limit(name: str, value: object) -> int:
    if type(value) is not int:
        raise TypeError(f"{name} must be an int, not {type(value).__name__}")
    if value < 1:
        raise ValueError(f"{name} must be at least 1, not {value}")
    return value


def checked_system(system: object) -> str | list[Block] | None:
    return None if system is None or system == "" else checked_content("system", system)
