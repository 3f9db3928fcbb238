"""Requests to a vLLM server, with a deadline and a bounded number of retries."""

import json
import time
from dataclasses import dataclass, field
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from etude.errors import EtudeError, brief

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

    def get(self, path: str) -> Any:
        return self._json(path, self.send(path, None))

    def post(self, path: str, body: dict[str, Any]) -> Any:
        return self._json(path, self.send(path, body))

    def send(self, path: str, body: dict[str, Any] | None) -> bytes:
        data = None if body is None else json.dumps(body).encode()
        request = Request(self.url + path, data, {"Content-Type": "application/json"})
        if self.key:
            request.add_unredirected_header("Authorization", f"Bearer {self.key}")
        for failures in range(self.retries + 1):
            try:
                with urlopen(request, timeout=self.timeout) as response:
                    reply: bytes = response.read(MAX_REPLY_BYTES + 1)
                if len(reply) > MAX_REPLY_BYTES:
                    raise EtudeError(f"The reply to {self.url}{path} is over the limit of {MAX_REPLY_BYTES >> 20} MiB.")
                return reply
            except HTTPError as error:
                reason = f"status {error.code}: {' '.join(error.read(400).decode(errors='replace').split())}"
                if error.code not in TRANSIENT:
                    hint = " Put its key in VLLM_API_KEY." if error.code == 401 else ""
                    raise Refusal(f"vLLM refused {self.url}{path} ({reason}).{hint}", error.code) from None
            except (OSError, HTTPException) as error:
                reason = f"over engine.timeout, {self.timeout:g} s" if isinstance(error, TimeoutError) else brief(error)
            if failures < self.retries:
                time.sleep(min(MAX_WAIT_SECONDS, 2**failures / 2))
        raise EtudeError(f"No answer from vLLM at {self.url} in {self.retries + 1} tries ({reason}). {self.advice}")

    def _json(self, path: str, reply: bytes) -> Any:
        try:
            return json.loads(reply)
        except (ValueError, RecursionError):
            raise EtudeError(f"{self.url}{path} did not answer in JSON. Is engine.url a vLLM server's?") from None
