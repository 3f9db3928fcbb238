"""A simulator, a test of success, and a sentence about what is wanted."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from etude.utils import plugins


@dataclass(frozen=True, kw_only=True, eq=False)
class Task:
    description: str
    success: Callable[[Any], Any]
    """A test of a state. The episode succeeds, and ends, as soon as this holds."""
    judge_at_end: bool = False
    """Ask `success` only of an episode's last state."""
    hidden: Sequence[str] = ()
    """Fields of the state that programs are not shown."""
    privileged: Sequence[str] = ()
    """Fields that a reward may read and an observation may not, such as those that a real robot lacks."""
    measures: Mapping[str, Callable[[Any], Any]] = field(default_factory=dict)
    """Other figures of a state, reported as means over an episode's `max_steps`."""
    conditions: Sequence["Task"] = ()
    """Variants with the same fields. Training and selection use the task and these in equal shares."""
    shifted: "Task | None" = None
    """A variant with the same fields, which the search never sees, and on which the winner's policy is tried too."""
    draw: Callable[[Any], Any] | None = None
    """A function from a state to an RGB image."""


@dataclass(frozen=True, kw_only=True, eq=False)
class JaxTask(Task):
    reset: Callable[[Any], Any]
    """A function from a key to a state, which is any pytree."""
    step: Callable[..., Any]
    """A function from a state, an action and, if it takes one, a key, to the next state."""
    actions: int | tuple[Any, Any]
    """The number of discrete actions, or the lowest and the highest vector of continuous ones."""
    max_steps: int
    failure: Callable[[Any], Any] | None = None
    """A test of a state, which ends the episode without success."""


@dataclass(frozen=True, kw_only=True, eq=False)
class GymTask(Task):
    env: str | Callable[[], Any]
    """A Gymnasium id, or a function that makes one environment. The state has its `observation`, and `step`."""
    max_steps: int | None = None
    """By default, the environment's own limit."""
    state: Callable[[Any], Mapping[str, Any]] | None = None
    """A function from the environment to more fields of the state."""


def load_task(task: Any) -> Any:
    """The task that is given as itself, as a function that makes it, or as the 'file.py:name' of either."""
    task = plugins.load(task, "task", {}, "task") if isinstance(task, str) else task
    return task() if callable(task) else task
