"""The settings of the `judge` reward."""

import json
import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from etude.config.engine import check_url
from etude.config.section import Amount, Positive, Seconds, Section

MAY_CHANGE = ("url", "key_variable", "concurrency", "retries", "timeout", "max_tokens", "structured")
"""Those that decide whether a verdict arrives, not what is asked, and so may differ when a run resumes."""


class Judge(Section):
    rubric: str | None = None
    scale: list[int] = [0, 10]
    url: str | None = None
    model: str | None = None
    key_variable: str | None = None
    structured: bool = True
    temperature: Amount | Literal["server"] = 0.0
    max_tokens: Positive = 1024
    args: dict[str, Any] = {}
    concurrency: Annotated[int, Field(ge=1, le=1024)] = 8
    retries: Annotated[int, Field(ge=0, le=100)] = 5
    timeout: Seconds = 300.0

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        # A field's validator would repeat the value in its message, and these two may hold a key by mistake.
        check_url(self.url, "judge.url", "http://localhost:8080/v1")
        if self.key_variable and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", self.key_variable):
            raise ValueError("judge.key_variable is a variable's name in capitals, such as OPENAI_API_KEY, not the key")
        if len(self.scale) != 2 or not -1000 <= self.scale[0] < self.scale[1] <= 1000:
            raise ValueError("judge.scale is the worst score and then the best, within ±1000, such as [1, 5]")
        if taken := sorted(self.args.keys() & {"messages", "stream", "model", "temperature", "max_tokens"}):
            advice = f"Set judge.{taken[0]}" if taken[0] in type(self).model_fields else "Etude sets it"
            raise ValueError(f"judge.args cannot hold '{taken[0]}'. {advice}")
        try:
            json.dumps(self.args, allow_nan=False)
        except (TypeError, ValueError):
            raise ValueError("judge.args is sent as JSON, so it cannot hold a date, NaN or an object") from None
        return self
