"""Keeps standard output for the command's own answer."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import IO


@contextmanager
def reserved_stdout() -> Iterator[IO[str]]:
    """Give the real standard output, and send all else that is printed to standard error."""
    original = sys.stdout
    original.flush()
    try:
        descriptor = original.fileno()
    except OSError:  # Captured in memory, so no child process can write to it.
        with redirect_stdout(sys.stderr):
            yield original
        return
    # Done on the descriptor, to cover worker processes and a tool's own children too.
    with open(
        os.dup(descriptor), "w", encoding=original.encoding, errors="backslashreplace"
    ) as reserved:
        os.dup2(sys.stderr.fileno(), descriptor)
        try:
            yield reserved
        finally:
            original.flush()
            os.dup2(reserved.fileno(), descriptor)
