"""Requests to a vLLM server."""

import json
from typing import Any

from etude.clients import client
from etude.clients.retries import Outage, Refusal
from etude.errors import EtudeError

# This is how many requests vLLM runs at once by default on an H100. A smaller GPU queues the rest.
IN_FLIGHT = 1024


class Client(client.Client):
    name, section = "vLLM", "engine"
    when_down = "Is it running?"

    def __init__(self, url: str, timeout: float, retries: int, key: str = "", **options: Any) -> None:
        super().__init__(url, timeout, retries, key, IN_FLIGHT, **options)

    def get(self, path: str) -> Any:
        return self.parsed(self.send(path, None))

    def post(self, path: str, body: dict[str, Any]) -> Any:
        return self.parsed(self.send(path, body))

    def parsed(self, reply: bytes) -> Any:
        try:
            return json.loads(reply)
        except (ValueError, RecursionError):
            raise EtudeError(f"{self.url} did not answer in JSON. Is engine.url a vLLM server's?") from None

    def advice(self, failure: Refusal | Outage) -> str:
        if isinstance(failure, Outage):
            return f"{self.when_down} The same command resumes."
        if failure.status == 401:
            return "Put its key in VLLM_API_KEY."
        if "context length" in str(failure):
            return "Its --max-model-len must hold a prompt plus rollout.max_tokens."
        return "Its log may say more."
