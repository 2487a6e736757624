"""Checks on the options of clients and servers."""

from __future__ import annotations

from collections.abc import Iterable


def check_duration(name: str, value: object) -> None:
    if type(value) not in (int, float):
        raise TypeError(f"{name} takes seconds as a number, not {type(value).__name__}")
    assert isinstance(value, int | float)
    if not 0 <= value <= 1e9:
        raise ValueError(f"{name} must be a finite number of seconds, zero or more, not {value!r}")


def check_limit(name: str, value: object) -> None:
    if type(value) is not int:
        raise TypeError(f"{name} takes an int, not {type(value).__name__}")
    if value < 1:
        raise ValueError(f"{name} must be positive, not {value}")


def check_text(name: str, value: object) -> None:
    if not isinstance(value, str):
        raise TypeError(f"{name} takes a str, not {type(value).__name__}")
    if not value:
        raise ValueError(f"{name} is empty")


def name_set(option: str, names: Iterable[str]) -> frozenset[str]:
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise TypeError(f"{option} takes a list of str, not {type(names).__name__}")
    unique = frozenset(names)
    for name in unique:
        check_text(f"an item of {option}", name)
    return unique
