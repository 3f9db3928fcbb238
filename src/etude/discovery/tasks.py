"""A simulator, a test of success, and a sentence about what is wanted."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from etude.errors import EtudeError, suggestion

# The PPO steps of the paper's short and full runs. The robots' runs were on thousands of simulations at once.
PAPER_BUDGETS = {
    "grid-easy": (500_000, 1_000_000),
    "grid-medium": (1_000_000, 2_000_000),
    "grid-hard": (3_000_000, 5_000_000),
    "panda": (0, 15_000_000),
    "go1": (6_000_000, 30_000_000),
}


@dataclass(frozen=True, kw_only=True, eq=False)
class Task:
    description: str
    success: Callable[[Any], Any]
    """Of a state. The episode succeeds, and ends, as soon as this holds."""
    judge_at_end: bool = False
    """Ask `success` only of an episode's last state."""
    hidden: Sequence[str] = ()
    """Fields of the state that programs are not shown."""
    measures: Mapping[str, Callable[[Any], Any]] = field(default_factory=dict)
    """Other figures of a state, reported as means over an episode's `max_steps`."""
    shifted: "Task | None" = None
    """A variant with the same fields, on which the winner's policy is tried too."""
    draw: Callable[[Any], Any] | None = None
    """From a state to an RGB image."""


@dataclass(frozen=True, kw_only=True, eq=False)
class JaxTask(Task):
    reset: Callable[[Any], Any]
    """From a key to a state, which is any pytree."""
    step: Callable[..., Any]
    """From a state, an action and, if it takes one, a key, to the next state."""
    actions: int | tuple[Any, Any]
    """How many there are, or the lowest and the highest vector."""
    max_steps: int
    failure: Callable[[Any], Any] | None = None
    """Of a state. It ends the episode without success."""


@dataclass(frozen=True, kw_only=True, eq=False)
class GymTask(Task):
    env: str | Callable[[], Any]
    """A Gymnasium id, or a function that makes one environment. The state has its `observation`, and `step`."""
    max_steps: int | None = None
    """By default, the environment's own limit."""
    state: Callable[[Any], Mapping[str, Any]] | None = None
    """From the environment to more fields of the state."""


def bundled_task(name: str) -> JaxTask:
    """One of the recipes' tasks. The robots' `reset` and `step` use MJX."""
    if name not in PAPER_BUDGETS:
        raise EtudeError(
            f"Unknown task '{name}'.{suggestion(name, PAPER_BUDGETS)} Use {', '.join(map(repr, PAPER_BUDGETS))}, "
            "or 'file.py:name' for a JaxTask or GymTask of your own."
        )
    from etude.discovery.simulators import bundled

    return bundled.make(name)
