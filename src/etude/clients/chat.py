"""Completions from any server with OpenAI's chat API."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from etude.clients.client import Client
from etude.clients.retries import Outage, Refusal
from etude.types import Row

CHARS_A_TOKEN = 3
# How servers say that a model does not take a field. A gateway may serve such a model under any address and name.
UNSUPPORTED = {
    "max_tokens": re.compile(r"use \W{0,3}max_completion_tokens\W{0,3} instead", re.IGNORECASE),
    "temperature": re.compile(
        r"temperature\W{0,3} (is |does )?(not support|unsupported|deprecated)|invalid temperature: only"
        r"|(unsupported (value|parameter)|(not|n't) support)\W{1,5}temperature",
        re.IGNORECASE,
    ),
}


Question = tuple[str | list[Row], Row]
"""A prompt, as text or as OpenAI's parts, with further fields for its request."""


@dataclass(frozen=True)
class Completion:
    text: str
    is_cut_off: bool
    input_tokens: int
    output_tokens: int
    total_tokens: int
    """The counts of tokens are the server's, or else estimates."""


class Chat(Client):
    def __init__(self, url: str, *arguments: Any, fields: Row, **options: Any) -> None:
        """`fields` go in every request, except those that are None. The other arguments are a `Client`'s."""
        super().__init__(url.rstrip("/").removesuffix("/chat/completions"), *arguments, **options)
        self._fields = {name: value for name, value in fields.items() if value is not None}

    def complete(self, questions: Sequence[Question], probe: Question) -> list[Completion | Refusal]:
        """Each question's completion or refusal."""
        return self.each(self._ask, questions, partial(self._ask, probe))

    def _ask(self, question: Question) -> Completion:
        content, more = question
        prompt = content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
        # One user turn, since some chat templates have no system role.
        messages = [{"role": "user", "content": _sendable(content)}]
        fields = self._fields
        try:
            return self._read(self.request("/chat/completions", {"messages": messages} | more | fields), prompt)
        except Refusal as refusal:
            if not (names := [name for name in UNSUPPORTED.keys() & fields if UNSUPPORTED[name].search(str(refusal))]):
                raise
        for name in names:
            self._do_without(name)
        return self._ask(question)

    def _do_without(self, name: str) -> None:
        with self._lock:
            fields = dict(self._fields)
            if (value := fields.pop(name, None)) is None:
                return
            if name == "max_tokens":
                fields["max_completion_tokens"] = value
            else:
                self._tell(f"{self.section}.{name} is left out from here on, since the model does not take it.")
            self._fields = fields

    def _read(self, reply: bytes, prompt: str) -> Completion:
        try:
            answer = json.loads(reply)
            choice, usage = answer["choices"][0], answer.get("usage") or {}
            if (finish := choice.get("finish_reason")) == "content_filter":
                raise Refusal("its content filter held back the reply", 200)
            if finish == "error":  # A gateway's model failed after the status was sent.
                raise ValueError(finish)
            text = choice["message"].get("content") or choice["message"].get("refusal") or ""
            if not isinstance(text, str):
                text = "".join(part["text"] for part in text if part["type"] == "text")
            read = int(usage.get("prompt_tokens") or len(prompt) // CHARS_A_TOKEN)
            written = int(usage.get("completion_tokens") or len(text) // CHARS_A_TOKEN)
            total = int(usage.get("total_tokens") or read + written)
            return Completion(self.connections.without_key(text), finish == "length", read, written, total)
        except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError):
            excerpt = self.connections.excerpt(reply.decode(errors="replace"))
            raise Outage(f"it sent no chat completion: {excerpt}") from None


def _sendable(content: str | list[Row]) -> str | list[Row]:
    """Half of a surrogate pair cannot be sent."""
    if isinstance(content, str):
        return content.encode(errors="replace").decode()
    return [part | {"text": _sendable(part["text"])} if "text" in part else part for part in content]
