"""Where rollouts are sampled."""

import re
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from etude.config.section import Seconds, Section, Variables, check_server


class Engine(Section):
    use: Literal["auto", "local", "vllm"] = "auto"
    """Where rollouts are sampled. `auto` is vLLM if there is an `engine.url`."""
    url: str | None = None
    """A running vLLM server. Without it, Etude starts one."""
    folder: str | None = None
    """Where weights are put for the server to read. By default, `out`."""
    overlap: bool = False
    """Sample the next batch during the update."""
    queue_depth: Annotated[int, Field(ge=0, le=64)] = 0
    """Batches that may be sampled ahead."""
    correction: Literal["token", "sequence", "none"] = "token"
    """The importance weights of vLLM's rollouts, and of those sampled ahead."""
    correction_cap: Annotated[float, Field(ge=1)] = 2.0
    """The largest importance weight."""
    correction_floor: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The smallest importance weight."""
    correction_masks: bool = False
    """Zero a weight beyond those bounds, instead of clipping it."""
    timeout: Seconds = 1800.0
    """Seconds for one request."""
    retries: Annotated[int, Field(ge=0, le=100)] = 4
    """Further tries after an outage."""
    command: Annotated[str, Field(pattern=r"\S")] = "vllm serve"
    """How Etude starts a server, with any flags of yours."""
    variables: Variables = []
    """Further environment variables that this server needs, by name."""
    memory: Annotated[float, Field(gt=0, lt=1)] = 0.4
    """This server's share of the free memory, or more if the model needs it."""

    @property
    def is_vllm(self) -> bool:
        return self.use == "vllm" or (self.use == "auto" and self.url is not None)

    @property
    def depth(self) -> int:
        """How many batches may be sampled ahead of the learner."""
        return max(self.queue_depth, self.overlap)

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        check_server("engine", self.url, "http://localhost:8000")
        if self.overlap and not (self.is_vllm and self.url):
            raise ValueError("engine.overlap samples on another GPU during the update, so it needs engine.url")
        if re.search(r"--(api[-_]key|hf[-_]token)", self.command):
            raise ValueError("engine.command must not hold a key: Etude makes the server's own, and passes HF_TOKEN on")
        return self
