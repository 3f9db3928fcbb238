"""A judge's server: what its settings send, and what to advise when it fails."""

import re

from etude.clients.chat import Chat
from etude.clients.connections import key_in
from etude.clients.retries import Outage, Refusal
from etude.config.judge import Judge
from etude.errors import EtudeError
from etude.utils.console import note


class JudgeClient(Chat):
    name, section, wanted = "the judge", "judge", "verdict"

    def __init__(self, settings: Judge) -> None:
        """Only a named variable's key is sent, so that no server gets one that was meant for another."""
        key = key_in(settings.key_variable) if settings.key_variable else ""
        if settings.key_variable and not key:
            raise EtudeError(
                f"The variable {settings.key_variable}, which judge.key_variable names, holds no key. Set it."
            )
        fields = {
            "model": settings.model,
            "temperature": None if settings.temperature == "server" else settings.temperature,
            "max_tokens": None if "max_completion_tokens" in settings.args else settings.max_tokens,
        }
        url, limits = settings.url or "", (settings.timeout, settings.retries)
        super().__init__(url, *limits, key, settings.concurrency, note, fields=fields | settings.args)
        self._settings = settings

    def advice(self, failure: Refusal | Outage) -> str:
        status, variable = failure.status, self._settings.key_variable
        if isinstance(failure, Outage):
            return "Check the server and judge.url, or raise judge.retries."
        if status in (401, 402, 403):
            return f"Check the key in {variable}." if variable else "Name its key's variable in judge.key_variable."
        if 300 <= status < 400 or status in (404, 405):
            return "Check judge.model, and judge.url, which usually ends in /v1."
        if status == 413 or re.search(r"context|too long", str(failure)):
            return "The server's context must hold the rubric, the prompt, the completion and judge.max_tokens."
        if re.search(r"image|multi-?modal|vision", str(failure), re.IGNORECASE):
            return "The judge is shown the images, so judge.model must be one that sees. Or set judge.images=false."
        if self._settings.structured and re.search(r"response_format|schema", str(failure)):
            return "If it cannot follow a JSON schema, set judge.structured=false."
        return "Check judge.rubric, judge.model, judge.temperature and judge.args."
