"""A loopback server that starts a response, never ends it, and prints when the client hangs up.

It runs as a script in a process of its own, so it takes no time from the loop under test.
It prints its port, then `opened TOKEN TIME` and `closed TOKEN TIME` for each request to `/TOKEN`.
"""

from __future__ import annotations

import asyncio
import json
import sys
from time import perf_counter
from typing import cast

_MESSAGE = {
    "id": "msg_1",
    "type": "message",
    "role": "assistant",
    "model": "scripted",
    "content": [],
    "usage": {"input_tokens": 1, "output_tokens": 1},
}
# The start of a Messages API stream. To a plain HTTP client it is the first chunk of a body.
_EVENTS: list[dict[str, object]] = [
    {"type": "message_start", "message": _MESSAGE},
    {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
    {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "Hello"}},
]
_BODY = "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in _EVENTS)
_RESPONSE = (
    "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
    f"{len(_BODY):x}\r\n{_BODY}\r\n"
).encode()


class _Connection(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._head = b""
        self._token: str | None = None

    def data_received(self, data: bytes) -> None:
        self._head += data
        if self._token is None and b"\r\n\r\n" in self._head:
            self._token = self._head.split()[1].split(b"/")[1].decode()
            self._transport.write(_RESPONSE)
            print("opened", self._token, perf_counter(), flush=True)

    def connection_lost(self, error: Exception | None) -> None:
        if self._token is not None:
            print("closed", self._token, perf_counter(), flush=True)


async def _serve_until_stdin_closes() -> None:
    server = await asyncio.get_running_loop().create_server(
        _Connection, "127.0.0.1", 0, backlog=1024
    )
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(_serve_until_stdin_closes())
