"""The settings of `etude discover`. schema.py says how to add one."""

import math
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import Field, PlainSerializer, WrapValidator, model_validator

from etude.config.base import BaseConfig
from etude.config.section import AUTO, Amount, Count, Positive, Seconds, Section, Share, Texts, Variables, check_server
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
# It is the same on every machine, since it decides which results a candidate may use.
IN_FLIGHT = 4
OPENAI_URL, OPENAI_KEY = "https://api.openai.com/v1", "OPENAI_API_KEY"


class Task(Section):
    use: str | None = None
    """The task: `grid-easy`, `grid-medium`, `grid-hard`, `panda`, `go1`, or `file.py:name`."""
    physics: Literal["auto", "native", "mjx"] = "auto"
    """The robots' MuJoCo. `auto` is MJX if JAX has an accelerator."""
    processes: Annotated[int, Field(ge=1, le=256)] | None = None
    """Processes for a Gymnasium task, or threads for native physics. By default up to 8, once that pays."""


class Search(Section):
    mode: Literal["joint", "observation", "reward", "sparse", "independent"] = "joint"
    """What is searched for. `sparse` and `independent` are controls."""
    iterations: Annotated[int, Field(ge=0, le=100_000)] = 30
    """Candidates, failed ones included."""
    target: Share | None = None
    """Stop once a full run has this rate of success."""
    budget: Literal["cpu", "paper"] = "cpu"
    """`paper` replaces `ppo.steps` and `ppo.short_steps` with the paper's, for a bundled task."""
    programs: Texts = []
    """Files with programs of your own, which are the first candidates and have a place in the run-off."""
    own_reward: bool = False
    """Let programs build on a Gymnasium task's own reward."""
    tune: bool = True
    """Spend some candidates on tuning a good program's constants, which asks nothing of the proposer."""
    halving: bool = True
    """Stop weak programs by successive halving, instead of after one short run."""
    finalists: Annotated[int, Field(ge=1, le=64)] = 3
    """Programs in the run-off. 1 skips it."""
    controllers: Literal["bar", "allow"] = "bar"
    """Whether a program that solves the task itself may win."""
    seeds: Seeds = 3
    """Policies in a full run."""
    final_seeds: Seeds = 5
    """Fresh policies for the winner."""
    episodes: Annotated[int, Field(ge=1, le=1_000_000)] = 256
    """Episodes that each policy is evaluated on."""
    compile_seconds: Seconds = 60.0
    """A program's time to load and compile. Each later batch has `sandbox.seconds`."""
    program_seconds: Seconds = 3600.0
    """A program's time in all."""
    workers: Annotated[int, Field(ge=1, le=256)] | None = None
    """Candidates that train at once. By default, one for each core up to 4, or one on a GPU."""
    in_flight: Annotated[int, Field(ge=1, le=1024)] | None = None
    """Candidates that are being written or trained at once. By default 4, or `search.workers` if that is more."""
    ray: Annotated[str, Field(pattern=r"^(auto|(ray://)?[\w.\-]+:\d+)$")] | None = None
    """A Ray cluster to assess them on: `auto` or `HOST:PORT`."""
    worker_gpus: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The share of a GPU that each worker asks Ray for."""

    @property
    def window(self) -> int:
        return self.in_flight or max(IN_FLIGHT, self.workers or 0)


class Ppo(Section):
    steps: ByActions[Positive] = BY_ACTIONS
    """Steps of a full run. `auto` is 131,072, and as many again for each continuous action past the second."""
    short_steps: ByActions[Count] = BY_ACTIONS
    """Steps to the first rung; 0 skips the rungs. `auto` is 24,576, scaled like `steps`."""
    envs: Annotated[int, Field(ge=1, le=16_384)] = 64
    """Simulations at once, for each policy."""
    horizon: ByActions[Annotated[int, Field(ge=1, le=4096)]] = BY_ACTIONS
    """Steps between updates. `auto` is 16, or 32 for continuous actions."""
    epochs: ByActions[Annotated[int, Field(ge=1, le=100)]] = BY_ACTIONS
    """Passes over each batch. `auto` is 4, or 8 for continuous actions."""
    minibatches: ByActions[Positive] = BY_ACTIONS
    """Updates in each pass. `auto` is 4, or 8 for continuous actions, halved until it divides the batch."""
    hidden: ByActions[Annotated[int, Field(ge=1, le=4096)]] = BY_ACTIONS
    """The two hidden layers' width. `auto` is 64, or 128 for continuous actions."""
    lr: ByActions[Share] = BY_ACTIONS
    """Adam's first rate, which falls to zero. `auto` is 0.003, or 0.001 for continuous actions."""
    gamma: Annotated[float, Field(gt=0, lt=1)] = 0.97
    """The discount."""
    gae_lambda: Annotated[float, Field(ge=0, le=1)] = 0.9
    """GAE's lambda."""
    clip: Share = 0.2
    """How far the ratio may be from 1."""
    entropy: Amount = 0.01
    """The weight of the entropy bonus."""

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
    """What writes the programs. `auto` goes by the settings below, and is otherwise `mutator`."""
    model: str | None = None
    """The model's name on the server."""
    url: str | None = None
    """A server with OpenAI's chat API. By default, OpenAI's."""
    key_variable: str | None = None
    """The environment variable that holds the key. By default `OPENAI_API_KEY`, for OpenAI alone."""
    temperature: Amount | None = None
    """The sampling temperature. By default, the server's."""
    max_tokens: Positive | None = None
    """Tokens in a reply. By default, the server's limit."""
    token_budget: Positive | None = None
    """Stop once prompts and replies reach this many tokens. Where none are counted, four characters are one."""
    prompt_chars: Annotated[int, Field(ge=1000)] = 40_000
    """Leave out examples that would make a prompt longer."""
    timeout: Seconds = 600.0
    """Seconds for one reply."""
    retries: Annotated[int, Field(ge=0, le=1000)] = 8
    """Further tries after an outage."""
    command: str | None = None
    """A command line, run without a shell."""
    variables: Variables = []
    """Environment variables that the command needs, by name."""
    folder: str | None = None
    """Where prompts appear and replies are dropped. By default, the run's `mailbox/`."""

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
        check_server("proposer", self.url, "http://localhost:8080/v1", self.key_variable)
        return self


class SearchConfig(BaseConfig):
    COMMAND: ClassVar = "etude discover"
    PATHS: ClassVar = ("task.use", "search.programs")
    MAY_CHANGE: ClassVar = (
        *BaseConfig.MAY_CHANGE,
        # Who proposes, when the search ends, and how its winner is chosen.
        *("proposer", "search.tune", "search.iterations", "search.target"),
        *("search.finalists", "search.final_seeds", "search.controllers"),
        # What the machine allows.
        *("search.compile_seconds", "search.program_seconds", "task.processes"),
        *("search.workers", "search.in_flight", "search.worker_gpus", "search.ray"),
    )

    task: Task = Task()
    search: Search = Search()
    ppo: Ppo = Ppo()
    proposer: Proposer = Proposer()
