"""Every setting, with its type and default. docs/settings.md says what each does."""

import math
import os
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from etude.config.agents import Agent, Environment, Isolation, Team, Tools
from etude.config.data import Data
from etude.config.discovery import Ppo, Proposer, Search, Task
from etude.config.engine import Engine
from etude.config.judge import Judge
from etude.config.methods import METHODS, Allocation, Curriculum, Objective
from etude.config.section import AUTO, FROM_PYTHON, Amount, Count, Positive, Seconds, Section, Share
from etude.utils.plugins import is_reference

Decay = Annotated[float, Field(ge=0, lt=1)]
Length = Annotated[int, Field(ge=1, le=1_000_000)]
GroupSize = Annotated[int, Field(ge=1, le=4096)]

TRACKERS = ("tensorboard", "wandb", "mlflow", "trackio")
# The settings of `etude discover` alone, and those that it shares with training.
DISCOVERY = {"task", "search", "ppo", "proposer"}
COMMON = {"out", "seed", "sandbox", "tracker"}


class Reward(Section):
    use: list[str] = []
    weights: list[float] = []
    timeout: Seconds | None = None
    check: bool = True
    as_trl: bool = False
    retries: Annotated[int, Field(ge=0, le=100)] = 3

    @model_validator(mode="before")
    @classmethod
    def _unfold(cls, given: Any) -> Any:
        """`use` may be one name, or a list of names or of {use, weight} tables."""
        if not isinstance(given, dict) or "use" not in given:
            return given
        entries = given["use"] if isinstance(given["use"], list) else [given["use"]]
        if not any(isinstance(entry, dict) for entry in entries):
            return given | {"use": entries}
        tables = [entry if isinstance(entry, dict) else {"use": entry} for entry in entries]
        if given.get("weights") or any(set(table) - {"weight"} != {"use"} for table in tables):
            raise ValueError('write each reward as {use = "name", weight = 1.0}, or list names and set reward.weights')
        return given | {"use": [t["use"] for t in tables], "weights": [t.get("weight", 1.0) for t in tables]}

    @model_validator(mode="after")
    def _one_weight_each(self) -> Self:
        if self.weights and len(self.weights) != len(self.use):
            raise ValueError(f"reward.use names {len(self.use)} rewards, but reward.weights has {len(self.weights)}")
        return self


class Rollout(Section):
    problems: Annotated[int, Field(ge=1, le=65_536)] = 8
    group: GroupSize = 8
    max_tokens: Length = 256
    temperature: Annotated[float, Field(gt=0)] = 1.0
    top_p: Share = 1.0
    top_k: Count = 0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    stop: Annotated[list[Annotated[str, Field(min_length=1, max_length=200)]], Field(max_length=64)] = []
    batch_tokens: Positive | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, given: Any) -> Any:
        return [given] if isinstance(given, str) else given

    @field_validator("group")
    @classmethod
    def _can_compare(cls, size: int) -> int:
        if size < 2:
            raise ValueError("a group needs at least 2 rollouts, since each is judged against the others")
        return size


class Optim(Section):
    use: Literal["adamw", "adamw_8bit", "paged_adamw_32bit", "paged_adamw_8bit"] = "adamw"
    lr: Amount | Literal["auto"] = "auto"
    schedule: Literal[
        "constant",
        "linear",
        "cosine",
        "cosine_with_restarts",
        "cosine_warmup_with_min_lr",
        "polynomial",
        "inverse_sqrt",
        "warmup_stable_decay",
    ] = "constant"
    schedule_args: dict[str, Any] = {}
    warmup_steps: Count = 0
    min_lr_share: Annotated[float, Field(ge=0, le=1)] = 0.0
    updates: Positive | None = None
    epsilon: Annotated[float, Field(gt=0)] = 1e-8
    betas: Annotated[list[Decay], Field(min_length=2, max_length=2)] = [0.9, 0.999]
    weight_decay: Amount = 0.0
    max_grad_norm: Amount = 1.0
    epochs: Positive = 1
    minibatches: Positive = 1
    micro_batch_tokens: Positive | None = None
    lora_rank: Count = 0
    lora_alpha: Annotated[float, Field(gt=0)] | None = None
    lora_targets: list[str] = []
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    gradient_checkpointing: bool | Literal["auto"] = "auto"
    memory_gib: Annotated[float, Field(gt=0, le=1e6)] | None = None
    freeze_vision: bool = True
    quantize: Literal["nf4"] | None = None
    parallel: Literal["auto", "ddp", "fsdp"] = "auto"

    @property
    def shards(self) -> bool:
        asked = os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"
        return self.parallel == "fsdp" or (self.parallel == "auto" and asked)

    @field_validator("lora_targets", mode="before")
    @classmethod
    def _as_list(cls, given: Any) -> Any:
        if given in ("all-linear", ["all-linear"]):
            return []
        return [given] if isinstance(given, str) else given

    @field_validator("lr", mode="before")
    @classmethod
    def _rate_or_auto(cls, given: Any) -> Any:
        if given != "auto" and not (
            isinstance(given, int | float) and type(given) is not bool and 0 <= given < math.inf
        ):
            raise ValueError('it must be "auto", or a valid number, without quotes, of 0 or more')
        return given


