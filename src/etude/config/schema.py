"""The settings of `etude train`. `Config`, at the end, lists the sections, some of which have files of their own.

To add a setting, add a field to its section, with a default and a docstring that says what it means, and run
`python scripts/settings_page.py`. Files, the command line, Python and a run's record then all know it, and code reads
it as `config.section.name`. Three more steps may apply:

- If it may differ when a run resumes, list it in `Config.MAY_CHANGE`.
- If it names a file, list it in `Config.PATHS`.
- If its default is not what stored runs did without it, give their value in runs/upgrade/.
"""

import math
import os
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from etude.config.agents import Agent, Environment, Team, Tools
from etude.config.base import BaseConfig
from etude.config.data import Data
from etude.config.engine import Engine
from etude.config.judge import Judge
from etude.config.methods import METHODS, Allocation, Curriculum, Objective
from etude.config.section import (
    AUTO,
    FROM_PYTHON,
    Amount,
    AutoSize,
    Count,
    Positive,
    Seconds,
    Section,
    Share,
    Switch,
    as_list,
    or_auto,
)
from etude.types import Sampling
from etude.utils.plugins import is_reference

Decay = Annotated[float, Field(ge=0, lt=1)]
Length = Annotated[int, Field(ge=1, le=1_000_000)]
MAX_GROUP = 4096
GroupSize = Annotated[int, Field(ge=1, le=MAX_GROUP)]
StopText = Annotated[str, Field(min_length=1, max_length=200)]
# The longest limit on tokens at which rollout.distinct=auto draws without replacement.
DISTINCT_TOKENS = 64
# What `auto` makes of both a step's problems and a group's rollouts, without distinct replies and with them.
SIZE, DISTINCT_SIZE = 8, 16


class Reward(Section):
    use: list[str] = []
    """The rewards. By default `math`, or the task's own."""
    weights: list[float] = []
    """A weight for each reward. By default, 1."""
    timeout: Seconds | None = None
    """Seconds for one call. The default depends on the kind of reward."""
    check: bool = True
    """Try the rewards on a made-up group before the model loads."""
    as_trl: bool = False
    """As in TRL, give whole batches to a function with `**kwargs`, and read NaN as None."""
    retries: Annotated[int, Field(ge=0, le=100)] = 3
    """Further calls of a function that raises."""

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
    problems: Annotated[int, Field(ge=1, le=65_536), or_auto(SIZE)] = AutoSize(SIZE)
    """Problems in a step. `auto` is 8, or 16 with one agent's distinct replies. Raise it on several GPUs."""
    group: Annotated[int, Field(le=MAX_GROUP), or_auto(SIZE)] = AutoSize(SIZE)
    """Rollouts of each problem, or a team's candidates for a move. `auto` is as for `problems`."""
    distinct: Switch = "auto"
    """Draw a group's replies without replacement. `auto` does for one reply or a team's move of at most 64 tokens,
    with the default objective and allocator, unless an LLM judges them or the rows hold right replies."""
    max_tokens: Length = 256
    """New tokens in a rollout."""
    temperature: Annotated[float, Field(gt=0)] = 1.0
    """The sampling temperature. The model's own sampling defaults are never used."""
    top_p: Share = 1.0
    """Sample from the likeliest tokens that hold this much probability."""
    top_k: Count = 0
    """Sample from this many likeliest tokens. 0 is off."""
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    """Leave out tokens under this share of the likeliest one's probability."""
    stop: Annotated[list[StopText], Field(max_length=64), BeforeValidator(as_list)] = []
    r"""Texts that end a reply, and stay in it. On the command line, `\n` is a newline."""
    batch_tokens: Positive | None = None
    """Tokens in the sampler's cache. By default, as `etude plan` shows."""

    @field_validator("group")
    @classmethod
    def _can_compare(cls, size: int) -> int:
        if size < 2:
            raise ValueError("a group needs at least 2 rollouts, since each is judged against the others")
        return size


