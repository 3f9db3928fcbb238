"""Any server that speaks OpenAI's chat API."""

import os

import httpx2

from etude.clients.chat import Chat
from etude.clients.connections import key_in
from etude.clients.retries import Outage, Refusal
from etude.config.discovery import OPENAI_KEY, OPENAI_URL, Proposer
from etude.discovery.proposers.types import RESUMES, Reply, Request
from etude.errors import EtudeError
from etude.utils.console import note

PROBE = "Answer with the word OK."
MAX_WORKERS = 256


class Server(Chat):
    name, section, wanted = "the proposer", "proposer", "reply"
    refused_requests = 3

    def __init__(self, settings: Proposer) -> None:
        # The client's own variables, such as OPENAI_API_KEY and OPENAI_ORG_ID, are meant for this server alone.
        usual = os.environ.get("OPENAI_BASE_URL") or OPENAI_URL
        url = settings.url or usual
        is_usual = _origin(url) == _origin(usual)
        self._variable = settings.key_variable or (OPENAI_KEY if is_usual else "")
        if not ((key := key_in(self._variable)) or settings.url):
            raise EtudeError(
                f"The variable {self._variable} holds no key. Set it, or name a local server in proposer.url."
            )
        fields = settings.model_dump(include={"model", "temperature", "max_tokens"})
        limits = settings.timeout, settings.retries
        super().__init__(url, *limits, key, MAX_WORKERS, note, is_openais=is_usual, fields=fields)
        self.origin = f"the language model {settings.model}"

    def propose(self, request: Request) -> Reply:
        [answer] = self.complete([(request.prompt, {})], (PROBE, {}))
        if isinstance(answer, Refusal):
            return Reply("", refusal=str(answer))
        return request.answered(answer.text, answer.total_tokens, answer.is_cut_off)

    def close(self) -> None:
        """A request that is out has been paid for, and its reply is saved if the process is still there."""

    def advice(self, failure: Refusal | Outage) -> str:
        if isinstance(failure, Outage):
            return RESUMES
        if failure.status in (401, 402, 403):
            return f"Check the key in {self._variable}." if self._variable else "Name its key in proposer.key_variable."
        if 300 <= failure.status < 400 or failure.status in (404, 405):
            return "Check proposer.model, and that proposer.url ends in /v1."
        return "Check proposer.model, or lower proposer.prompt_chars if the prompt is too long."


def _origin(url: str) -> tuple[str, str, int | None]:
    try:
        parts = httpx2.URL(url)
    except httpx2.InvalidURL as error:
        raise EtudeError(f"proposer.url, or OPENAI_BASE_URL, is not an address: {error}.") from None
    return parts.scheme, parts.host, parts.port