class Safeguards(Section):
    explore: bool | None = None
    recover: bool = True


class Eval(Section):
    every: Count = 20
    at_start: bool = True
    problems: Positive | None = None
    samples: GroupSize = 1
    temperature: Amount | None = None
    max_tokens: Length | None = None
    reward: str | None = None
    threshold: float = 1.0


class Checkpoint(Section):
    every: Count = 20
    keep: Positive = 2
    best: bool = True
    model: bool = False
    samples: Count = 16


class Tracker(Section):
    use: list[str] = []
    project: Annotated[str, Field(min_length=1)] = "etude"

    @field_validator("use", mode="before")
    @classmethod
    def _known(cls, given: Any) -> Any:
        names = [name for name in (given if isinstance(given, list) else [given]) if name != "none"]
        if any(name not in TRACKERS for name in names):
            raise ValueError(f"the trackers are {', '.join(TRACKERS)}")
        return list(dict.fromkeys(names))


class WarmStart(Section):
    data: str | None = None
    completion: str | None = None
    steps: Positive = 100
    batch: Annotated[int, Field(ge=1, le=65_536)] = 16
    lr: Annotated[float, Field(gt=0)] = 1e-5
    until: Share | None = None
    check_data: str | None = None
    check_every: Positive = 25
    check_problems: Positive = 256
    seed: Count = 0
    cache: bool = False


