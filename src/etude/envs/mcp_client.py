"""MCP's messages through the official client, whose versions 1 and 2 agree on the wire and not in their attributes."""

import asyncio
import base64
import importlib
import json
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

from mcp import ClientSession
from mcp.client.streamable_http import streamable_http_client
from mcp.types import PaginatedRequestParams

from etude.clients.hosts import is_local
from etude.errors import EtudeError
from etude.images import Image, ImageLoader
from etude.images.text import MarkedText
from etude.types import Row

CONNECT_SECONDS = 30
httpx = importlib.import_module("httpx" if version("mcp").startswith("1.") else "httpx2")


@asynccontextmanager
async def http_streams(url: str, headers: Mapping[str, str]) -> AsyncIterator[Any]:
    # A proxy would be sent any key in the address. Each call is timed by its caller.
    timeout = httpx.Timeout(CONNECT_SECONDS, read=None, pool=None)
    async with (
        httpx.AsyncClient(headers=headers, timeout=timeout, trust_env=not is_local(url)) as http,
        streamable_http_client(url, http_client=http) as streams,
    ):
        yield streams[:2]


async def list_tools(session: ClientSession) -> list[Row]:
    """The server's tools, described as chat templates take them."""
    pages = [_on_the_wire(await session.list_tools())]
    while cursor := pages[-1].get("nextCursor"):
        pages.append(_on_the_wire(await session.list_tools(params=PaginatedRequestParams(cursor=cursor))))
    functions = (
        {"name": tool["name"], "description": tool["description"] or "", "parameters": tool["inputSchema"]}
        for page in pages
        for tool in page["tools"]
    )
    return [{"type": "function", "function": function} for function in functions]


async def call_tool(session: ClientSession, name: str, arguments: Row, model_sees: bool) -> tuple[str, bool]:
    """The result as text, with a mark for each image if the `model_sees`, and whether the tool reports an error."""
    result = _on_the_wire(await session.call_tool(name, arguments))
    parts, structured = result["content"], result.get("structuredContent")
    shown = {data for part in parts if (data := _image_data(part))} if model_sees else set()
    images = {data: await asyncio.to_thread(_decoded, data) for data in shown}
    texts = [str(images.get(_image_data(part)) or _as_text(part)) for part in parts]
    # Most servers repeat a structured result as text or as an image.
    leaves = list(_leaves(structured))
    is_repeated = texts and (all(_is_in(leaf, texts) for leaf in leaves) or not shown.isdisjoint(leaves))
    if structured is not None and not is_repeated:
        texts.append(json.dumps(structured, ensure_ascii=False))
    return MarkedText("\n".join(texts)), bool(result["isError"])


def _image_data(part: Row) -> str:
    """The base 64 of an image or of an embedded image file. It is empty for any other part."""
    inner = part.get("resource") or part
    return (inner.get("data") or inner.get("blob") or "") if (inner.get("mimeType") or "").startswith("image/") else ""


def _decoded(data: str) -> Image | None:
    """The image, or None if it cannot be read, as an SVG cannot. The model is then told that it came."""
    try:
        return ImageLoader().load(f"data:;base64,{data}", "An MCP server")
    except EtudeError:
        return None


def _on_the_wire(message: Any) -> Row:
    fields: Row = message.model_dump(mode="json", by_alias=True)
    return fields


def _as_text(part: Row) -> str:
    """What is not text is named, so that the model knows that it came."""
    inner = part.get("resource") or part
    if inner.get("text") is not None:
        return str(inner["text"])
    if inner.get("blob") and (inner.get("mimeType") or "").startswith(("text/", "application/json")):
        return base64.b64decode(inner["blob"]).decode(errors="replace")
    known = filter(None, (inner.get(key) for key in ("name", "uri", "mimeType", "description")))
    return f"[{part['type']}: {', '.join(known)}]"


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _leaves(inner)
    else:
        yield value


def _is_in(leaf: Any, texts: list[str]) -> bool:
    spellings = (str(leaf), json.dumps(leaf), json.dumps(leaf, ensure_ascii=False))
    return any(spelling in text for text in texts for spelling in spellings)
