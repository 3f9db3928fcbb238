"""A short cut from the `openai` clients in this process to the chat server, with no socket.

It replaces methods of httpx2's transports while a server runs. Requests to other addresses pass through unchanged.
"""

import asyncio
import os
import ssl
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, wraps
from typing import Any

import httpx2

from etude.envs.agents.api import ChatApi
from etude.envs.agents.chat import Refusal
from etude.envs.agents.responses import Response, refused
from etude.rewards.calling import event_loop

BLOCKS_THE_LOOP = Refusal(
    "An async agent called a blocking client, which stops every other episode. Await openai.AsyncOpenAI's methods, "
    "or make the agent a plain function."
)

_apis: dict[tuple[str, int | None], ChatApi] = {}
_replaced = ExitStack()
_loading = threading.Lock()


@contextmanager
def served_in_process(host: str, port: int, api: ChatApi) -> Iterator[None]:
    if not _apis:
        _replace(httpx2.HTTPTransport, "handle_request", _blocking)
        _replace(httpx2.AsyncHTTPTransport, "handle_async_request", _awaiting)
        for transport in (httpx2.HTTPTransport, httpx2.AsyncHTTPTransport):
            _replace(transport, "__init__", _sharing_certificates)
    _apis[host, port] = api
    try:
        yield
    finally:
        del _apis[host, port]
        if not _apis:
            _replaced.close()
            _ssl_context.cache_clear()


def _replace(kind: type, name: str, wrap: Callable[[Any], Any]) -> None:
    usual = getattr(kind, name)
    setattr(kind, name, wraps(usual)(wrap(usual)))
    _replaced.callback(setattr, kind, name, usual)


def _blocking(usual: Any) -> Any:
    def handle(transport: Any, request: httpx2.Request) -> Any:
        if not (api := _apis.get((request.url.host, request.url.port))):
            return usual(transport, request)
        with suppress(RuntimeError):  # Raised where no loop is running.
            if asyncio.get_running_loop() is event_loop():
                return _as_httpx(refused(BLOCKS_THE_LOOP))
        request.read()
        return _as_httpx(_ask(api, request).result())

    return handle


def _awaiting(usual: Any) -> Any:
    async def handle(transport: Any, request: httpx2.Request) -> Any:
        if not (api := _apis.get((request.url.host, request.url.port))):
            return await usual(transport, request)
        await request.aread()
        return _as_httpx(await asyncio.wrap_future(_ask(api, request)))

    return handle


def _ask(api: ChatApi, request: httpx2.Request) -> Future[Response]:
    """The client's timeout does not apply: a reply waits for its whole batch, and perhaps for an update."""
    return api.respond(request.url.path, request.headers, request.content)


def _as_httpx(response: Response) -> httpx2.Response:
    headers = {"content-type": response.media_type}
    return httpx2.Response(response.status, headers=headers, stream=httpx2.ByteStream(response.text.encode()))


def _sharing_certificates(usual: Any) -> Any:
    """Each new client would load the system's certificates, which takes longer than sampling its replies."""

    def initialise(transport: Any, *arguments: Any, **options: Any) -> None:
        if not arguments and options.get("verify", True) is True and not options.get("cert"):
            variables = os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR")
            with _loading:
                options["verify"] = _ssl_context(options.get("trust_env", True), options.get("http2", False), variables)
        usual(transport, *arguments, **options)

    return initialise


@cache
def _ssl_context(trust_env: bool, http2: bool, variables: object) -> ssl.SSLContext:
    """`http2` is part of the key because a connection writes its protocols into the context."""
    return httpx2.create_ssl_context(trust_env=trust_env)
