"""A run's environment as the runner knows it, whichever style it was written in."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from etude.images import ImageLoader
from etude.protocols import Env, Prompt, Step
from etude.types import ACTOR, Problem, Row
from etude.utils import plugins

Kind = Literal["environment", "team", "agent"]
Resets = Literal["together", "seeded by episode", "seeded by group"]


class HoldsSession(Env):
    """An async environment that others may be waiting for. It is closed when its episode ends, and with its batch."""


class Invalid(Step):
    """The answer to a reply that was no action, so that the environment neither moved on nor paid for it."""


@dataclass
class Traits:
    """What an environment's episodes have shown of it so far."""

    reports_success: bool = False
    """Whether any step has said that it was a success, or that it was not."""
    resets: Resets = "together"
    """Whether its resets run side by side, or in turn with the global generators seeded."""


@dataclass(frozen=True)
class EnvSpec:
    """How to make an episode's environment, and the limits on playing it."""

    name: str
    make: Callable[[Problem], Any]
    """Makes an `Env` for one episode of a problem. For an agent, it makes a `Session`."""
    max_moves: int
    """The most replies in an episode."""
    roles: Sequence[str] = (ACTOR,)
    kind: Kind = "environment"
    """Chooses the class of episode: a team's moves each have their own prompt, and an agent asks for its replies."""
    pays: bool = True
    """False if only the run's reward functions score an episode. Otherwise they add to what the environment pays."""
    needs_prompts: bool = True
    """Whether each row of the data must have a prompt."""
    seconds: float | None = None
    """The time limit on each call."""
    is_async: bool = False
    """Whether its resets wait side by side, so that making them take turns has a cost."""
    max_failures: float | None = None
    """The share of episodes that may fail, and be left out. None stops the run at the first."""
    max_open: int | None = None
    """The most episodes of a batch that may be open at once. A larger batch is played in waves of whole groups."""
    section: str = "environment"
    """The section of the settings that holds its limits, for messages."""
    code: Any = None
    """The user's class or object, so that messages can name its file and line."""
    tools_of: Callable[[Problem], list[Row]] | None = None
    """Gives a problem's tool schemas, where problems have different tools."""
    graded: Callable[[Any, Problem, Prompt], Problem] | None = None
    """Gives the problem that reward functions get, from an episode's environment, problem and first prompt."""
    score_groups: Callable[[list[list[Any]]], list[list[Step]]] | None = None
    """Gives the last steps of each group's episodes from their environments, where the scores depend on each other."""
    loader: ImageLoader = field(default_factory=lambda: ImageLoader(Path()))
    """Reads the images that the environment returns."""
    traits: Traits = field(default_factory=Traits)
    """The traits that training has found."""

    def place_of(self, method: str) -> str:
        return f"{self.name}.{method}" if self.code is None else plugins.place_of(self.code, method)
