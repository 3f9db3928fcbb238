"""Where rollouts are sampled."""

import re
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from etude.config.section import Seconds, Section, Variables


def check_url(url: str | None, key: str, example: str) -> None:
    """A server's key comes from a variable. The message leaves the address out, since it may hold one."""
    if url and not re.fullmatch(r"https?://[^\s@?#/]+(/[^\s?#]*)?", url):
        raise ValueError(f"{key} must look like {example}, with no password or query in it")


class Engine(Section):
    use: Literal["auto", "local", "vllm"] = "auto"
    url: str | None = None
    folder: str | None = None
    overlap: bool = False
    queue_depth: Annotated[int, Field(ge=0, le=64)] = 0
    correction: Literal["token", "sequence", "none"] = "token"
    correction_cap: Annotated[float, Field(ge=1)] = 2.0
    correction_floor: Annotated[float, Field(ge=0, le=1)] = 0.0
    correction_masks: bool = False
    timeout: Seconds = 1800.0
    retries: Annotated[int, Field(ge=0, le=100)] = 4
    command: Annotated[str, Field(pattern=r"\S")] = "vllm serve"
    variables: Variables = []
    memory: Annotated[float, Field(gt=0, lt=1)] = 0.4

    @property
    def is_vllm(self) -> bool:
        return self.use == "vllm" or (self.use == "auto" and self.url is not None)

    @property
    def depth(self) -> int:
        """How many batches may be sampled ahead of the learner."""
        return max(self.queue_depth, self.overlap)

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        check_url(self.url, "engine.url", "http://localhost:8000")
        if self.overlap and not (self.is_vllm and self.url):
            raise ValueError("engine.overlap samples on another GPU during the update, so it needs engine.url")
        if re.search(r"--(api[-_]key|hf[-_]token)", self.command):
            raise ValueError("engine.command must not hold a key: Etude makes the server's own, and passes HF_TOKEN on")
        return self
