"""Requests to a vLLM server, with a deadline and a bounded number of retries."""

import json
import time
from dataclasses import dataclass, field
from typing import Any

import httpx2

from etude.errors import EtudeError, brief
from etude.hosts import transport_for
from etude.secrets import scrubbed

MAX_REPLY_BYTES = 64 << 20
MAX_WAIT_SECONDS = 30
TRANSIENT = (408, 429, 502, 503, 504)


class Refusal(EtudeError):
    def __init__(self, text: str, status: int = 0) -> None:
        super().__init__(text)
        self.status = status


@dataclass(frozen=True)
class Client:
    url: str
    timeout: float
    retries: int
    key: str | None = field(default=None, repr=False)
    advice: str = "Is it running? The same command resumes."
    socket: str | None = None
    """A Unix socket that the server listens on, in place of the address in `url`."""

    def get(self, path: str) -> Any:
        return self._json(path, self.send(path, None))

    def post(self, path: str, body: dict[str, Any]) -> Any:
        return self._json(path, self.send(path, body))

    def send(self, path: str, body: dict[str, Any] | None) -> bytes:
        for failures in range(self.retries + 1):
            try:
                status, reply = self._request(self.url + path, body)
            except (httpx2.HTTPError, httpx2.InvalidURL) as error:
                late = isinstance(error, httpx2.TimeoutException)
                reason = f"over engine.timeout, {self.timeout:g} s" if late else brief(error)
            else:
                if httpx2.codes.is_success(status):
                    return reply
                reason = f"status {status}: {' '.join(scrubbed(reply[:4000].decode(errors='replace')).split()):.400}"
                if status not in TRANSIENT:
                    hint = " Put its key in VLLM_API_KEY." if status == 401 else ""
                    raise Refusal(f"vLLM refused {self.url}{path} ({reason}).{hint}", status)
            if failures < self.retries:
                time.sleep(min(MAX_WAIT_SECONDS, 2**failures / 2))
        raise EtudeError(f"No answer from vLLM at {self.url} in {self.retries + 1} tries ({reason}). {self.advice}")

    def _request(self, url: str, body: dict[str, Any] | None) -> tuple[int, bytes]:
        headers, reply = {"Authorization": f"Bearer {self.key}"} if self.key else {}, bytearray()
        transport = httpx2.HTTPTransport(uds=self.socket) if self.socket else transport_for(url)
        with (
            httpx2.Client(transport=transport, timeout=self.timeout, follow_redirects=True) as client,
            client.stream("GET" if body is None else "POST", url, json=body, headers=headers) as response,
        ):
            for chunk in response.iter_bytes():
                reply += chunk
                if len(reply) > MAX_REPLY_BYTES:
                    raise EtudeError(f"The reply to {url} is over the limit of {MAX_REPLY_BYTES >> 20} MiB.")
        return response.status_code, bytes(reply)

    def _json(self, path: str, reply: bytes) -> Any:
        try:
            return json.loads(reply)
        except (ValueError, RecursionError):
            raise EtudeError(f"{self.url}{path} did not answer in JSON. Is engine.url a vLLM server's?") from None
