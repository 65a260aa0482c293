"""A server made with the official Python SDK, 1.x or 2.x: sdk_server.py stdio | MODE PORT.

The modes are sse, http, json (Streamable HTTP with JSON replies) and stateless (2.x, refusing every older revision).
"""

import base64
import sys

import uvicorn
from mcp.types import ImageContent
from pydantic import BaseModel
from starlette.responses import JSONResponse

mode = sys.argv[1]
try:
    from mcp.server.mcpserver import MCPServer

    server, http_options = MCPServer("sdk"), {"json_response": mode == "json"}
except ImportError:
    from mcp.server.fastmcp import FastMCP

    server, http_options = FastMCP("sdk", json_response=mode == "json"), {}


class Point(BaseModel):
    x: int
    y: int


@server.tool()
def echo(text: str) -> str:
    """Answer with the text."""
    return text


@server.tool()
def mirror(point: Point) -> Point:
    """Swap the coordinates of a point."""
    return Point(x=point.y, y=point.x)


@server.tool()
def photo() -> ImageContent:
    """Answer with an image, which the SDK repeats as structured content."""
    return ImageContent(type="image", data=base64.b64encode(bytes(3000)).decode(), mimeType="image/png")


def only_stateless(app):
    async def guarded(scope, receive, send):
        if scope["type"] != "http" or (b"mcp-protocol-version", b"2026-07-28") in scope["headers"]:
            return await app(scope, receive, send)
        error = {"code": -32022, "message": "Unsupported protocol version", "data": {"supported": ["2026-07-28"]}}
        return await JSONResponse({"jsonrpc": "2.0", "id": None, "error": error}, 400)(scope, receive, send)

    return guarded


if mode == "stdio":
    server.run()
else:
    app = server.sse_app() if mode == "sse" else server.streamable_http_app(**http_options)
    app = only_stateless(app) if mode == "stateless" else app
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[2]), log_level="warning", timeout_graceful_shutdown=0)
