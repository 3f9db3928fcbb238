"""OpenAI's API over HTTP, for a run's agents and for `etude serve`."""

import asyncio
import errno
import socket
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import uvicorn
from starlette import responses
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.routing import Route

from etude.envs.agents.api import MAX_REQUEST_BYTES
from etude.envs.agents.responses import EVENT_STREAM, Response
from etude.errors import EtudeError

LOOPBACK = "127.0.0.1"
BACKLOG = 4096
STOP_SECONDS = 5
# Longer than clients keep an idle connection, so that none is closed just as it is used again.
KEEP_ALIVE_SECONDS = 120

Responder = Callable[[str, Mapping[str, str], bytes], Awaitable[Response | AsyncIterator[str]]]
"""Maps a request's path, headers and body to a response or a stream of events. A client that hangs up cancels it."""


def listen(host: str, port: int) -> socket.socket:
    """A socket that listens at this address. Port 0 takes a free one."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=BACKLOG)
    except (OSError, TypeError) as error:  # A name that cannot be encoded gives a TypeError.
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise EtudeError(f"Port {port} is in use. Stop the program that has it, or give another --port.") from None
        raise EtudeError(f"Cannot listen on {host}, port {port}: {getattr(error, 'strerror', error)}.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def base_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"


@contextmanager
def answering(listener: socket.socket, respond: Responder) -> Iterator[None]:
    """Within this block, another thread answers the socket's requests. The socket is closed afterwards."""
    methods = ["GET", "POST", "PUT", "PATCH", "DELETE"]
    app = Starlette(routes=[Route("/{path:path}", partial(_exchange, respond), methods=methods)])
    config = uvicorn.Config(app, log_config=None, access_log=False, lifespan="off", ws="none", backlog=BACKLOG)
    config.timeout_graceful_shutdown, config.timeout_keep_alive = 1, KEEP_ALIVE_SECONDS
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join(STOP_SECONDS)


async def _exchange(respond: Responder, http: Request) -> responses.Response:
    try:
        future = asyncio.ensure_future(respond(http.scope["path"], http.headers, await _body(http)))
    except ClientDisconnect:
        return responses.Response(status_code=400)
    hang_up: asyncio.Future[Any] = asyncio.ensure_future(_hang_up(http))
    await asyncio.wait([future, hang_up], return_when=asyncio.FIRST_COMPLETED)
    hang_up.cancel()
    if future.cancel():
        return responses.Response(status_code=400)
    if isinstance(response := future.result(), Response):
        return responses.Response(response.text, response.status, media_type=response.media_type)
    return responses.StreamingResponse(response, media_type=EVENT_STREAM, headers={"cache-control": "no-cache"})


async def _hang_up(http: Request) -> None:
    """Wait until the client hangs up. The rest of a body that is over the limit is dropped meanwhile."""
    while (await http.receive())["type"] != "http.disconnect":
        pass


async def _body(http: Request) -> bytes:
    """The request's body. Reading stops once it is over the limit."""
    body = bytearray()
    async for piece in http.stream():
        body += piece
        if len(body) > MAX_REQUEST_BYTES:
            break
    return bytes(body)
