"""Kept connections to one server, which is sent its own key and no other."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import httpx2
import openai

from etude.clients.hosts import is_local
from etude.clients.retries import Outage, Refusal, retry_after
from etude.errors import EtudeError, brief
from etude.utils.secrets import remember, scrubbed

MAX_REPLY_BYTES = 64 << 20
# Under the 5 s after which vLLM and llama.cpp close an idle connection, so that no request crosses with that.
KEEP_ALIVE_SECONDS = 4.0
TRANSIENT = (408, 409, 429)
# A shorter key is a placeholder, and may be an ordinary word.
SHORTEST_KEY = 8

_ssl_context = cache(httpx2.create_ssl_context)


def key_in(variable: str) -> str:
    """The key that an environment variable holds, or nothing."""
    remember(key := os.environ.get(variable, "").strip())
    if not re.fullmatch(r"[!-~]*", key):
        raise EtudeError(f"The key in {variable} has a space, a line break or a character that is not ASCII.")
    return key


class _Isolated(openai.OpenAI):
    """A client that leaves out the headers from OPENAI_ORG_ID, OPENAI_CUSTOM_HEADERS and their kin."""

    @property
    def default_headers(self) -> dict[str, str | openai.Omit]:
        return {"Accept": "application/json", "Content-Type": "application/json", "User-Agent": self.user_agent}


class _Bounded(httpx2.SyncByteStream):
    """A reply with limits on its size and its whole time, since a busy server may send blank lines for ever."""

    def __init__(self, stream: Any, deadline: float) -> None:
        self._stream, self._deadline = stream, deadline

    def __iter__(self) -> Iterator[bytes]:
        size = 0
        for chunk in self._stream:
            if (size := size + len(chunk)) > MAX_REPLY_BYTES:
                raise httpx2.ReadError(f"the reply is over {MAX_REPLY_BYTES >> 20} MiB")
            if time.monotonic() > self._deadline:
                raise httpx2.ReadTimeout("the reply is late")
            yield chunk

    def close(self) -> None:
        self._stream.close()


class Connections:
    """A pool of clients with one connection each. One client with a thousand would poll them all for every request."""

    def __init__(self, url: str, section: str, key: str, socket: str | None = None, is_openais: bool = False) -> None:
        """`section` names the settings. With `is_openais`, the server is also sent what OPENAI_* variables hold."""
        try:
            self._is_local = is_local(url)
        except (httpx2.InvalidURL, ValueError) as error:
            raise EtudeError(f"{section}.url is not an address: {error}.") from None
        self._url, self._section, self._key, self._socket = url, section, key, socket
        self._kind = openai.OpenAI if is_openais else _Isolated
        self._headers = {} if key or is_openais else {"Authorization": openai.omit}
        self._ssl_context = _ssl_context()  # It is slow to make, and threads that start together would each make one.
        self._idle: list[openai.OpenAI] = []

    def request(self, path: str, body: dict[str, Any] | None, timeout: float) -> bytes:
        """Send a POST once, or without a body a GET. It raises an `Outage` or a `Refusal` if that fails."""
        options: openai.RequestOptions = {"headers": self._headers, "timeout": timeout}
        try:
            with self._client() as client:
                if body is None:
                    return client.get(path, cast_to=httpx2.Response, options=options).content
                return client.post(path, cast_to=httpx2.Response, body=body, options=options).content
        except openai.APITimeoutError:
            raise Outage(f"it took over {self._section}.timeout, {timeout:g} s") from None
        except openai.APIConnectionError as error:
            raise Outage(self.excerpt(brief(error.__cause__ or error))) from None
        except openai.APIStatusError as error:
            status, headers, text = error.status_code, error.response.headers, error.response.text
            reason = f"status {status}: {self.excerpt(headers.get('location', '') + ' ' + text)}"
            # OpenAI also answers 429 to a request that no minute's allowance of tokens could hold.
            passes = (status in TRANSIENT or status >= 500) and "Request too large" not in text
            if {"true": True, "false": False}.get(headers.get("x-should-retry", ""), passes):
                raise Outage(reason, retry_after(error), status) from None
            raise Refusal(reason, status) from None

    def without_key(self, text: str) -> str:
        """The text with '[key]' for the key, which some servers repeat, perhaps with JSON's escapes."""
        if len(self._key) < SHORTEST_KEY:
            return text
        return re.sub(r"\\?".join(map(re.escape, self._key)), "[key]", text)

    def excerpt(self, text: str) -> str:
        """A server's words, fit for a message."""
        return " ".join(scrubbed(self.without_key(text)).split())[:400]

    def close(self) -> None:
        idle, self._idle = self._idle, []
        for client in idle:
            client.close()

    @contextmanager
    def _client(self) -> Iterator[openai.OpenAI]:
        try:
            client = self._idle.pop()
        except IndexError:
            client = self._open()
        try:
            yield client
        finally:
            self._idle.append(client)

    def _open(self) -> openai.OpenAI:
        context, limits = self._ssl_context, httpx2.Limits(keepalive_expiry=KEEP_ALIVE_SECONDS)
        # A client that is given a transport ignores `http_proxy` and its kin, so that no proxy sees a local key.
        direct = httpx2.HTTPTransport(context, limits=limits, uds=self._socket) if self._is_local else None
        hooks: Any = {"request": [_note_deadline], "response": [_bound]}
        http = httpx2.Client(transport=direct, verify=context, limits=limits, event_hooks=hooks, follow_redirects=False)
        return self._kind(api_key=self._key or "none", base_url=self._url, max_retries=0, http_client=http)


def _note_deadline(request: httpx2.Request) -> None:
    request.extensions["deadline"] = time.monotonic() + request.extensions["timeout"]["read"]


def _bound(response: httpx2.Response) -> None:
    response.stream = _Bounded(response.stream, response.request.extensions["deadline"])
