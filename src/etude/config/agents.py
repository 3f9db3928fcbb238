"""The settings of environments, teams, tools and the sandbox."""

from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, field_validator, model_validator

from etude.config.section import FROM_PYTHON, Amount, Count, Seconds, Section, Share, Variables
from etude.sandbox import Sandbox
from etude.utils.plugins import is_reference

VERIFIERS = "verifiers"
ADAPTERS = ("textarena", "reasoning-gym", "openenv", VERIFIERS)
# The settings of a team that apply to an agent's roles too.
POLICY_KEYS = ("policies", "models", "swap")
FailureShare = Annotated[float, Field(ge=0, le=1)]
HeaderName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$")]
HeaderValue = Annotated[str, Field(pattern=r"^[!-~]([ -~]*[!-~])?$")]


class Environment(Section):
    use: str | None = None
    args: dict[str, Any] = {}
    turns: Annotated[int, Field(ge=1, le=1000)] = 16
    seeds: Annotated[int, Field(ge=1, le=1_000_000)] = 10_000
    eval_seeds: Annotated[int, Field(ge=0, le=1_000_000)] = 128
    max_failures: FailureShare = 0.5
    tools: bool = False
    instructions: bool = True

    @property
    def has_data(self) -> bool:
        """Whether it brings its own problems."""
        return self.use == VERIFIERS

    @model_validator(mode="after")
    def _is_named(self) -> Self:
        if self.use is None and (changed := self.model_dump(exclude_defaults=True)):
            raise ValueError(f"environment.{next(iter(changed))} needs a class in environment.use")
        if self.use and not (is_reference(self.use) or self.use.startswith(FROM_PYTHON) or self.use in ADAPTERS):
            raise ValueError(
                f"environment.use must be 'file.py:Class' or 'package.module:Class', or one of {', '.join(ADAPTERS)}"
            )
        return self


class Agent(Section):
    use: str | None = None
    args: dict[str, Any] = {}
    roles: list[str] = []
    calls: Annotated[int, Field(ge=1, le=10_000)] = 64
    max_failures: FailureShare = 0.5

    @model_validator(mode="after")
    def _is_named(self) -> Self:
        if self.use is None and (changed := self.model_dump(exclude_defaults=True)):
            raise ValueError(f"agent.{next(iter(changed))} needs a function in agent.use")
        if self.use and not (is_reference(self.use) or self.use.startswith(FROM_PYTHON)):
            raise ValueError("agent.use must be 'file.py:function' or 'package.module:function'")
        return self


class Team(Section):
    use: str | None = None
    args: dict[str, Any] = {}
    method: Literal["at-grpo", "grpo", "single"] = "at-grpo"
    turns: Annotated[int, Field(ge=1, le=1000)] = 4
    alpha: Amount = 1.0
    continuation: Literal["greedy", "random"] = "greedy"
    credit: Literal["immediate", "return"] = "immediate"
    discount: Share = 1.0
    policies: Literal["shared", "per-role"] = "shared"
    models: list[str] = []
    swap: bool = False
    transcripts: Count = 1

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        if self.use is None and (changed := self.model_dump(exclude_defaults=True, exclude=set(POLICY_KEYS))):
            raise ValueError(f"team.{next(iter(changed))} needs an environment in team.use")
        if (self.models or self.swap) and self.policies == "shared":
            raise ValueError(f"team.{'models' if self.models else 'swap'} needs team.policies=per-role")
        if self.credit == "return" and self.method != "at-grpo":
            raise ValueError(f"team.credit is for at-grpo. team.method={self.method} already pays whole episodes")
        if self.discount != 1 and self.credit != "return":
            raise ValueError("team.discount needs team.credit=return")
        if self.method == "single" and self.policies != "shared":
            raise ValueError("team.method=single trains one agent, so team.policies must be 'shared'")
        return self


def is_url(address: str) -> bool:
    return address.startswith(("http://", "https://"))


class Tools(Section):
    use: list[str] = []
    mcp: list[Annotated[str, Field(pattern=r"\S")]] = []
    variables: Variables = []
    headers: dict[HeaderName, HeaderValue] = {}
    rounds: Annotated[int, Field(ge=0, le=1000)] = 8
    timeout: Seconds = 60.0

    @field_validator("use", "mcp", mode="before")
    @classmethod
    def _as_list(cls, given: Any) -> Any:
        return [given] if isinstance(given, str) else given

    @model_validator(mode="after")
    def _headers_have_one_server(self) -> Self:
        if self.headers and len({urlsplit(address)[:2] for address in self.mcp if is_url(address)}) != 1:
            raise ValueError("tools.headers may hold a key, so the URLs in tools.mcp must be of exactly one server")
        return self


class Isolation(Section):
    seconds: Seconds = 10.0
    memory_mb: Annotated[int, Field(ge=64, le=1 << 24)] = 2048
    allow_unisolated: bool = False

    def make(self) -> Sandbox:
        return Sandbox(**self.model_dump())
