"""The five classes that a user may replace. docs/extending.md has an example of each.

In each step the `Curriculum` draws problems. The policy plays a group of episodes on each, in an `Env`, and the
`Allocator` decides which of them are finished. The `Objective` turns their rewards into a loss, the curriculum is shown
how they went, and each `Callback` hears of it. `types.py` describes what they are given.

Give a class or an object to `etude.train`, or name a class in settings, as in `curriculum=mine.py:Retry`, with its
constructor's arguments under `curriculum.args`. Subclassing is optional: a method that a class lacks comes from here.
"""

import copy
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import PIL.Image

from etude.errors import EtudeError
from etude.types import ACTOR, Group, Messages, Problem, Row, Sample, State, Suspect, Update

if TYPE_CHECKING:
    from torch import Tensor

    from etude.config import Config

Prompt = str | Messages
Observation = str | PIL.Image.Image | list[Any]
"""What an environment shows: text, an image, a list of texts and images, or messages that may have image parts."""
LogProbs = Callable[[Sequence[Sample]], list[list[float]]]
"""A model's log-probability for each trained token of each sample."""


@dataclass(frozen=True)
class Run:
    """What a component's `setup` is given."""

    config: "Config"
    """The run's settings, as in `config.rollout.problems`."""
    problems: Sequence[Problem]
    """The training data, in the same order when a run resumes, so a state may hold their places."""
    load_teacher: Callable[[Any], LogProbs] | None = None
    """For an objective: opens a frozen model that has the policy's vocabulary, from a name, a folder or an object."""
    curriculum: Any = None
    objective: Any = None
    """For an allocator: the run's curriculum and objective."""

    @property
    def seed(self) -> int:
        return self.config.seed


class Component:
    """What curricula, allocators, objectives and callbacks have in common."""

    def setup(self, run: Run) -> None:
        """Called once, before any other method. In a resumed run, `restore` follows it."""

    @cached_property
    def metrics(self) -> dict[str, float]:
        """Numbers for the step's row of metrics.jsonl. Assign a dict, with names like 'curriculum/NAME'."""
        return {}

    def state(self) -> State:
        """What a checkpoint must hold, by name: tensors, NumPy arrays, and whatever JSON can store.

        It is called after every step. For an exact resume, keep any generator's state here, or seed one from a count.
        """
        return {}

    def restore(self, state: State) -> None:
        """Take up a `state()`. By default each entry becomes the attribute of that name."""
        for name, value in state.items():
            if isinstance(value, dict) and isinstance(present := getattr(self, name, None), defaultdict | Counter):
                present.clear()
                present.update(value)
            else:
                setattr(self, name, value)


class Reply(str):
    """The text that a model wrote."""

    truncated = False
    """Whether it was cut off at the limit on tokens."""
    tool_calls: Sequence[Any] = ()
    """The calls that it makes, each with a `name` and `arguments`, if the run offers tools."""


@dataclass(frozen=True)
class Step:
    """An environment's answer to a reply. Unless it is `done`, it needs an `observation` or a `prompt`."""

    reward: float = 0.0
    observation: Observation | None = None
    """Text, images or messages that continue the conversation."""
    prompt: Observation | Callable[[], Observation] | None = None
    """Starts a new conversation. A function is called only if the episode goes on from this step."""
    done: bool = False
    success: bool | None = None
    """Whether the problem is solved, if the episode should end here. Accuracy counts the last step's.

    None says nothing, which is a loss in an environment that reports its wins.
    """
    details: Row = field(default_factory=dict)
    """Kept with the rollout. Numbers are logged as `reward/NAME`."""


class Env:
    """One episode: what each role sees next, and what it is paid. `reset`, `step` and `close` may be async.

    Each episode has its own instance. The runner knows only this class, and `envs/adapters/` wraps other styles in it.
    """

    roles: Sequence[str] = (ACTOR,)
    """The roles, in the order in which they move. Several roles need `team.use`."""

    def reset(self, problem: Problem) -> Any:
        """Begin, and return the first prompt, which may hold images. None stands for the problem's own."""

    def step(self, reply: Reply) -> Any:
        """Return the `Step` that answers the reply."""
        raise NotImplementedError

    def fork(self) -> Self:
        """An independent copy, in which AT-GRPO tries one of a move's candidates."""
        try:
            return copy.deepcopy(self)
        except TypeError as error:
            raise EtudeError(f"{type(self).__name__} cannot be copied ({error}). Give it a `fork` method.") from error

    def total_reward(self, steps: Sequence[Step]) -> float:
        """What a whole episode earns."""
        return sum(step.reward for step in steps)

    def close(self) -> Any:
        """Release what it holds. It is called by the end of its batch, however that ends."""


class Curriculum(Component):
    """Chooses which problems to train on. Only `draw` is required, and evaluation never calls it.

    Where the training data's sets have weights, each set gets a copy, whose `run.problems` are that set's.
    """

    reward_variances: Callable[[Sequence[Problem]], Any] | None = None
    """Optional: gives each problem's expected variance of reward, in any unit. `allocation=auto` then skips some of the
    groups that would be flat."""

    def draw(self, count: int) -> list[Problem]:
        """Return exactly `count` of the objects in `run.problems`. One that is repeated gets a group for each time.

        A step draws `rollout.problems`, and again if its allocator asks for more. With `engine.queue_depth`, later
        steps draw before this one is observed.
        """
        raise NotImplementedError

    def observe(self, groups: Sequence[Group], update: Update) -> None:
        """Called after each step's update, with that step's groups in the order of their draws.

        A group's `problem` is the object that was drawn, and can be a dict's key. Its `rewards` are empty if the
        allocator skipped it or its episodes failed. Under AT-GRPO a problem has a group for each move.
        """

    def suspects(self) -> Iterable[Suspect]:
        """Optional: the problems that it now takes to be broken, for the report. It is asked at each checkpoint."""
        return ()


