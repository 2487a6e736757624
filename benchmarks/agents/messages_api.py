"""The Messages API for the Anthropic SDK's client: a mock transport, or the loopback witness."""

from __future__ import annotations

import json
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import httpx2
from anthropic import AsyncAnthropic

from benchmarks.agents.conversation import History, Script
from benchmarks.agents.messages_format import read_history, tool_use_blocks
from benchmarks.latency.witness import shared_witness

MODEL = "scripted"
_NOT_A_KEY = "benchmark"


ClientFor = Callable[[Script], AsyncAnthropic]
_Respond = Callable[[httpx2.Request], httpx2.Response]


@asynccontextmanager
async def open_clients() -> AsyncIterator[ClientFor]:
    """The mock plays the latest script. Its one client is shared, as an application's would be."""
    respond: _Respond
    transport = httpx2.MockTransport(lambda request: respond(request))
    no_limit = httpx2.Limits(max_connections=None)
    async with (
        _client(httpx2.AsyncClient(transport=transport, trust_env=False)) as on_mock,
        _client(httpx2.AsyncClient(limits=no_limit, trust_env=False)) as on_loopback,
    ):

        def client_for(script: Script) -> AsyncAnthropic:
            nonlocal respond
            if script.stalls_in is not None:
                url = f"{shared_witness().url}/{script.stalls_in.token}"
                return on_loopback.with_options(base_url=url)
            respond = _responder(script)
            return on_mock

        yield client_for


def _client(http: httpx2.AsyncClient) -> AsyncAnthropic:
    url = shared_witness().url
    return AsyncAnthropic(api_key=_NOT_A_KEY, base_url=url, http_client=http, max_retries=0)


def _responder(script: Script) -> _Respond:
    calls = _Reply(tool_use_blocks(script), "tool_use")
    done = _Reply([{"type": "text", "text": "done"}], "end_turn")
    exchanges: list[tuple[bytes, _Reply]] = []

    def respond(request: httpx2.Request) -> httpx2.Response:
        body = request.content
        wants_tools = script.wants_tools(partial(_history, body, list(exchanges)))
        reply = calls if wants_tools else done
        exchanges.append((body, reply))
        if b'"stream":true' in body:
            kind, content = "text/event-stream", reply.streamed
        else:
            kind, content = "application/json", reply.whole
        return httpx2.Response(200, headers={"content-type": kind}, content=content)

    return respond


def _history(body: bytes, earlier: list[tuple[bytes, _Reply]]) -> History:
    """The conversation as a server has it: a request on a thread holds only what is new."""
    request = json.loads(body)
    messages = request["messages"]
    while request.get("thread", {}).get("type") == "continue":
        *earlier, (body, reply) = earlier
        request = json.loads(body)
        messages = [*request["messages"], reply.message, *messages]
    return read_history(messages)


class _Reply:
    def __init__(self, blocks: list[dict[str, Any]], stop_reason: str) -> None:
        self.message = message = {
            "id": f"msg_{stop_reason}",
            "type": "message",
            "role": "assistant",
            "model": MODEL,
            "content": blocks,
            "stop_reason": stop_reason,
            "usage": {"input_tokens": 1, "output_tokens": 1},
        }
        self.whole = json.dumps(message).encode()
        self.streamed = "".join(
            f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in _events(message)
        ).encode()


def _events(message: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield {"type": "message_start", "message": message | {"content": [], "stop_reason": None}}
    for index, block in enumerate(message["content"]):
        if block["type"] == "text":
            empty = block | {"text": ""}
            delta = {"type": "text_delta", "text": block["text"]}
        else:
            empty = block | {"input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
        yield {"type": "content_block_start", "index": index, "content_block": empty}
        yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    ending = {"stop_reason": message["stop_reason"]}
    yield {"type": "message_delta", "delta": ending, "usage": {"output_tokens": 1}}
    yield {"type": "message_stop"}
