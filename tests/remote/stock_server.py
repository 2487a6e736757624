"""An MCP server made of the SDK alone, on asyncio. With the argument `http`, it prints its URL."""

import socket
import sys
from collections import defaultdict

import anyio
import uvicorn
from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("stock", instructions="Ask nicely.", log_level="ERROR")
unwound = defaultdict(anyio.Event)


@server.tool()
async def add(a: int, b: int) -> dict[str, int]:
    """Add two numbers."""
    return {"sum": a + b}


@server.tool(name="weather.today", structured_output=False)
async def weather() -> str:
    return "rain"


@server.tool()
async def refuses() -> str:
    raise ToolError("not today")


@server.tool()
async def picture() -> Image:
    return Image(data=b"pixels", format="png")


@server.tool(structured_output=False)
async def count(context: Context) -> str:
    for step in (1, 2, 3):
        await context.report_progress(step, 3)
    return "counted"


@server.tool()
async def hang(key: str, context: Context) -> None:
    try:
        await context.report_progress(0)
        await anyio.sleep_forever()
    finally:
        unwound[key].set()


@server.tool(structured_output=False)
async def wait_unwound(key: str) -> str:
    await unwound[key].wait()
    return "seen"


if sys.argv[1:] == ["http"]:
    listener = socket.create_server(("127.0.0.1", 0))
    print(f"http://127.0.0.1:{listener.getsockname()[1]}/mcp", file=sys.stderr, flush=True)
    config = uvicorn.Config(server.streamable_http_app(), log_level="error")
    uvicorn.Server(config).run([listener])
else:
    server.run()
