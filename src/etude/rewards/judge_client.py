"""Requests to a judge's server, in OpenAI's chat API: a bounded number at once, each with a deadline and retries."""

import json
import os
import re
import time
from collections.abc import Sequence
from concurrent.futures import as_completed
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from threading import Event

import httpx2

from etude.config.judge import Judge
from etude.console import note
from etude.errors import EtudeError
from etude.hosts import transport_for
from etude.secrets import remember
from etude.threads import in_thread
from etude.types import Row

FIRST_WAIT_SECONDS, MAX_WAIT_SECONDS = 1.0, 60.0
MAX_REPLY_BYTES = 8 << 20
TRANSIENT = (408, 409, 429)
CHARS_A_TOKEN = 3


@dataclass(frozen=True)
class Request:
    prompt: str
    schema: Row
    place: str


@dataclass(frozen=True)
class Reply:
    text: str
    is_cut_off: bool
    input_tokens: int
    output_tokens: int
    retries: int


class Outage(Exception):
    """A failure that may pass. `wait` is how long the server asked to be left alone."""

    def __init__(self, reason: str, wait: float = 0) -> None:
        super().__init__(reason)
        self.wait = wait


class JudgeClient:
    def __init__(self, settings: Judge, url: str) -> None:
        self._settings = settings
        self._url = url.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        try:
            self._host = httpx2.URL(self._url).host
        except (httpx2.InvalidURL, ValueError) as error:
            raise EtudeError(f"judge.url is not an address: {error}.") from None
        self._has_retried = False

    def key(self) -> str:
        """Empty unless a variable is named, so that no server is sent a key that was meant for another."""
        if not (variable := self._settings.key_variable):
            return ""
        if not (key := os.environ.get(variable, "").strip()):
            raise EtudeError(f"The variable {variable}, which judge.key_variable names, holds no key. Set it.")
        if not re.fullmatch(r"[!-~]+", key):
            raise EtudeError(f"The key in {variable} has a space, a line break or a character that is not ASCII.")
        remember(key)
        return key

    def excerpt(self, text: str) -> str:
        """A server's words, fit for a message. Some servers repeat the key."""
        if key := self.key():
            text = re.sub(r"\\?".join(map(re.escape, key)), "[key]", text)  # JSON may escape its characters.
        return " ".join(text.split())[:300]

    def ask(self, requests: Sequence[Request]) -> list[Reply]:
        """The replies, in order. The first request that fails for good ends the others."""
        waiting: SimpleQueue[int] = SimpleQueue()
        for index in range(len(requests)):
            waiting.put(index)
        replies: dict[int, Reply] = {}
        stopped = Event()

        def work(client: httpx2.Client) -> None:
            try:
                while reply := self._retried(client, requests[index := waiting.get_nowait()], stopped):
                    replies[index] = reply
            except Empty:
                return

        headers = {"Authorization": f"Bearer {key}"} if (key := self.key()) else {}
        with httpx2.Client(transport=transport_for(self._url), headers=headers, timeout=self._settings.timeout) as http:
            try:
                workers = [in_thread(work, http) for _ in requests[: self._settings.concurrency]]
                for worker in as_completed(workers):
                    worker.result()
            finally:
                stopped.set()
        return [replies[index] for index in range(len(requests))]

    def _retried(self, client: httpx2.Client, request: Request, stopped: Event) -> Reply | None:
        """None if it was stopped."""
        retries, failures = self._settings.retries, 0
        while not stopped.is_set():
            try:
                return self._reply(self._post(client, request), request, failures)
            except Outage as outage:
                if failures == retries:
                    tries = f"{failures + 1} tries" if failures else "1 try"
                    raise EtudeError(
                        f"No verdict from the judge at {self._url} on {request.place} in {tries} ({outage}). "
                        "Check the server and judge.url, or raise judge.retries."
                    ) from None
                if not (self._has_retried or stopped.is_set()):
                    self._has_retried = True
                    note(f"The judge failed ({outage}). A request is tried up to {retries} times more (judge.retries).")
                stopped.wait(min(MAX_WAIT_SECONDS, max(outage.wait, FIRST_WAIT_SECONDS * 2**failures)))
                failures += 1
        return None

    def _body(self, request: Request) -> Row:
        settings = self._settings
        # OpenAI's newer models refuse the older name, which is the one that other servers all know.
        is_openai = self._host.endswith((".openai.com", ".openai.azure.com"))
        limit = "max_completion_tokens" if is_openai or "max_completion_tokens" in settings.args else "max_tokens"
        # One user turn, since some chat templates have no system role.
        body: Row = {"messages": [{"role": "user", "content": request.prompt}], "temperature": settings.temperature}
        body |= {limit: settings.max_tokens} | ({"model": settings.model} if settings.model else {})
        if settings.structured:
            schema = {"name": "verdict", "strict": True, "schema": request.schema}
            body["response_format"] = {"type": "json_schema", "json_schema": schema}
        return body | settings.args

    def _post(self, client: httpx2.Client, request: Request) -> str:
        late = Outage(f"it took over judge.timeout, {self._settings.timeout:g} s")
        deadline, content = time.monotonic() + self._settings.timeout, bytearray()
        try:
            with client.stream("POST", self._url, json=self._body(request)) as response:
                for chunk in response.iter_bytes():
                    content += chunk
                    if time.monotonic() > deadline:  # A busy server may send blank lines to hold the connection.
                        raise late
                    if len(content) > MAX_REPLY_BYTES:
                        raise Outage(f"its reply is over {MAX_REPLY_BYTES >> 20} MiB")
        except httpx2.TimeoutException:
            raise late from None
        except httpx2.HTTPError as error:
            raise Outage(self.excerpt(f"{type(error).__name__}: {error}")) from None
        status, text = response.status_code, content.decode(errors="replace")
        if response.is_success:
            return text
        reason = f"status {status}: {self.excerpt(text)}"
        if status in TRANSIENT or status >= 500:
            wait = response.headers.get("retry-after", "")
            raise Outage(reason, float(wait) if wait.isdecimal() else 0)
        raise EtudeError(f"The judge at {self._url} refused {request.place} ({reason}). {self._advice(status, text)}")

    def _advice(self, status: int, text: str) -> str:
        if status in (401, 403):
            variable = self._settings.key_variable
            return f"Check the key in {variable}." if variable else "Name its key's variable in judge.key_variable."
        if status < 400 or status in (404, 405):
            return "Check judge.model, and judge.url, which usually ends in /v1."
        if status == 413 or re.search(r"context|too long", text):
            return "The server's context must hold the rubric, the prompt, the completion and judge.max_tokens."
        if self._settings.structured and re.search(r"response_format|schema", text):
            return "If it cannot follow a JSON schema, set judge.structured=false."
        return "Check judge.model, judge.temperature and judge.args."

    def _reply(self, text: str, request: Request, retries: int) -> Reply:
        try:
            answer = json.loads(text)
            choice, usage = answer["choices"][0], answer.get("usage") or {}
            content = choice["message"].get("content") or choice["message"].get("refusal") or ""
            if not isinstance(content, str):
                content = "".join(part["text"] for part in content if part["type"] == "text")
            return Reply(
                content,
                choice.get("finish_reason") == "length",
                int(usage.get("prompt_tokens") or len(request.prompt) // CHARS_A_TOKEN),
                int(usage.get("completion_tokens") or len(content) // CHARS_A_TOKEN),
                retries,
            )
        except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError):
            raise Outage(f"it sent no chat completion: {self.excerpt(text)}") from None