class Optim(Section):
    use: Literal["adamw", "adamw_8bit", "paged_adamw_32bit", "paged_adamw_8bit"] = "adamw"
    """The optimiser. All but `adamw` need the `qlora` extra, and no FSDP."""
    lr: Amount | Literal["auto"] = "auto"
    """The peak learning rate. `auto` steers it by how far updates move the model."""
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
    """The rate's schedule, as in transformers, ending at `steps`."""
    schedule_args: dict[str, Any] = {}
    """The schedule's own options, such as `num_cycles`."""
    warmup_steps: Count = 0
    """Steps over which the rate rises."""
    min_lr_share: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The share of the rate that a falling schedule ends at."""
    updates: Positive | None = None
    """Run the schedule over so many optimiser steps, counted as transformers does."""
    epsilon: Annotated[float, Field(gt=0)] = 1e-8
    """Adam's epsilon."""
    betas: Annotated[list[Decay], Field(min_length=2, max_length=2)] = [0.9, 0.999]
    """Adam's decay rates."""
    weight_decay: Amount = 0.0
    """AdamW's weight decay, on matrices only."""
    max_grad_norm: Amount = 1.0
    """The norm that gradients are clipped to. 0 is off."""
    average: Switch = "auto"
    """Evaluate and save an average of the latest steps' weights. `auto` begins it at the first step that imitates, or
    that has distinct replies."""
    epochs: Positive = 1
    """Passes over each batch."""
    minibatches: Positive = 1
    """Updates in each pass."""
    micro_batch_tokens: Positive | None = None
    """Tokens in a forward pass, which change only memory. By default, as `etude plan` shows."""
    lora_rank: Count = 0
    """LoRA's rank. 0 trains every weight."""
    lora_alpha: Annotated[float, Field(gt=0)] | None = None
    """LoRA's alpha. By default, twice the rank."""
    lora_targets: list[str] = []
    """LoRA's modules. By default, every linear layer but the output."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The type to compute in; trained weights stay in fp32. `auto` is bf16, or fp16 on a GPU without it. On a CPU it is
    bf16 only with AMX, or with AVX-512's bf16 for a model at least 512 wide, and a run keeps its first type."""
    gradient_checkpointing: Switch = "auto"
    """Recompute activations, for a third more work. `auto` does when memory is short."""
    memory_gib: Annotated[float, Field(gt=0, le=1e6)] | None = None
    """The memory that a process plans to use. By default, what is free."""
    freeze_vision: bool = True
    """Freeze the vision tower and its projector. `false` trains them."""
    image_cache_gib: Annotated[float, Field(gt=0, le=1e6)] = 1.0
    """The host's memory for the vision tower's outputs, with which an image is encoded only once."""
    quantize: Literal["nf4"] | None = None
    """Load the model in 4 bits, under an adapter (QLoRA)."""
    parallel: Literal["auto", "ddp", "fsdp"] = "auto"
    """How several processes train. `auto` is DDP unless Accelerate asks for FSDP."""

    @property
    def shards(self) -> bool:
        asked = os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"
        return self.parallel == "fsdp" or (self.parallel == "auto" and asked)

    @field_validator("lora_targets", mode="before")
    @classmethod
    def _all_is_the_default(cls, given: Any) -> Any:
        return [] if as_list(given) == ["all-linear"] else as_list(given)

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
    """Add exploration's weights to any objective, or take them from `explore`, which leaves `rloo`."""
    recover: bool = True
    """Go back to earlier weights when the model is clearly damaged."""
    dead_after: Count = 96
    """Stop once so many unsolved problems in a row, over 5 steps or more, gave no gradient. 0 never does."""


class Eval(Section):
    every: Count = 20
    """Steps between evaluations. With 0, only the first and last are evaluated."""
    at_start: bool = True
    """Evaluate step 0."""
    problems: Positive | None = None
    """Evaluate a fixed random subset of this size."""
    samples: GroupSize = 1
    """Answers for each problem."""
    temperature: Amount | None = None
    """The sampling temperature. By default, 0 for one sample, and otherwise `rollout.temperature`."""
    max_tokens: Length | None = None
    """New tokens in an answer. By default, `rollout.max_tokens`."""
    reward: str | None = None
    """The reward that decides what is right. By default, the first verifier."""
    threshold: float = 1.0
    """The score from which an answer is right."""


class Checkpoint(Section):
    every: Count = 20
    """Steps between checkpoints. 0 saves only on stopping."""
    keep: Positive = 2
    """Checkpoints to keep."""
    best: bool = True
    """Keep the best model on held-out problems in `best/`."""
    model: bool = False
    """Also write a model for plain transformers or peft into each checkpoint."""
    samples: Count = 16
    """Rollouts of each step to write to `samples.jsonl`."""


