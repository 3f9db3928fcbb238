"""The settings of `etude discover`."""

import math
import re
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from etude.config.engine import check_url
from etude.config.section import Amount, Count, Positive, Seconds, Section, Share, Variables

Seeds = Annotated[int, Field(ge=1, le=64)]
OPENAI_URL, OPENAI_KEY = "https://api.openai.com/v1", "OPENAI_API_KEY"


class Task(Section):
    use: str | None = None
    physics: Literal["auto", "native", "mjx"] = "auto"
    processes: Annotated[int, Field(ge=1, le=256)] | None = None


class Search(Section):
    mode: Literal["joint", "observation", "reward", "sparse", "independent"] = "joint"
    iterations: Annotated[int, Field(ge=0, le=100_000)] = 30
    target: Share | None = None
    budget: Literal["cpu", "paper"] = "cpu"
    halving: bool = True
    finalists: Annotated[int, Field(ge=1, le=64)] = 3
    controllers: Literal["bar", "allow"] = "bar"
    seeds: Seeds = 3
    final_seeds: Seeds = 5
    episodes: Annotated[int, Field(ge=1, le=1_000_000)] = 256
    compile_seconds: Seconds = 60.0
    program_seconds: Seconds = 3600.0
    workers: Annotated[int, Field(ge=1, le=256)] = 1
    ray: Annotated[str, Field(pattern=r"^(auto|(ray://)?[\w.\-]+:\d+)$")] | None = None
    worker_gpus: Annotated[float, Field(ge=0, le=1)] = 0.0


class Ppo(Section):
    steps: Positive = 131_072
    short_steps: Count = 24_576
    envs: Annotated[int, Field(ge=1, le=16_384)] = 64
    horizon: Annotated[int, Field(ge=1, le=4096)] = 16
    epochs: Annotated[int, Field(ge=1, le=100)] = 4
    minibatches: Positive = 4
    hidden: Annotated[int, Field(ge=1, le=4096)] = 64
    lr: Share = 3e-3
    gamma: Annotated[float, Field(gt=0, lt=1)] = 0.97
    gae_lambda: Annotated[float, Field(ge=0, le=1)] = 0.9
    clip: Share = 0.2
    entropy: Amount = 0.01

    @model_validator(mode="after")
    def _batch_divides(self) -> Self:
        if self.envs * self.horizon % self.minibatches:
            raise ValueError("ppo.minibatches must divide ppo.envs × ppo.horizon")
        return self

    def for_continuous(self, actions: int) -> Self:
        """These settings, with the defaults for that many continuous actions where none was given."""
        batch = self.envs * (self.horizon if "horizon" in self.model_fields_set else 32)
        defaults = {"horizon": 32, "epochs": 8, "minibatches": math.gcd(8, batch), "hidden": 128, "lr": 1e-3}
        if "steps" not in self.model_fields_set:
            times = max(1, actions - 1)
            defaults |= {"steps": times * self.steps, "short_steps": times * self.short_steps}
        return self.model_copy(update={key: defaults[key] for key in defaults.keys() - self.model_fields_set})


class Proposer(Section):
    use: Literal["auto", "mutator", "openai", "command", "folder"] = "auto"
    model: str | None = None
    url: str | None = None
    key_variable: str | None = None
    temperature: Amount | None = None
    max_tokens: Positive | None = None
    token_budget: Positive | None = None
    prompt_chars: Annotated[int, Field(ge=1000)] = 40_000
    timeout: Seconds = 600.0
    retries: Annotated[int, Field(ge=0, le=1000)] = 8
    command: str | None = None
    variables: Variables = []
    folder: str | None = None

    @property
    def kind(self) -> str:
        return self.use if self.use != "auto" else next(iter(self._named()), "mutator")

    def _named(self) -> list[str]:
        given = {"openai": self.model or self.url, "command": self.command, "folder": self.folder}
        return [kind for kind, value in given.items() if value]

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if self.use == "auto" and len(named := self._named()) > 1:
            raise ValueError(f"two proposers are set. Choose with proposer.use={named[0]} or {named[1]}")
        if self.kind == "openai" and not self.model:
            raise ValueError("a server needs a model's name in proposer.model")
        if self.kind == "command" and not (self.command or "").strip():
            raise ValueError("proposer.use=command needs proposer.command")
        check_url(self.url, "proposer.url", "http://localhost:8080/v1")
        if self.key_variable and not re.fullmatch("[A-Z_][A-Z0-9_]*", self.key_variable):
            raise ValueError("proposer.key_variable is the name of an environment variable in capitals, not the key")
        return self
