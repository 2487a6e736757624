"""Checks on the options of clients and servers."""

from __future__ import annotations

import ipaddress
from collections.abc import Iterable

from agentlab._checks import check_seconds, check_text
from agentlab.remote.wire import MAX_SECONDS


def check_duration(name: str, value: float) -> None:
    check_seconds(name, value)
    if value > MAX_SECONDS:
        raise ValueError(f"{name} must be at most {MAX_SECONDS:,.0f} seconds, not {value!r}")


def name_set(option: str, names: Iterable[str]) -> frozenset[str]:
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise TypeError(f"{option} takes a list of str, not {type(names).__name__}")
    unique = frozenset(names)
    for name in unique:
        check_text(f"an item of {option}", name)
    return unique


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