class Imitation(Section):
    use: Switch = "auto"
    """Begin by imitating the right replies that the rows hold. `auto` does, unless the job has an environment, tools, a
    warm start, a named objective, or a curriculum or allocator of your own."""
    column: str | None = None
    """The column to imitate. By default, one whose replies earn the top reward and suit the model."""
    batch: Annotated[int, Field(ge=1, le=65_536)] = 16
    """Rows in a step."""
    lr: Annotated[float, Field(gt=0)] | Literal["auto"] = "auto"
    """The learning rate. `auto` steers it by how far updates lower the loss."""


class WarmStart(Section):
    data: str | None = None
    """Demonstrations to imitate before the first step."""
    completion: str | None = None
    """The column to imitate, if it is not found by name."""
    steps: Positive = 100
    """The most supervised steps."""
    batch: Annotated[int, Field(ge=1, le=65_536)] = 16
    """Demonstrations in a step."""
    lr: Annotated[float, Field(gt=0)] = 1e-5
    """The supervised learning rate."""
    until: Share | None = None
    """Stop once this share of sampled answers is right."""
    check_data: str | None = None
    """The problems that `until` is measured on. By default, `data.train`."""
    check_every: Positive = 25
    """Steps between measurements."""
    check_problems: Positive = 256
    """Problems in a measurement."""
    seed: Count = 0
    """A seed of its own, so that runs can share a start. It also initialises `tiny`."""
    cache: bool = False
    """Keep the result for other runs."""


