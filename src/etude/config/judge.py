"""The settings of the `judge` reward."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from etude.config.section import Amount, Positive, Seconds, Section, check_server


class Judge(Section):
    rubric: str | None = None
    """What makes a completion good. `{column}` shows a row's column."""
    scale: list[int] = [0, 10]
    """The worst and the best score, which become rewards of 0 and 1."""
    url: str | None = None
    """A server with OpenAI's chat API, such as `http://localhost:8080/v1`."""
    model: str | None = None
    """The model's name on the server."""
    key_variable: str | None = None
    """The environment variable that holds the key. Without it, none is sent."""
    images: bool = True
    """Show the judge the images. With `false`, it reads `[image]` in each one's place."""
    structured: bool = True
    """Send a JSON schema for the verdict."""
    temperature: Amount | Literal["server"] = 0.0
    """The judge's sampling temperature. `server` sends none."""
    max_tokens: Positive = 1024
    """The longest reply. One that is cut off is skipped."""
    args: dict[str, Any] = {}
    """Further fields of the request, such as `reasoning_effort`."""
    concurrency: Annotated[int, Field(ge=1, le=1024)] = 8
    """Requests open at once in each process."""
    retries: Annotated[int, Field(ge=0, le=100)] = 5
    """Further tries after an outage."""
    timeout: Seconds = 300.0
    """Seconds for one request."""

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        check_server("judge", self.url, "http://localhost:8080/v1", self.key_variable)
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
