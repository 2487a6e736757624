"""MCP's stdio framing, one message to a line, over any Trio stream.

The SDK's own stdio transports cannot be cancelled promptly, and do not bound a line.
"""

from __future__ import annotations

import json
import logging
from contextlib import suppress
from typing import Any, final

import anyio
import trio
from mcp import types
from mcp.shared.message import SessionMessage

from agentlab.remote.wire import MAX_MESSAGE_BYTES

_logger = logging.getLogger("agentlab.remote")

_GONE = (
    trio.BrokenResourceError,
    trio.ClosedResourceError,
    anyio.BrokenResourceError,
    anyio.ClosedResourceError,
)


@final
class LineChannel:
    """`streams` is the pair that the SDK takes. `read` and `write` are the tasks behind it."""

    def __init__(self, stream: trio.abc.Stream, *, max_bytes: int = MAX_MESSAGE_BYTES) -> None:
        self._stream = stream
        self._max_bytes = max_bytes
        self._inbound, reader = anyio.create_memory_object_stream[SessionMessage | Exception]()
        self._writer, self._outbound = anyio.create_memory_object_stream[SessionMessage]()
        self.streams = (reader, self._writer)
        self.fault: str | None = None
        self._unanswered: set[object] = set()
        self._answered = trio.lowlevel.ParkingLot()

    def end_input(self) -> None:
        """Tell the SDK that nothing more will come."""
        self._inbound.close()

    def close(self) -> None:
        for end in (self._inbound, self._outbound, *self.streams):
            end.close()

    async def wait_answered(self) -> None:
        """Wait until each request that was read has been cancelled, or its answer written."""
        while self._unanswered:
            await self._answered.park()

    async def read(self) -> None:
        """Returns when the peer has stopped sending."""
        line = bytearray()
        with suppress(*_GONE):
            while chunk := await self._stream.receive_some(2**16):
                *endings, rest = chunk.split(b"\n")
                for ending in endings:
                    line += ending
                    await self._take(line)
                    line = bytearray()
                line += rest
                if len(line) > self._max_bytes:
                    self.fault = f"it sent a message of more than {self._max_bytes:,} bytes"
                    return
            await self._take(line)

    async def write(self) -> None:
        """Returns when the peer has stopped listening, or the SDK has no more to say."""
        try:
            with self._outbound, suppress(*_GONE):
                async for item in self._outbound:
                    message = item.message
                    text = message.model_dump_json(by_alias=True, exclude_unset=True)
                    await self._stream.send_all(f"{text}\n".encode())
                    if isinstance(message, types.JSONRPCResponse | types.JSONRPCError):
                        self._forget(message.id)
        finally:
            self._unanswered.clear()
            self._answered.unpark_all()

    async def _take(self, line: bytearray) -> None:
        if not line or line.isspace():
            return
        try:
            message = types.jsonrpc_message_adapter.validate_json(line, by_name=False)
        except ValueError:
            await self._refuse(line)
            return
        if isinstance(message, types.JSONRPCRequest):
            self._unanswered.add(message.id)
        elif getattr(message, "method", None) == "notifications/cancelled":
            self._forget((getattr(message, "params", None) or {}).get("requestId"))
        await self._inbound.send(SessionMessage(message))

    async def _refuse(self, line: bytearray) -> None:
        """Fail the request that a bad line belongs to, so that nobody waits for it in vain."""
        _logger.warning("ignored a line of %d bytes that is not an MCP message", len(line))
        try:
            # This parser takes more than the SDK's does, such as a lone surrogate.
            fields: Any = json.loads(line.decode(errors="replace"))
            request_id = fields["id"]
            str(request_id).encode()
            error = types.ErrorData(code=types.PARSE_ERROR, message="the message is not valid MCP")
            failure = types.JSONRPCError(jsonrpc="2.0", id=request_id, error=error)
        except (ValueError, RecursionError, LookupError, TypeError):
            return
        if "method" in fields:
            await self._writer.send(SessionMessage(failure))
        elif "jsonrpc" in fields:
            await self._inbound.send(SessionMessage(failure))

    def _forget(self, request_id: object) -> None:
        if isinstance(request_id, int | str):
            self._unanswered.discard(request_id)
        if not self._unanswered:
            self._answered.unpark_all()
