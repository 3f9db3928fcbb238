"""What training needs of any simulator."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from etude.errors import EtudeError, brief
from etude.utils import plugins

Array = NDArray[Any]
Fields = dict[str, Array]
"""A state's arrays by dotted name, with a first axis over worlds."""

MAX_COMBINATIONS = 1024


@dataclass(frozen=True)
class Actions:
    size: int
    low: Array | None = None
    high: Array | None = None
    start: int | tuple[int, ...] = 0
    """The lowest discrete action. A policy's choices count from 0 all the same."""
    counts: tuple[int, ...] = ()
    """For a vector of discrete actions, how many values each entry has. A policy chooses among all combinations."""

    @property
    def discrete(self) -> bool:
        return self.low is None

    @property
    def form(self) -> tuple[np.dtype[Any], tuple[int, ...]]:
        """The type and shape of one of the simulator's actions."""
        return (np.dtype(np.int32), np.shape(self.start)) if self.discrete else (np.dtype(np.float32), (self.size,))

    @classmethod
    def combinations(cls, counts: Array, start: Array) -> "Actions":
        if counts.ndim != 1 or (size := math.prod(counts.tolist())) > MAX_COMBINATIONS:
            raise EtudeError(f"MultiDiscrete actions must be a vector, with at most {MAX_COMBINATIONS:,} combinations.")
        return cls(size, start=tuple(start.tolist()), counts=tuple(counts.tolist()))

    @classmethod
    def between(cls, low: Any, high: Any) -> "Actions":
        low, high = (np.array(end, np.float32, ndmin=1) for end in np.broadcast_arrays(low, high))
        if low.ndim != 1 or not (np.isfinite([low, high]).all() and (low < high).all()):
            raise EtudeError("A task's continuous actions must be a vector, with finite bounds, low below high.")
        return cls(len(low), low, high)

    def taken(self, chosen: Array) -> Array:
        """The simulator's actions for a policy's choices. Continuous choices are scaled from [-1, 1] to the bounds."""
        if self.low is None or self.high is None:
            steps = np.stack(np.unravel_index(chosen.astype(int), self.counts), -1) if self.counts else chosen
            return np.asarray(steps + self.start, np.int32)
        return np.asarray(self.low + (chosen.clip(-1, 1) + 1) * (self.high - self.low) / 2, np.float32)

    def random(self, rng: np.random.Generator, count: int) -> Array:
        return rng.integers(self.size, size=count) if self.discrete else rng.uniform(-1, 1, (count, self.size))


@dataclass(frozen=True)
class Step:
    after: Fields
    current: Fields
    """The states to act on next: `after`, except where an episode has ended and the next has begun."""
    ended: Array
    timed_out: Array
    """Whether each episode ended only because its steps ran out."""
    success: Array
    measures: dict[str, Array]
    own_rewards: Array | None = None
    terminated: Array | None = None
    """A Gymnasium environment's own flag. No program gets it."""


class Worlds(Protocol):
    def reset(self) -> Fields: ...

    def step(self, actions: Array) -> Step: ...


class Simulator(Protocol):
    actions: Actions
    max_steps: int

    def open(self, count: int, seed: int) -> Worlds: ...


@contextmanager
def blamed_on_the_task() -> Iterator[None]:
    try:
        yield
    except (EtudeError, MemoryError, ImportError):
        raise
    except (Exception, SystemExit) as error:
        raise EtudeError(f"The task's code failed with {brief(error)}{plugins.where(error)}.") from error


def single(xp: Any, value: Any, what: str, kinds: str) -> Any:
    """What one of the task's functions returned, if it is one value of one of these NumPy `kinds`."""
    array = np.asarray(value) if value is None or isinstance(value, str | dict) else xp.asarray(value)
    if array.size != 1 or array.dtype.kind not in kinds:
        found = "None" if value is None else f"{array.dtype} of shape {array.shape}"
        raise EtudeError(
            f"The task's {what} must return {'one number' if 'f' in kinds else 'true or false'}, not {found}."
        )
    return array.reshape(())


def endings(passes: Any, fails: Any, last: Any, judge_at_end: bool) -> tuple[Any, Any, Any]:
    """Whether an episode has ended, has timed out, and has succeeded."""
    if judge_at_end:
        return last | fails, last & ~fails, passes & last & ~fails
    return passes | fails | last, last & ~(passes | fails), passes & ~fails
