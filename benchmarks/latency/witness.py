"""An outside view of when work stops: a process that sees its connection close."""

from __future__ import annotations

import atexit
import functools
import os
import subprocess
import sys
from collections import defaultdict
from contextlib import suppress
from pathlib import Path


class Witness:
    """Its times compare with this process's, because `perf_counter` is system-wide."""

    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-I", str(Path(__file__).with_name("witness_server.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            # Out of reach of a Ctrl-C. It ends when its input closes.
            start_new_session=True,
        )
        assert self._process.stdout is not None
        self.port = int(self._process.stdout.readline())
        self.url = f"http://127.0.0.1:{self.port}"
        self._output = self._process.stdout.fileno()
        os.set_blocking(self._output, False)
        self._unfinished_line = b""
        self._times: dict[tuple[str, str], list[float]] = defaultdict(list)

    def times(self, event: str, token: str) -> list[float]:
        """When the requests for `token` have so far been "opened" or "closed"."""
        with suppress(BlockingIOError):
            received = self._unfinished_line + os.read(self._output, 1 << 20)
            *lines, self._unfinished_line = received.split(b"\n")
            for line in lines:
                seen_event, seen_token, time = line.decode().split()
                self._times[seen_event, seen_token].append(float(time))
        return self._times[event, token]

    def close(self) -> None:
        with self._process:
            self._process.kill()


@functools.cache
def shared_witness() -> Witness:
    witness = Witness()
    atexit.register(witness.close)
    return witness
