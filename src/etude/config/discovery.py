"""The settings of `etude discover`."""

import math
import re
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import Field, PlainSerializer, WrapValidator, model_validator

from etude.config.engine import check_url
from etude.config.section import AUTO, Amount, Count, Positive, Seconds, Section, Share, Variables
from etude.errors import EtudeError

Seeds = Annotated[int, Field(ge=1, le=64)]
Number = TypeVar("Number")
ByActions = Annotated[
    Number,
    WrapValidator(lambda given, check: given if given == AUTO else check(given)),
    PlainSerializer(lambda given: given),
]
"""A number, or `auto` until `Ppo.for_actions` has chosen one."""
BY_ACTIONS: Any = AUTO
DISCRETE = {"horizon": 16, "epochs": 4, "minibatches": 4, "hidden": 64, "lr": 3e-3}
CONTINUOUS = {"horizon": 32, "epochs": 8, "minibatches": 8, "hidden": 128, "lr": 1e-3}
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
    steps: ByActions[Positive] = BY_ACTIONS
    short_steps: ByActions[Count] = BY_ACTIONS
    envs: Annotated[int, Field(ge=1, le=16_384)] = 64
    horizon: ByActions[Annotated[int, Field(ge=1, le=4096)]] = BY_ACTIONS
    epochs: ByActions[Annotated[int, Field(ge=1, le=100)]] = BY_ACTIONS
    minibatches: ByActions[Positive] = BY_ACTIONS
    hidden: ByActions[Annotated[int, Field(ge=1, le=4096)]] = BY_ACTIONS
    lr: ByActions[Share] = BY_ACTIONS
    gamma: Annotated[float, Field(gt=0, lt=1)] = 0.97
    gae_lambda: Annotated[float, Field(ge=0, le=1)] = 0.9
    clip: Share = 0.2
    entropy: Amount = 0.01

    def for_actions(self, count: int, discrete: bool) -> Self:
        """These settings, with a number in place of each `auto`, for a task with so many actions."""
        times = 1 if discrete else max(1, count - 1)
        chosen = {"steps": times * 131_072, "short_steps": times * 24_576} | (DISCRETE if discrete else CONTINUOUS)
        ppo = self.model_copy(update={key: value for key, value in chosen.items() if getattr(self, key) == AUTO})
        batch = ppo.envs * ppo.horizon
        if self.minibatches == BY_ACTIONS:
            ppo.minibatches = math.gcd(ppo.minibatches, batch)
        if batch % ppo.minibatches:
            raise EtudeError("Bad settings: ppo.minibatches must divide ppo.envs × ppo.horizon.")
        return ppo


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
