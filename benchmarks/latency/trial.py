"""The record that the callers and the work of one trial write their times into."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

from benchmarks.latency.witness import shared_witness
from benchmarks.latency.workloads import SPINNING_PROCESS, WITNESSED
from benchmarks.loops import new_event

_tokens = map(str, itertools.count())


class Trial:
    def __init__(self, workload: str, size: int, due: float | None = None) -> None:
        self.size = size
        self.due = due
        self.token = next(_tokens)
        self.spawning = 0
        self.unreleased = size
        self.released_at = 0.0
        self.all_released = new_event()
        self.tasks_may_end = new_event()
        self.threads_may_end = threading.Event()
        self._workload = workload
        # Lists, because appending is safe from any thread.
        self.starts: list[None] = []
        self.stops: list[float] = []

    def time_left(self) -> float | None:
        """The timeout that makes a call starting now expire together with the others."""
        return None if self.due is None else max(self.due - perf_counter(), 1e-6)

    def note_release(self) -> None:
        self.unreleased -= 1
        if not self.unreleased:
            self.released_at = perf_counter()
            self.all_released.set()

    @contextmanager
    def working(self) -> Iterator[None]:
        self.starts.append(None)
        try:
            yield
        finally:
            self.stops.append(perf_counter())

    def let_work_end(self) -> None:
        self.tasks_may_end.set()
        self.threads_may_end.set()

    def has_started(self) -> bool:
        if self._workload == SPINNING_PROCESS:
            opened = shared_witness().times("opened", self.token)
            return len(opened) == self.size and not self.spawning
        return len(self.starts) == self.size

    def stop_times(self) -> list[float]:
        if self._workload in WITNESSED:
            return shared_witness().times("closed", self.token)
        return self.stops
