"""What Linux says about processes, whatever the supervisor believes."""

from __future__ import annotations

import os
from pathlib import Path

import trio


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def is_alive(pid: int) -> bool:
    return _session_if_alive(pid) is not None


def alive_in_session(session: int) -> list[int]:
    pids = [int(name) for name in os.listdir("/proc") if name.isdigit()]
    return [pid for pid in pids if _session_if_alive(pid) == session]


async def wait_until_dead(*pids: int) -> None:
    while any(is_alive(pid) for pid in pids):  # noqa: ASYNC110 - only a parent can wait for a pid
        await trio.sleep(0.001)


def _session_if_alive(pid: int) -> int | None:
    try:
        stat = Path(f"/proc/{pid}/stat").read_bytes()
    except (FileNotFoundError, ProcessLookupError):
        return None
    state, _parent, _group, session = stat.rpartition(b")")[2].split()[:4]
    return None if state in b"ZX" else int(session)
