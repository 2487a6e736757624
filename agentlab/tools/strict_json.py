"""Detached copies of strict JSON values, within fixed limits."""

from __future__ import annotations

import json
from collections.abc import Iterable
from math import isfinite
from typing import Any

MAX_DEPTH = 128
MAX_VALUES = 1_000_000
MAX_TEXT_BYTES = 64 * 1024 * 1024
MAX_INT_DIGITS = 4_000

_GREATEST_INT = 10**MAX_INT_DIGITS - 1
_LEAST_INT = -_GREATEST_INT
_SMALL = 1_000
# Past this many values a payload is measured before it is copied, because a few shared lists
# can stand for billions of values.
_UNMEASURED_VALUES = 5_000

TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep, or contains itself"
TOO_MANY_VALUES = f"holds more than {MAX_VALUES:,} values"

Path = tuple[str | int, ...]


class PayloadError(ValueError):
    """A value cannot be taken. The path grows as the error travels out of its containers."""

    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self.problem = problem
        self.path: Path = ()

    def inside(self, step: str | int) -> None:
        self.path = (step, *self.path)

    def __str__(self) -> str:
        return f"{format_path(self.path)}: {self.problem}"


class _Large(Exception):
    pass


def format_path(path: Iterable[str | int]) -> str:
    """Write a path as `$.to.lines[0]`, short enough for a message."""
    steps = [
        f".{step}"
        if isinstance(step, str) and step.isidentifier() and len(step) <= 60
        else f"[{step if isinstance(step, int) else json.dumps(step[:60])}]"
        for step in path
    ]
    if len(steps) > 12:
        steps[6:-5] = ["[...]"]
    return "$" + "".join(steps)


def snapshot(value: Any, *, allow_surrogates: bool = True) -> Any:
    """Return an equal copy that shares no container with `value`, or raise `PayloadError`.

    Only exact types pass, so no code of the value's own ever runs.
    """
    kind = type(value)
    if kind is dict and len(value) < _SMALL:
        # Most payloads are a few short strings and numbers, which no limit can touch.
        copied = value.copy()
        for key, item in copied.items():
            item_kind = type(item)
            if not (type(key) is str and key.isascii() and len(key) < _SMALL) or not (
                (item_kind is str and item.isascii() and len(item) < _SMALL)
                or (item_kind is int and _LEAST_INT <= item <= _GREATEST_INT)
            ):
                break
        else:
            return copied
    elif value is None or kind is bool or (kind is int and _LEAST_INT <= value <= _GREATEST_INT):
        return value
    try:
        return _Copier(_UNMEASURED_VALUES, allow_surrogates).copy(value, 1)
    except _Large:
        pass
    if _count_values(value, 1, {}) <= MAX_VALUES:
        try:
            return _Copier(MAX_VALUES, allow_surrogates).copy(value, 1)
        except _Large:  # Another thread has added to it.
            pass
    raise PayloadError(TOO_MANY_VALUES)


def _count_values(container: Any, depth: int, known: dict[int, int]) -> int:
    """Count as a copy would, but visit a shared container once, and give up past the limit."""
    if depth > MAX_DEPTH:
        raise PayloadError(TOO_DEEP)
    count = 1 + len(container)
    for item in container.values() if type(container) is dict else container:
        if count > MAX_VALUES:
            break
        if type(item) is dict or type(item) is list:
            count += (known.get(id(item)) or _count_values(item, depth + 1, known)) - 1
    known[id(container)] = count
    return count


class _Copier:
    __slots__ = ("allow_surrogates", "text_left", "values_left")

    def __init__(self, max_values: int, allow_surrogates: bool) -> None:
        self.values_left = max_values - 1
        self.text_left = MAX_TEXT_BYTES
        self.allow_surrogates = allow_surrogates

    def copy(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind is not dict and kind is not list:
            self.check_scalar(value)
            return value
        if depth > MAX_DEPTH:
            raise PayloadError(TOO_DEEP)
        self.values_left -= len(value)
        if self.values_left < 0:
            raise _Large
        # One atomic step, so a thread that changes the original cannot slip past the checks.
        copied = value.copy()
        if kind is dict:
            for key in copied:
                if type(key) is not str:
                    raise PayloadError(f"a key of type {type(key).__name__} is not JSON")
                self.text_left -= len(key) if key.isascii() else self.utf8_size(key)
        for step, item in copied.items() if kind is dict else enumerate(copied):
            item_kind = type(item)
            # The commonest scalars are checked here to spare a call.
            if item_kind is str and item.isascii():
                self.text_left -= len(item)
            elif item_kind is not int or not _LEAST_INT <= item <= _GREATEST_INT:
                try:
                    copied[step] = self.copy(item, depth + 1)
                except PayloadError as error:
                    error.inside(step)
                    raise
        if self.text_left < 0:
            raise _too_much_text()
        return copied

    def check_scalar(self, value: Any) -> None:
        kind = type(value)
        if kind is str:
            self.text_left -= len(value) if value.isascii() else self.utf8_size(value)
            if self.text_left < 0:
                raise _too_much_text()
        elif kind is float:
            if not isfinite(value):
                raise PayloadError(f"the float {value} is not JSON")
        elif kind is int:
            if not _LEAST_INT <= value <= _GREATEST_INT:
                raise PayloadError(f"an int has more than {MAX_INT_DIGITS:,} digits")
        elif value is not None and kind is not bool:
            raise PayloadError(f"a value of type {kind.__name__} is not JSON")

    def utf8_size(self, text: str) -> int:
        if len(text) > self.text_left:
            raise _too_much_text()
        try:
            return len(text.encode("utf-8", "surrogatepass" if self.allow_surrogates else "strict"))
        except UnicodeEncodeError:
            raise PayloadError("a string holds a lone surrogate") from None


def _too_much_text() -> PayloadError:
    return PayloadError(f"more than {MAX_TEXT_BYTES // 2**20} MiB of text")
