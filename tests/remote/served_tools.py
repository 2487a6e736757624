"""Tools for a server under test. The tests import them, and also run `agentlab serve` on them."""

import os
import subprocess
import sys
from collections import defaultdict
from typing import Any

import trio

from agentlab import Invocation, ToolError, tool

PIXEL = (
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk"
    "YPhfDwAChwGA60e6kgAAAABJRU5ErkJggg=="
)
PICTURE = {
    "content": [
        {"type": "text", "text": "one pixel"},
        {"type": "image", "data": PIXEL, "mimeType": "image/png"},
    ],
    "structuredContent": {"width": 1},
}

# Tools keep their state by a key of the test's choosing, since tests share a server.
_events: defaultdict[str, trio.Event] = defaultdict(trio.Event)
_writes: defaultdict[str, int] = defaultdict(int)


def nested(levels):
    value: Any = "core"
    for _ in range(levels):
        value = {"in": value}
    return value


AWKWARD = {
    "surrogate": {"te\udc00xt": "half \ud83d a pair"},
    "surrogate_text": "half \ud83d a pair",
    "long_int": {"n": 10**3999},
    "deep": nested(128),
    "nulls": {"a": None, "b": [None]},
    "none": None,
    "false": False,
    "error_shaped": {"error": {"code": "TIMEOUT", "message": "only data"}},
}


@tool
async def add(a: int, b: int) -> dict:
    """Add two numbers."""
    return {"sum": a + b}


@tool
async def echo(value: Any) -> Any:
    return value


@tool
async def whoami(invocation: Invocation, account: str = "") -> dict:
    return {"account": invocation.account, "call_id": invocation.call_id, "pid": os.getpid()}


@tool
async def count(invocation: Invocation) -> str:
    for step in (1, 2, 3):
        invocation.progress({"progress": step, "total": 3})
    return "counted"


@tool
async def picture() -> dict:
    return PICTURE


@tool
async def awkward(kind: str, invocation: Invocation) -> Any:
    invocation.progress(AWKWARD[kind])
    return AWKWARD[kind]


@tool
async def sold_out(invocation: Invocation) -> dict:
    invocation.report_failure("none left")
    return {"stock": 0}


@tool
async def refuses() -> None:
    raise ToolError("not today")


@tool
async def hang(key: str, invocation: Invocation) -> None:
    invocation.progress("hanging")
    try:
        await trio.sleep_forever()
    finally:
        _events[f"{key} unwound"].set()


@tool
async def write(key: str, invocation: Invocation) -> dict:
    """Cannot be stopped, and goes through once `key` is announced."""
    invocation.progress("writing")
    with trio.CancelScope(shield=True):
        await _events[key].wait()
    _writes[key] += 1
    return {"written": key}


@tool
async def writes(key: str) -> int:
    return _writes[key]


@tool
async def announce(key: str) -> None:
    _events[key].set()


@tool
async def wait_for(key: str) -> str:
    await _events[key].wait()
    return "seen"


@tool
def chatter() -> str:
    print("from print", end="", flush=True)
    os.write(1, b"from the descriptor")
    child = "import sys; print('from a child', end=''); sys.exit(len(sys.stdin.read()))"
    subprocess.run([sys.executable, "-c", child], check=True)
    return "chatted"


@tool(run_in="process")
def chatter_in_worker() -> str:
    print("from a worker", end="", flush=True)
    return os.read(0, 100).decode()


if os.environ.get("CHATTER_AT_IMPORT"):
    print("from the import", end="", flush=True)