class Config(Section):
    model: str | None = None
    tokenizer: str | None = None
    start_from: str | None = None
    trust_remote_code: bool = False
    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")] = "auto"
    out: Annotated[str, Field(min_length=1)] = "runs/etude"
    steps: Count = 200
    token_limit: Positive | None = None
    seed: Count = 0
    callbacks: list[str | dict[str, Any]] = []
    data: Data = Data()
    reward: Reward = Reward()
    judge: Judge = Judge()
    rollout: Rollout = Rollout()
    objective: Objective = Objective()
    optim: Optim = Optim()
    safeguards: Safeguards = Safeguards()
    engine: Engine = Engine()
    eval: Eval = Eval()
    checkpoint: Checkpoint = Checkpoint()
    tracker: Tracker = Tracker()
    warm_start: WarmStart = WarmStart()
    curriculum: Curriculum = Curriculum()
    allocation: Allocation = Allocation()
    environment: Environment = Environment()
    agent: Agent = Agent()
    team: Team = Team()
    tools: Tools = Tools()
    sandbox: Isolation = Isolation()
    task: Task = Task()
    search: Search = Search()
    ppo: Ppo = Ppo()
    proposer: Proposer = Proposer()

    def recorded(self) -> dict[str, Any]:
        """The settings that bear on this kind of run and on its methods."""
        relevant = DISCOVERY if self.task.use else type(self).model_fields.keys() - DISCOVERY
        foreign = {name: method.foreign_to(getattr(self, name).use) for name, method in METHODS.items()}
        return self.model_dump(include={*relevant, *COMMON}, exclude=foreign, exclude_none=True)

    @property
    def has_environment(self) -> bool:
        """Whether a user's or a team's code, and not the data alone, says what the model is shown."""
        return bool(self.environment.use or self.agent.use or self.team.use)

    @property
    def has_seeds(self) -> bool:
        """Whether seeds are the problems."""
        return bool(self.environment.use and self.data.train is None and not self.environment.has_data)

    def is_over(self, step: int, tokens: int) -> bool:
        return step >= self.steps or tokens >= (self.token_limit or math.inf)

    @field_validator("callbacks")
    @classmethod
    def _name_code(cls, entries: list[Any]) -> list[Any]:
        for entry in entries:
            name = entry.get("use") if isinstance(entry, dict) else entry
            if not (isinstance(name, str) and (is_reference(name) or name.startswith(FROM_PYTHON))):
                raise ValueError("each must be 'file.py:Name', 'package.module:Name', or a table with one in `use`")
        return entries

    @model_validator(mode="after")
    def _chooses_for_the_job(self) -> Self:
        """The curator and exploration have not been measured on teams, and a seed has no text for a curator to read."""
        if self.curriculum.use == AUTO:
            self.curriculum.use = "uniform" if self.team.use or self.has_seeds else "curator"
        if self.objective.use == AUTO:
            self.objective.use = "rloo" if self.team.use else "explore"
        return self

    @model_validator(mode="after")
    def _names_exploration_once(self) -> Self:
        """`explore` is `rloo` with safeguards.explore, so that setting remains only where it adds to another."""
        asked = self.safeguards.explore
        if asked is not None and self.objective.use in ("explore", "rloo"):
            self.objective.use = "explore" if asked else "rloo"
        if not asked or self.objective.use == "explore":
            self.safeguards.explore = None
        return self

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        for method in (self.objective, self.curriculum, self.allocation):
            method.refuse_foreign()
        if self.optim.minibatches > self.rollout.problems * self.rollout.group:
            raise ValueError("optim.minibatches is more than the rollouts in a step (rollout.problems × rollout.group)")
        if (self.curriculum.candidates or math.inf) < self.rollout.problems:
            raise ValueError("curriculum.candidates is fewer than rollout.problems, which are drawn from them")
        allocation = self.allocation
        if allocation.use in ("pair", "two-level"):
            allocation.check_budget(self.rollout.max_tokens)
        if allocation.use == "vip" and allocation.budget == "auto":
            raise ValueError("vip needs a share in allocation.budget. Only pair and two-level take 'auto'")
        if allocation.use == "vip" and float(allocation.budget) * self.rollout.group < 2:
            least = 2 / self.rollout.group
            raise ValueError(
                f"vip gives each problem 2 rollouts or more, so allocation.budget must be {least:.3g} to 1"
            )
        return self

    @model_validator(mode="after")
    def _team_fits(self) -> Self:
        allocation, group = self.allocation, self.rollout.group
        if self.team.use and (self.reward.use or self.tools.use):
            key = "reward.use" if self.reward.use else "tools.use"
            raise ValueError(f"{key} is for one agent, and a team has only its environment. Remove it, or add {key}=")
        named = [name for name in ("environment", "agent", "team") if getattr(self, name).use]
        named += ["tools"] * bool((self.tools.use or self.tools.mcp) and not self.environment.use)
        if len(named) > 1:
            raise ValueError(f"{named[0]}.use and {named[1]}.use each say what answers the model. Set one of them")
        if self.team.policies != "shared" and not (self.team.use or self.agent.roles):
            raise ValueError("team.policies needs an environment in team.use, or agent.roles")
        if self.agent.use and self.team.policies != "shared" and allocation.use not in (AUTO, "full", "dynamic"):
            raise ValueError(f"allocation.use={allocation.use} reads one policy's state, so an agent's must be shared")
        if (self.team.use or self.agent.use) and (self.eval.reward or self.eval.threshold != 1):
            whose = "a team's" if self.team.use else "an agent's"
            raise ValueError(
                f"{whose} accuracy is its environment's `success`, so eval.reward and eval.threshold do nothing"
            )
        if self.team.method != "at-grpo" and allocation.use in ("pair", "two-level", "vip"):
            raise ValueError(
                f"allocation.use={allocation.use} works at a tree's nodes, so it needs team.method=at-grpo"
            )
        least = (1 + allocation.floor * (group - 1)) / group
        thins = allocation.use in ("pair", "two-level")
        if self.team.use and thins and allocation.budget != "auto" and allocation.budget < least:
            raise ValueError(
                f"a team finishes one of each node's {group} candidates whatever happens, so with the floor "
                f"allocation.budget must be at least {math.ceil(100 * least) / 100:g}"
            )
        return self


SECTIONS: dict[str, type[Section]] = {
    name: type(field.default) for name, field in Config.model_fields.items() if isinstance(field.default, Section)
}
KEYS = {name: field for name, field in Config.model_fields.items() if name not in SECTIONS} | {
    f"{name}.{key}": field for name, section in SECTIONS.items() for key, field in section.model_fields.items()
}
# What a bare value sets: `reward = "math"` is `reward.use = "math"`.
SHORTHANDS = {"data": "data.train", "eval": "data.eval", "warm_start": "warm_start.data"} | {
    name: f"{name}.use" for name, section in SECTIONS.items() if "use" in section.model_fields
}