class Config(BaseConfig):
    COMMAND: ClassVar = "etude train"
    PATHS: ClassVar = (
        *("model", "tokenizer", "start_from", "curriculum.model", "objective.teacher", "team.models"),
        *("data.train", "data.eval", "warm_start.data", "warm_start.check_data"),
        *("reward.use", "environment.use", "agent.use", "team.use", "tools.use", "callbacks"),
        *("objective.use", "curriculum.use", "allocation.use"),
    )
    MAY_CHANGE: ClassVar = (
        *BaseConfig.MAY_CHANGE,
        # Where the run ends, and how often it is evaluated and saved.
        *("steps", "token_limit", "optim.updates", "callbacks", "eval.every", "eval.at_start"),
        *("checkpoint.best", "checkpoint.every", "checkpoint.keep", "checkpoint.model"),
        # What the machine allows.
        *("engine", "rollout.batch_tokens", "optim.micro_batch_tokens", "optim.gradient_checkpointing"),
        *("optim.memory_gib", "optim.image_cache_gib", "optim.parallel", "optim.use"),
        # What an error may ask for.
        *("reward.timeout", "reward.check", "reward.as_trl", "reward.retries", "data.ignore", "data.fetch_images"),
        *("tools.timeout", "tools.variables", "tools.headers"),
        *("environment.max_failures", "agent.max_failures", "agent.calls", "safeguards.dead_after"),
        # Whether the judge's verdict arrives, and not what it is asked.
        *("judge.url", "judge.key_variable", "judge.concurrency", "judge.retries", "judge.timeout"),
        *("judge.max_tokens", "judge.structured"),
    )

    model: str | None = None
    """A hub name, a folder, a peft adapter, or `tiny`."""
    tokenizer: str | None = None
    """A hub name or a folder. By default, the model's."""
    start_from: str | None = None
    """A run or a checkpoint to branch from."""
    trust_remote_code: bool = False
    """Run code that comes with a model."""
    vision: bool = True
    """Let an image-text model read images. `false` prompts it with its tokenizer alone."""
    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")] = "auto"
    """`cuda`, `cuda:N`, `mps` or `cpu`. `auto` takes the first that there is."""
    steps: Count = 200
    """Batches to sample and learn from."""
    token_limit: Positive | None = None
    """End the run at the step that reaches this many generated tokens."""
    callbacks: list[str | dict[str, Any]] = []
    """Each is `file.py:Name`, or a table with that in `use` beside its arguments."""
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
    imitation: Imitation = Imitation()
    warm_start: WarmStart = WarmStart()
    curriculum: Curriculum = Curriculum()
    allocation: Allocation = Allocation()
    environment: Environment = Environment()
    agent: Agent = Agent()
    team: Team = Team()
    tools: Tools = Tools()

    def recorded(self) -> dict[str, Any]:
        """The settings as a run stores them, without those of the methods that it does not use."""
        foreign = {name: method.foreign_to(getattr(self, name).use) for name, method in METHODS.items()}
        return self.model_dump(exclude=foreign, exclude_none=True)

    @property
    def has_environment(self) -> bool:
        """Whether a user's or a team's code, and not the data alone, says what the model is shown."""
        return bool(self.environment.use or self.agent.use or self.team.use)

    @property
    def is_played(self) -> bool:
        """Whether an environment or tools answer the model, so that a problem may take several replies."""
        return self.has_environment or bool(self.tools.use or self.tools.mcp)

    @property
    def has_seeds(self) -> bool:
        """Whether seeds are the problems."""
        return bool(self.environment.use and self.data.train is None and not self.environment.has_data)

    @property
    def only_imitates(self) -> bool:
        """Whether the run has no reward, and so imitates in every step."""
        return bool(self.imitation.use) and self.reward.use == ["none"]

    @property
    def _groups_share_a_prompt(self) -> bool:
        """Whether a group is several replies to one prompt, and not whole episodes."""
        return self.team.method == "at-grpo" if self.team.use else not self.is_played

    @property
    def _suits_distinct(self) -> bool:
        """Long replies differ anyway. A judge would be asked about the model's least likely words, and may err."""
        is_short, finishes_groups = self.rollout.max_tokens <= DISTINCT_TOKENS, self.allocation.use in (AUTO, "full")
        return (
            is_short and finishes_groups and self._groups_share_a_prompt and not (self.judge.url or self.only_imitates)
        )

    @property
    def may_average(self) -> bool:
        is_auto = self.optim.average == AUTO
        return bool((self.imitation.use or self.rollout.distinct) if is_auto else self.optim.average)

    @property
    def sampling(self) -> Sampling:
        own = self.rollout
        return Sampling(own.max_tokens, own.temperature, own.top_p, own.top_k, own.min_p, tuple(own.stop))

    @property
    def eval_sampling(self) -> Sampling:
        usual = self.rollout.temperature if self.eval.samples > 1 else 0.0
        return replace(
            self.sampling,
            temperature=usual if self.eval.temperature is None else self.eval.temperature,
            max_tokens=self.eval.max_tokens or self.rollout.max_tokens,
        )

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
    def _imitates_questions(self) -> Self:
        """It comes before the methods are chosen, since it asks whether they are left to Etude."""
        if self.imitation.use == AUTO:
            is_named = self.objective.use != AUTO or self.curriculum.is_custom or self.allocation.is_custom
            self.imitation.use = not (self.is_played or is_named or self.warm_start.data)
        elif self.imitation.use and self.is_played:
            raise ValueError(
                "imitation is for questions with one reply. Set imitation=false, and give any demonstrations for an "
                "environment or tools in warm_start.data"
            )
        if not self.imitation.use and (given := self.imitation.model_dump(exclude={"use"}, exclude_defaults=True)):
            raise ValueError(f"imitation.{min(given)} needs imitation, which is off for this job. Add imitation=true")
        return self

    @model_validator(mode="after")
    def _chooses_for_the_job(self) -> Self:
        """The curator has not been measured on teams, and a seed has no text for it to read."""
        if self.curriculum.use == AUTO:
            self.curriculum.use = "uniform" if self.team.use or self.has_seeds else "curator"
        if self.curriculum.use == "curator":
            self.curriculum.choose_payoff()
        if self.objective.use == AUTO:
            is_distinct = self._suits_distinct if self.rollout.distinct == AUTO else self.rollout.distinct
            self.objective.use = "rloo" if self.team.use and not is_distinct else "explore"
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
    def _draws_short_replies_distinct(self) -> Self:
        rollout = self.rollout
        if rollout.distinct == AUTO:
            rollout.distinct = self._suits_distinct and self.objective.use == "explore"
        elif rollout.distinct and not self._groups_share_a_prompt:
            raise ValueError(
                "rollout.distinct is for questions with one reply and for AT-GRPO's moves, and not for whole episodes"
            )
        elif rollout.distinct and self.allocation.use not in (AUTO, "full"):
            self.allocation.check_distinct(is_team=bool(self.team.use))
        size = DISTINCT_SIZE if rollout.distinct and not self.team.use else SIZE
        if isinstance(rollout.problems, AutoSize):
            rollout.problems = min(size, max(SIZE, self.curriculum.candidates or size))
        rollout.group = size if isinstance(rollout.group, AutoSize) else rollout.group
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
