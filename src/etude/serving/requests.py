"""A request to a served model, which may choose its own sampling."""

import secrets
from dataclasses import replace
from typing import Annotated

from pydantic import Field

from etude.envs.agents.chat import Body
from etude.types import Sampling
from etude.utils.seeds import derive_seed

# Logits would overflow if they were divided by a lower temperature, so it is taken as greedy.
LEAST_TEMPERATURE = 1e-5
# A `top_p` of 0 is this, which keeps only the likeliest token.
LEAST_TOP_P = 1e-6
UNSUPPORTED = ("frequency_penalty", "presence_penalty", "repetition_penalty", "logit_bias", "top_logprobs")

StopText = Annotated[str, Field(max_length=200)]


class SampledBody(Body):
    """A request's fields, with those of sampling. `top_k` and `min_p` are vLLM's."""

    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = None
    stop: StopText | Annotated[list[StopText], Field(max_length=64)] | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] | None = None

    def sampling(self, defaults: Sampling) -> Sampling:
        """The defaults, with what the request sets."""
        asked = replace(
            defaults, **self.model_dump(include={"temperature", "top_p", "top_k", "min_p"}, exclude_none=True)
        )
        if asked.temperature < LEAST_TEMPERATURE:  # All greedy requests are then alike, and are sampled in one call.
            return Sampling(asked.max_tokens, 0.0, stop=asked.stop)
        return replace(asked, top_p=max(asked.top_p, LEAST_TOP_P), top_k=max(asked.top_k, 0))

    @property
    def rollout_seed(self) -> int:
        return secrets.randbits(63) if self.seed is None else derive_seed(self.seed)

    @property
    def unsupported(self) -> list[str]:
        """The fields that the request sets, and that have no effect."""
        neutral = {"repetition_penalty": 1}
        return [name for name in UNSUPPORTED if getattr(self, name) and getattr(self, name) != neutral.get(name)]
