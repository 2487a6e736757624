"""The MCP SDK's client and server in one process. It makes tool calls, and is no agent loop."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from mcp import Client, MCPError
from mcp.server import MCPServer
from mcp.types import TextContent

from benchmarks.agents.conversation import TOOL_DESCRIPTION, TOOL_NAME, NewConversation, Setup
from benchmarks.agents.direct_calls import DirectCalls


@asynccontextmanager
async def open_loop(setup: Setup) -> AsyncIterator[NewConversation]:
    server = MCPServer("benchmark", log_level=None)
    server.tool(TOOL_NAME, description=TOOL_DESCRIPTION, structured_output=False)(setup.function)
    # Direct dispatch is the cheaper mode. Over streams, a timeout need not wait for the handler.
    mode = "auto" if setup.timeout is None else "legacy"
    async with Client(server, mode=mode, validate_tool_results=False) as client:

        async def call(arguments: dict[str, int]) -> str:
            try:
                result = await client.call_tool(TOOL_NAME, arguments, setup.timeout)
            except MCPError as error:
                return str(error)
            return "".join(part.text for part in result.content if isinstance(part, TextContent))

        yield partial(DirectCalls, call)
