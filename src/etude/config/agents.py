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
    """The environment: `file.py:Class`, `verifiers`, `textarena`, `reasoning-gym` or `openenv`."""
    args: dict[str, Any] = {}
    """Arguments for that class."""
    turns: Annotated[int, Field(ge=1, le=1000)] = 16
    """The most replies in an episode."""
    seeds: Annotated[int, Field(ge=1, le=1_000_000)] = 10_000
    """Without `data.train`, how many seeds, or tasks of an endless taskset, are the problems."""
    eval_seeds: Annotated[int, Field(ge=0, le=1_000_000)] = 128
    """How many such problems are held out."""
    max_failures: FailureShare = 0.5
    """The share of episodes that may fail before the run stops."""
    tools: bool = False
    """Take the class's methods as tools, as TRL does, whatever it looks like."""
    instructions: bool = True
    """Ask reasoning-gym's tasks for reasoning and a tagged answer, instead of scoring the whole reply."""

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
    """An agent's own code, as `file.py:function`."""
    args: dict[str, Any] = {}
    """Keywords for that function."""
    roles: list[str] = []
    """The names that a team's requests give as `model`."""
    calls: Annotated[int, Field(ge=1, le=10_000)] = 64
    """The most requests in an episode."""
    max_failures: FailureShare = 0.5
    """The share of episodes that may fail before the run stops."""

    @model_validator(mode="after")
    def _is_named(self) -> Self:
        if self.use is None and (changed := self.model_dump(exclude_defaults=True)):
            raise ValueError(f"agent.{next(iter(changed))} needs a function in agent.use")
        if self.use and not (is_reference(self.use) or self.use.startswith(FROM_PYTHON)):
            raise ValueError("agent.use must be 'file.py:function' or 'package.module:function'")
        return self


class Team(Section):
    use: str | None = None
    """The environment: `plan-path`, `plan-path-tiny`, `sokoban`, `sudoku`, `code`, `math` or `file.py:Class`."""
    args: dict[str, Any] = {}
    """Arguments for your class."""
    method: Literal["at-grpo", "grpo", "single"] = "at-grpo"
    """AT-GRPO, or a control: `grpo` on whole episodes, or a `single` agent."""
    turns: Annotated[int, Field(ge=1, le=1000)] = 4
    """The most turns in an episode. Each role moves once a turn."""
    alpha: Amount = 1.0
    """The team reward's weight beside the local one."""
    continuation: Literal["greedy", "random"] = "greedy"
    """Go on from the best candidate, or a random one."""
    credit: Literal["immediate", "return"] = "immediate"
    """Pay a candidate its own step's reward, or later ones too."""
    discount: Share = 1.0
    """For returns, the weight of a reward one move later."""
    policies: Literal["shared", "per-role"] = "shared"
    """`per-role` gives each role an adapter with `optim.lora_rank`, and otherwise a model."""
    models: list[str] = []
    """With `per-role`, each role's starting model. By default, `model`."""
    swap: bool = False
    """For `etude eval`: each role plays with the next one's policy."""
    transcripts: Count = 1
    """Episodes of each step to write to `transcripts.jsonl`."""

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
    """Each is `python` or `file.py:function`."""
    mcp: list[Annotated[str, Field(pattern=r"\S")]] = []
    """MCP servers, each a command or a URL."""
    variables: Variables = []
    """Environment variables that an MCP command needs, by name."""
    headers: dict[HeaderName, HeaderValue] = {}
    """HTTP headers for an MCP URL. Each value is a secret."""
    rounds: Annotated[int, Field(ge=0, le=1000)] = 8
    """The most rounds of calls in a rollout."""
    timeout: Seconds = 60.0
    """Seconds for one call."""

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
    """A program's time limit."""
    memory_mb: Annotated[int, Field(ge=64, le=1 << 24)] = 2048
    """A program's memory limit."""
    allow_unisolated: bool = False
    """Where bubblewrap cannot run, run models' code without it."""

    def make(self) -> Sandbox:
        return Sandbox(**self.model_dump())
