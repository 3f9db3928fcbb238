"""An MCP server for the tests, under either version of the package."""

import base64
import io
import os
import sys
from pathlib import Path

import PIL.Image
from mcp.types import CallToolResult

try:
    from mcp.server.mcpserver import MCPServer
except ImportError:
    from mcp.server.fastmcp import FastMCP as MCPServer

RESULTS = {
    "text": {"content": [{"type": "resource", "resource": {"uri": "file:///a.txt", "text": "a file's text"}}]},
    "blob": {
        "content": [
            {
                "type": "resource",
                "resource": {"uri": "file:///b", "mimeType": "text/csv", "blob": base64.b64encode(b"1,2").decode()},
            }
        ]
    },
    "link": {"content": [{"type": "resource_link", "uri": "file:///a.txt", "name": "notes"}]},
    "image": {"content": [{"type": "image", "data": "AAAA", "mimeType": "image/png"}]},
    "structured": {"content": [], "structuredContent": {"degrees": 21}},
    "summary": {"content": [{"type": "text", "text": "Mild."}], "structuredContent": {"degrees": 21}},
}


def png(colour):
    PIL.Image.new("RGB", (16, 16), colour).save(file := io.BytesIO(), "png")
    return base64.b64encode(file.getvalue()).decode()


BLUE_FILE = {"type": "resource", "resource": {"uri": "file:///c", "mimeType": "image/png", "blob": png("blue")}}
PICTURES = {
    "red": {"content": [{"type": "image", "data": png("red"), "mimeType": "image/png"}]},
    "blue": {"content": [BLUE_FILE], "structuredContent": BLUE_FILE},
}


def make():
    server = MCPServer("tests", log_level="CRITICAL")

    @server.tool()
    def divide(a: int, b: int) -> float:
        """Divide two numbers."""
        return a / b

    @server.tool(name="get-result")
    def result(kind: str) -> CallToolResult:
        return CallToolResult.model_validate((RESULTS | PICTURES)[kind])

    @server.tool()
    def crash() -> str:
        print("The disk is on fire.", file=sys.stderr, flush=True)
        os._exit(1)

    return server


if __name__ == "__main__":
    Path("pid").write_text(str(os.getpid()))
    Path("variables").write_text(" ".join(os.environ))
    make().run()
