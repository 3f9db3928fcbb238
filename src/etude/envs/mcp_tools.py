"""The tools of an MCP server, over one connection that lasts as long as the run."""

import asyncio
import os
from collections import deque
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future, wait
from contextlib import asynccontextmanager
from typing import Any

from mcp import ClientSession, StdioServerParameters, stdio_client

from etude.config.agents import Tools, is_url
from etude.envs import mcp_client
from etude.envs.tool_calls import Result
from etude.errors import EtudeError, brief
from etude.images import readable
from etude.rewards.calling import event_loop
from etude.types import Row
from etude.utils.secrets.variables import NETWORK, child_variables, split_command
from etude.utils.threads import in_thread

STOP_SECONDS = 10
LAST_LINES, LAST_CHARS = 5, 600


class McpServer:
    def __init__(self, address: str, settings: Tools, model_sees: Callable[[], bool]) -> None:
        """`address` is a URL, or a command that speaks on standard input and output."""
        self._model_sees = model_sees
        self._address, self._settings, self._stop = address, settings, asyncio.Event()
        self._last_lines: deque[str] = deque(maxlen=LAST_LINES)
        self._relaying: list[Future[None]] = []
        self._listed: Future[list[Row]] = Future()
        self._holding = asyncio.run_coroutine_threadsafe(self._hold(), event_loop())
        either: list[Future[Any]] = [self._listed, self._holding]
        try:
            wait(either, return_when="FIRST_COMPLETED")
        except BaseException:
            self.close()
            raise
        if error := not self._listed.done() and self._holding.exception():
            needs = "a key, give it in tools.headers" if is_url(address) else "variables, name them in tools.variables"
            raise EtudeError(
                f"Cannot list the tools of the MCP server '{address}' {self._cause(error)} If it needs {needs}."
            ) from error

    async def _hold(self) -> None:
        """The client must be opened and closed by one task."""
        self._holder = asyncio.current_task()
        streams = mcp_client.http_streams(self._address, self._settings.headers) if is_url(self._address) else None
        async with streams or self._pipes() as (read, write), ClientSession(read, write) as self._session:
            async with asyncio.timeout(self._settings.timeout):
                await self._session.initialize()
                self._listed.set_result(await mcp_client.list_tools(self._session))
            await self._stop.wait()

    @asynccontextmanager
    async def _pipes(self) -> AsyncIterator[Any]:
        assigned, (command, *arguments) = split_command(self._address)
        variables = child_variables(*NETWORK, *self._settings.variables) | assigned
        started = StdioServerParameters(command=command, args=arguments, env=variables)
        reading, writing = os.pipe()
        self._relaying = [in_thread(self._relay, reading)]
        with open(writing, "w") as errors:
            async with stdio_client(started, errlog=errors) as pipes:
                errors.close()  # So that the pipe ends with the server.
                yield pipes

    def _relay(self, descriptor: int) -> None:
        """Pass on the server's standard error, and keep the last lines, which may say why it died."""
        with open(descriptor, "rb") as lines:
            for line in lines:
                self._last_lines.append(line.decode(errors="replace").strip())
                os.write(2, line)

    def tools(self) -> list[tuple[Row, Callable[..., Any]]]:
        """Each tool's schema, and an async function that calls it."""
        return [(schema, self._caller(schema["function"]["name"])) for schema in self._listed.result()]

    def _caller(self, name: str) -> Callable[..., Any]:
        async def call(**arguments: Any) -> Any:
            try:
                calling = mcp_client.call_tool(self._session, name, arguments, self._model_sees())
                text, failed = await self._while_connected(calling)
            except Exception:
                # A live server may refuse a call too, so it is asked something that it cannot refuse.
                try:
                    await self._while_connected(self._session.list_tools())
                except Exception as error:
                    cause = await asyncio.to_thread(self._cause, error)
                    lost = f"The MCP server '{self._address}' was lost during a call of '{name}' {cause}"
                    return Result(lost, failed=True, is_fatal=True)
                raise
            if failed:
                raise RuntimeError(readable(text))
            return text

        return call

    async def _while_connected(self, request: Any) -> Any:
        """A request whose connection breaks may never be answered."""
        assert self._holder
        task = asyncio.ensure_future(request)
        try:
            await asyncio.wait([task, self._holder], return_when="FIRST_COMPLETED")
            if self._holder.done():
                raise self._holder.exception() or ConnectionError("The connection is closed.")
            return task.result()
        finally:
            task.cancel()

    def _cause(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        wait(self._relaying, 1)
        said = " ".join(self._last_lines.copy())[-LAST_CHARS:]
        return f"({brief(error)})." + (f" It last wrote {said!r}." if said else "")

    def close(self) -> None:
        event_loop().call_soon_threadsafe(self._stop.set)
        wait([self._holding], STOP_SECONDS if self._listed.done() else 0)
        self._holding.cancel()
