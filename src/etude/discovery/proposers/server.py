"""Any server that speaks OpenAI's chat API."""

import os
from typing import Any

import httpx2
import openai

from etude.config.discovery import OPENAI_KEY, OPENAI_URL, Proposer
from etude.discovery.proposers.types import Outage, Reply, Request
from etude.errors import EtudeError, brief
from etude.hosts import transport_for
from etude.secrets import remember

TRANSIENT = (408, 409, 429)
CHARS_A_TOKEN = 3
PLAIN_HEADERS = {"host", "accept", "accept-encoding", "authorization", "content-length", "content-type", "user-agent"}


class Server:
    def __init__(self, settings: Proposer) -> None:
        self._settings = settings
        # The client's own variables, such as OPENAI_API_KEY and OPENAI_ORG_ID, are meant for this server alone.
        self._usual = os.environ.get("OPENAI_BASE_URL") or OPENAI_URL
        url = settings.url or self._usual
        is_usual = _origin(url) == _origin(self._usual)
        self._variable = settings.key_variable or (OPENAI_KEY if is_usual else "")
        self._key = os.environ.get(self._variable, "").strip()
        if not (self._key or settings.url):
            raise EtudeError(
                f"The variable {self._variable} holds no key. Set it, or name a local server in proposer.url."
            )
        remember(self._key)
        # The search does the retrying, so that it can say what it is waiting for.
        self._client = openai.OpenAI(
            api_key=self._key or "none",
            base_url=url,
            timeout=settings.timeout,
            max_retries=0,
            default_headers=None if is_usual else {"Authorization": f"Bearer {self._key or 'none'}"},
            http_client=httpx2.Client(
                transport=transport_for(url), follow_redirects=True, event_hooks={"request": [self._strip_headers]}
            ),
        )
        self.origin = f"the language model {settings.model}"

    def _strip_headers(self, request: httpx2.Request) -> None:
        """On a redirect to another server, httpx itself drops only `Authorization`."""
        if _origin(str(request.url)) != _origin(self._usual):
            for name in request.headers.keys() - PLAIN_HEADERS:
                del request.headers[name]

    def propose(self, request: Request) -> Reply:
        settings, place = self._settings, self._settings.url or "OpenAI's server"
        # OpenAI's newer models refuse the older name, which is the one that other servers all know.
        limit = "max_tokens" if settings.url else "max_completion_tokens"
        given: dict[str, Any] = {"temperature": settings.temperature, limit: settings.max_tokens}
        try:
            answer = self._client.chat.completions.create(
                model=settings.model or "",
                messages=[{"role": "user", "content": request.prompt}],
                **{name: value for name, value in given.items() if value is not None},
            )
            if refusal := getattr(answer, "error", None):
                raise Outage(self._without_key(f"{place} answered with an error: {refusal}")[:400])
            text = answer.choices[0].message.content or ""
            counted = answer.usage and answer.usage.total_tokens
            tokens = int(counted or len(request.prompt + text) // CHARS_A_TOKEN)
            return Reply(self._without_key(text), tokens, answer.choices[0].finish_reason == "length")
        except openai.APIStatusError as error:
            reason = self._without_key(f"{place} answered {error.message.removeprefix('Error code: ')}")[:400]
            if error.status_code in TRANSIENT or error.status_code >= 500:
                raise Outage(reason) from None
            hints = {
                401: f"the key in {self._variable}" if self._variable else "that proposer.key_variable names its key",
                404: "proposer.model, and that proposer.url ends in /v1",
            }
            hint = hints.get(
                error.status_code, "proposer.model, or lower proposer.prompt_chars if the prompt is too long"
            )
            raise EtudeError(f"{reason.rstrip('.')}. Check {hint}.") from None
        except openai.APIConnectionError as error:
            raise Outage(f"{place} does not answer ({error.message})") from None
        except (AttributeError, IndexError, TypeError, ValueError) as error:
            raise Outage(f"{place} sent no chat completion ({self._without_key(brief(error))})") from None

    def _without_key(self, text: str) -> str:
        """The text with the API key hidden, since some servers repeat it in an error. A short key is a placeholder."""
        return text.replace(self._key, "[key]") if len(self._key) >= 8 else text


def _origin(url: str) -> tuple[str, str, int | None]:
    try:
        parts = httpx2.URL(url)
    except httpx2.InvalidURL as error:
        raise EtudeError(f"proposer.url, or OPENAI_BASE_URL, is not an address: {error}.") from None
    return parts.scheme, parts.host, parts.port
