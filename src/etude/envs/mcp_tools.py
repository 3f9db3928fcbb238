"""The tools of an MCP server, through the official client."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import asynccontextmanager
from typing import Any

import httpx
from mcp import ClientSession, StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client

from etude.errors import EtudeError, brief
from etude.hosts import is_local
from etude.rewards.calling import event_loop
from etude.secrets.variables import NETWORK, child_variables, split_command
from etude.types import Row

STOP_SECONDS = 10
HTTP_TIMEOUT = httpx.Timeout(30, read=300)  # The client's own defaults.


class McpServer:
    def __init__(self, address: str, seconds: float, variables: Sequence[str] = ()) -> None:
        """`address` is a URL, or a command that speaks on standard input and output and gets these `variables`."""
        self._address, self._variables, self._stop = address, variables, asyncio.Event()
        self._is_url = address.startswith(("http://", "https://"))
        self._listed: Future[list[Any]] = Future()
        self._holding = asyncio.run_coroutine_threadsafe(self._hold(seconds), event_loop())
        either: list[Future[Any]] = [self._listed, self._holding]
        try:
            wait(either, return_when="FIRST_COMPLETED")
        except BaseException:
            self.close()
            raise
        if error := not self._listed.done() and self._holding.exception():
            while isinstance(error, BaseExceptionGroup):
                error = error.exceptions[0]
            hint = "" if self._is_url else " If it needs environment variables, name them in tools.variables."
            raise EtudeError(f"Cannot list the tools of the MCP server '{address}' ({brief(error)}).{hint}") from error

    async def _hold(self, seconds: float) -> None:
        """The client must be opened and closed by one task."""
        async with self._streams() as streams, ClientSession(*streams[:2]) as self._session:
            async with asyncio.timeout(seconds):
                await self._session.initialize()
                pages = [await self._session.list_tools()]
                while pages[-1].nextCursor:
                    pages.append(await self._session.list_tools(pages[-1].nextCursor))
            self._listed.set_result([tool for page in pages for tool in page.tools])
            await self._stop.wait()

    @asynccontextmanager
    async def _streams(self) -> AsyncIterator[Any]:
        if self._is_url:
            # A proxy would be sent any key in the address.
            async with (
                httpx.AsyncClient(timeout=HTTP_TIMEOUT, trust_env=not is_local(self._address)) as http,
                streamable_http_client(self._address, http_client=http) as streams,
            ):
                yield streams
        else:
            assigned, (command, *arguments) = split_command(self._address)
            variables = child_variables(*NETWORK, *self._variables) | assigned
            started = StdioServerParameters(command=command, args=arguments, env=variables)
            async with stdio_client(started, errlog=2) as pipes:  # type: ignore[arg-type]  # A notebook's stderr is no file.
                yield pipes

    def tools(self) -> list[tuple[Row, Callable[..., Any]]]:
        """Each one's schema, and an async function that calls it."""
        return [(_schema(tool), self._caller(tool.name)) for tool in self._listed.result()]

    def _caller(self, name: str) -> Callable[..., Any]:
        async def call(**arguments: Any) -> str:
            result = await self._session.call_tool(name, arguments)
            text = "\n".join(getattr(part, "text", f"[{part.type}]") for part in result.content)
            if result.isError:
                raise RuntimeError(text)
            return text

        return call

    def close(self) -> None:
        event_loop().call_soon_threadsafe(self._stop.set)
        wait([self._holding], STOP_SECONDS if self._listed.done() else 0)
        self._holding.cancel()


def _schema(tool: Any) -> Row:
    function = {"name": tool.name, "description": tool.description or "", "parameters": tool.inputSchema}
    return {"type": "function", "function": function}
