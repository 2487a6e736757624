"""Handlers for worker processes, in a module that is quick for a worker to import."""

from __future__ import annotations

import os
import subprocess
import sys

from agentlab import Invocation

EXIT_CODE = 3


def own_pid() -> int:
    return os.getpid()


def spin() -> None:
    while True:
        pass


def flood(invocation: Invocation) -> None:
    while not invocation.signal.cancelled:
        invocation.progress({"account": invocation.account})
    invocation.signal.raise_if_cancelled()


def wait_for_child(invocation: Invocation) -> None:
    """Deaf to its signal, with a process of its own that must not be left behind either."""
    with subprocess.Popen(["sleep", "600"]) as child:
        invocation.progress([os.getpid(), child.pid])


def leave() -> None:
    sys.exit(EXIT_CODE)