class Allocator(Component):
    """Gives each rollout its probability of being finished. Etude samples from these, and weights the result."""

    prefix: int | None = None
    """How many of each rollout's tokens to sample before asking. At 0 only the prompt has run, and at None nothing."""
    oversampling = 1
    """Open so many times `rollout.group` rollouts in each group."""

    def probabilities(self, groups: Sequence[Group]) -> Any:
        """Return a probability for each group, or a list for each with one for each rollout. None finishes them all.

        Each must be above 0, except that with no `prefix` to go by, a 0 in a list takes that rollout out of its group.
        """

    def observe(self, groups: Sequence[Group]) -> None:
        """Called with the very list that `probabilities` was given, once its finished rollouts are scored."""

    def more_problems(self, groups: Sequence[Group]) -> int:
        """How many problems to add to the batch, given its groups so far. It may set their `dropped`."""
        return 0


@dataclass(frozen=True)
class Tokens:
    """The trained tokens of some rollouts, end to end. Each tensor but `lengths` has a value for each token."""

    logprobs: "Tensor"
    """The log-probabilities under the present weights. Only these carry a gradient."""
    old_logprobs: "Tensor"
    """The log-probabilities under the weights that the batch began with."""
    advantages: "Tensor"
    rollout: "Tensor"
    """The index of the token's rollout."""
    lengths: "Tensor"
    """The number of tokens of each rollout."""
    metrics: dict[str, "Tensor"] = field(default_factory=dict)
    """A tensor put here is summed over the batch, and logged as a mean for each token."""
    sampler_logprobs: "Tensor | None" = None
    """The log-probabilities that the engine gave while sampling."""
    importance: "Tensor | None" = None
    """With engine.correction=token, the weights that the gradient of `logprobs` already has."""

    @property
    def ratio(self) -> "Tensor":
        """Each token's probability now, over its old one."""
        return ratio_of(self.logprobs - self.old_logprobs)

    def sums(self, values: "Tensor") -> "Tensor":
        """From a value for each token, the sum for each rollout."""
        return values.new_zeros(len(self.lengths)).index_add(0, self.rollout, values)


# exp() of a log-ratio past this is no longer a useful weight, and soon overflows.
MAX_LOG_RATIO = 20.0


def ratio_of(log_ratio: "Tensor") -> "Tensor":
    return log_ratio.clamp(max=MAX_LOG_RATIO).exp()


Average = Literal["sequence-sum", "sequence-mean", "token-mean", "fixed-length"]


class Objective(Component):
    """Turns rewards into advantages, and advantages into a loss."""

    average: Average = "token-mean"
    """What the sum of the tokens' losses is divided by. docs/architecture.md has the four choices."""
    unbiased = False
    """Whether `advantages` uses the rollouts' inclusion weights, so that leaving some unfinished adds no bias."""
    needs_rewards = True
    """False if it teaches even where a group's rewards are equal."""

    def begin_batch(self, groups: Sequence[Group]) -> None:
        """Called with all of a batch's groups, before `advantages` is asked about each."""

    def advantages(self, group: Group) -> Sequence[float]:
        """Return an advantage for each rollout in `group.scored`, of which there are at least two."""
        mean = sum(group.rewards) / len(group.rewards)
        return [reward - mean for reward in group.rewards]

    def token_advantages(self, samples: Sequence[Sample]) -> Sequence[Sequence[float]] | None:
        """Optional: for each sample, an advantage for each trained token, in place of its one `advantage`."""
        return None

    def weigh_samples(self, groups: Sequence[Group], samples: list[Sample]) -> list[Sample]:
        """Optional: the batch's samples as they are to be learned from, with a copy in place of any that changes."""
        return samples

    def loss(self, tokens: Tokens) -> "Tensor":
        """Return each token's loss. Etude sums these, and divides as `average` says."""
        return -tokens.ratio * tokens.advantages


class Callback(Component):
    """Hears of a run's progress, and may add to its metrics or end it."""

    def on_batch(self, groups: Sequence[Group]) -> None:
        """Called with each step's scored groups, before its update."""

    def rate_share(self) -> float:
        """What the coming update's learning rate is multiplied by."""
        return 1.0

    def wants_evaluation(self, metrics: Row) -> bool | None:
        """Asked after each step, with its row so far. A true result has it evaluated, whatever `eval.every` is."""

    def wants_checkpoint(self) -> bool | None:
        """Asked once each step's row is written. A true result has it saved, whatever `checkpoint.every` is."""

    def on_step(self, metrics: Row) -> bool | None:
        """Called after each step and any evaluation. What it adds to the row is logged. A true result ends the run."""

    def on_log(self, metrics: Row) -> None:
        """Called with each row as it was written to metrics.jsonl, step 0's included."""

    def on_evaluation(self, metrics: Row) -> None:
        """Called with each written row that holds an evaluation."""

    def on_checkpoint(self, step: int, folder: Path) -> None:
        """Called after a checkpoint has been written, and before the next update."""

    def on_end(self, model: Path) -> None:
        """Called after the last step, once the model has been written."""

    def close(self) -> None:
        """Called however the run ends."""
