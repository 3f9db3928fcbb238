"""The policy as a chat server on the loopback interface."""

import asyncio
import gc
import socket
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

import psutil
import uvicorn
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from etude.envs.agents.api import MAX_REQUEST_BYTES, ChatApi
from etude.envs.agents.in_process import served_in_process
from etude.envs.agents.session import Session
from etude.rewards.calling import event_loop
from etude.utils.open_files import raise_file_limit

HOST = "127.0.0.1"
STOP_SECONDS = 5
# Longer than clients keep an idle connection, so that none is closed just as it is used again.
KEEP_ALIVE_SECONDS = 120
# Both ends of a connection, the three files of an event loop, and one to spare.
FILES_AN_EPISODE = 6


class ChatServer:
    """The server starts with the first episode, so that only the main process has one."""

    def __init__(self, roles: Sequence[str]) -> None:
        self._api, self._max_files = ChatApi(roles), raise_file_limit()
        self.max_episodes = max(1, self._max_files // 2 // FILES_AN_EPISODE)
        """How many episodes may run at once, in half of the files that this process may open."""
        self._running, self._url, self._admitted = ExitStack(), "", 0

    def admit(self, key: str, session: Session) -> str:
        """Send the requests with this key to the session, and return the base URL."""
        if not self._url:
            self._start()
        # A client that an earlier episode never closed holds its files until the garbage is collected.
        if self._admitted % self.max_episodes == 0 and psutil.Process().num_fds() > self._max_files // 4:
            gc.collect()
        self._admitted += 1
        self._api.sessions[key] = session
        return self._url

    def dismiss(self, key: str) -> None:
        self._api.sessions.pop(key, None)

    def _start(self) -> None:
        listener = socket.create_server((HOST, 0), backlog=4096)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        port = listener.getsockname()[1]
        app = Starlette(routes=[Route("/{path:path}", self._respond, methods=["GET", "POST"])])
        config = uvicorn.Config(app, log_config=None, access_log=False, lifespan="off", ws="none", backlog=4096)
        config.timeout_graceful_shutdown, config.timeout_keep_alive = 1, KEEP_ALIVE_SECONDS
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        self._running.callback(thread.join, STOP_SECONDS)
        self._running.callback(setattr, server, "should_exit", True)
        self._running.enter_context(served_in_process(HOST, port, self._api))
        # Async agents that wait for replies in `asyncio.to_thread` need a thread each, to be sampled in one batch.
        event_loop().set_default_executor(ThreadPoolExecutor(self.max_episodes))
        self._url = f"http://{HOST}:{port}/v1"

    async def _respond(self, http: Request) -> Response:
        try:
            future = asyncio.wrap_future(self._api.respond(http.url.path, http.headers, await _body(http)))
        except ClientDisconnect:
            return Response(status_code=400)
        hang_up: asyncio.Future[Any] = asyncio.ensure_future(http.receive())
        await asyncio.wait([future, hang_up], return_when=asyncio.FIRST_COMPLETED)
        hang_up.cancel()
        if future.cancel():
            return Response(status_code=400)
        response = future.result()
        return Response(response.text, response.status, media_type=response.media_type)

    def close(self) -> None:
        self._running.close()
        self._url = ""


async def _body(http: Request) -> bytes:
    """Reading stops once the body is over the limit."""
    body = bytearray()
    async for piece in http.stream():
        body += piece
        if len(body) > MAX_REQUEST_BYTES:
            break
    return bytes(body)
