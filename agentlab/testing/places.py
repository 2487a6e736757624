"""Where a task is suspended, in terms of the code under test."""

from __future__ import annotations

import linecache
from typing import NamedTuple

from trio.lowlevel import Task

_MACHINERY = ("trio.", "contextlib.", "agentlab.signal.", "agentlab.testing.")


class Frame(NamedTuple):
    filename: str
    lineno: int
    function: str


class Place(NamedTuple):
    task: str
    # Outermost first, and never empty.
    frames: tuple[Frame, ...]

    @staticmethod
    def of(task: Task, label: str | None = None) -> Place:
        """The place of a task that has not ended."""
        every, own = [], []
        for frame, lineno in task.iter_await_frames():
            every.append(Frame(frame.f_code.co_filename, lineno, frame.f_code.co_name))
            if not f"{frame.f_globals.get('__name__')}.".startswith(_MACHINERY):
                own.append(every[-1])
        return Place(label or task.name, tuple(own or every[:1]))

    def __str__(self) -> str:
        return f"task {self.task} at {self.frames[-1].filename}:{self.frames[-1].lineno}"

    def with_stack(self) -> str:
        lines = [f"  task {self.task}"]
        for filename, lineno, function in self.frames:
            lines.append(f"    {filename}:{lineno} in {function}")
            if source := linecache.getline(filename, lineno).strip():
                lines.append(f"      {source}")
        return "\n".join(lines)
