"""A kind of environment, as the runner needs to know it, and the checks on what one returns."""

import inspect
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from etude.errors import EtudeError
from etude.protocols import Env, Prompt, Step
from etude.rewards.types import MAX_REWARD
from etude.types import ACTOR, Problem, Row
from etude.utils import plugins

Resets = Literal["together", "seeded by episode", "seeded by group"]


class HoldsSession(Env):
    """An environment that others may be waiting for, so it is closed as soon as its episode ends."""

    async def close(self) -> None:
        """It is called again when the batch ends."""


class Invalid(Step):
    """The answer to a reply that was no action, so that the environment neither moved on nor paid for it."""


@dataclass
class Traits:
    """What an environment's episodes have shown of it so far."""

    reports_success: bool = False
    """Whether any step has said so, either way."""
    resets: Resets = "together"
    """Side by side, or in turn with the global generators seeded."""


@dataclass(frozen=True)
class EnvSpec:
    name: str
    make: Callable[..., Any]
    """Gives each episode its own instance."""
    max_moves: int
    roles: Sequence[str] = (ACTOR,)
    seconds: float | None = None
    """The limit on each call."""
    is_team: bool = False
    """Each move then has a prompt of its own, and is labelled with its turn and role."""
    code: Any = None
    """A user's class or object, so that messages can name its file and line."""
    max_failures: float | None = None
    """The share of episodes that may fail, and be left out. None stops the run at the first."""
    is_agent: bool = False
    """`make` then gives a session, whose agent asks for replies."""
    graded: Callable[[Any, Problem, Prompt], Problem] | None = None
    """From an episode's environment, problem and first prompt, the problem that reward functions get."""
    is_async: bool = False
    """Whether its resets wait side by side, so that making them take turns has a cost."""
    max_open: int | None = None
    """The most episodes of a batch that may be open at once. A larger batch is played in waves of whole groups."""
    section: str = "environment"
    """The section of the settings that holds its limits, for messages."""
    score_groups: Callable[[list[list[Any]]], list[list[Step]]] | None = None
    """From the environments of each group's finished episodes, their last steps, if those depend on each other."""
    traits: Traits = field(default_factory=Traits)
    """Those that training has found."""
    tools_of: Callable[[Problem], list[Row]] | None = None
    """The tools' schemas, where each problem chooses its environment. `make` then takes the problem."""

    def make_for(self, problem: Problem) -> Any:
        return self.make(problem) if self.tools_of else self.make()

    def place_of(self, method: str) -> str:
        return f"{self.name}.{method}" if self.code is None else plugins.place_of(self.code, method)


def checked_prompt(prompt: Any, source: str, place: str, role: str = ACTOR) -> Prompt:
    messages = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]
    if not prompt or not all(
        isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))
        for message in messages
    ):
        whom = "" if role == ACTOR else f" for the role '{role}'"
        raise EtudeError(
            f"{source} returned {prompt!r:.80}{whom} on {place}. It must give text, or a list of messages with a "
            "'role' and a 'content'."
        )
    checked: Prompt = prompt
    return checked


def as_reward(value: Any) -> float | None:
    """None if it is not a number that a reward may be."""
    value = value.item() if hasattr(value, "item") and not getattr(value, "ndim", 0) else value
    return float(value) if isinstance(value, numbers.Real) and abs(float(value)) <= MAX_REWARD else None


def as_success(value: Any) -> bool | None:
    """None says nothing. A share under 1 is not success."""
    share = as_reward(value)
    return None if value is None else bool(value) if share is None else share >= 1


def checked_step(step: Any, spec: EnvSpec, place: str) -> Step:
    source = spec.place_of("step")
    if not isinstance(step, Step):
        raise EtudeError(f"{source} returned {step!r:.80} on {place}. It must return an etude.Step.")
    if (reward := as_reward(step.reward)) is None:
        raise EtudeError(
            f"{source} gave reward={step.reward!r:.40} on {place}. It must be a finite number, within ±{MAX_REWARD:g}."
        )
    if not step.done and step.prompt is None:
        if step.observation is None or spec.is_team:
            needs = "a `prompt` for the next role" if spec.is_team else "an `observation` or a `prompt`"
            raise EtudeError(f"{source} gave a Step on {place} that is not `done`, so it needs {needs}.")
        checked_prompt(step.observation, f"{source}, as its observation,", place)
    success = as_success(step.success)
    return step if reward is step.reward and success is step.success else replace(step, reward=reward, success=success)


def has_async(kind: type, *methods: str) -> bool:
    return any(inspect.iscoroutinefunction(getattr(kind, name, None)) for name in methods)


def overdue(name: str, seconds: float | None, place: str) -> EtudeError:
    return EtudeError(
        f"{name} gave no answer within {seconds:g} seconds on {place}. If it needs longer, raise reward.timeout."
    )
