"""A Gymnasium task's own observation and reward, as an interface to measure the winner against."""

from typing import Any

import gymnasium
import numpy as np

from etude.discovery.arena import Arena
from etude.discovery.programs import MAX_OBSERVATION, Rejected
from etude.discovery.simulators.worlds import Array, Fields, Step


def _spaces(space: Any, name: str) -> dict[str, Any]:
    """The leaves of an observation's space, by the names of the state's fields."""
    if not isinstance(space, gymnasium.spaces.Dict | gymnasium.spaces.Tuple):
        return {name: space}
    parts = space.items() if isinstance(space, gymnasium.spaces.Dict) else enumerate(space)
    return {path: leaf for key, part in parts for path, leaf in _spaces(part, f"{name}.{key}").items()}


class OwnInterface:
    """The environment's own interface. It raises Rejected for too many entries, or any that is not finite."""

    def __init__(self, arena: Arena) -> None:
        self._spaces = _spaces(arena.own_space, "observation")
        self.terms: list[str] = []
        try:
            self.size = sum(map(gymnasium.spaces.flatdim, self._spaces.values()))
            if self.size <= MAX_OBSERVATION:
                self.size = self.begin(arena.open(1, 0).reset()).shape[1]
        except (ValueError, TypeError, KeyError, NotImplementedError):
            raise Rejected("Its observation is not made of numbers, as its observation_space describes them.") from None
        if self.size > MAX_OBSERVATION:
            raise Rejected(f"Its observation has {self.size:,} entries, and a policy takes {MAX_OBSERVATION}.")

    def begin(self, first: Fields) -> Array:
        parts = [
            first[name][:, None] == space.start + np.arange(space.n)
            if isinstance(space, gymnasium.spaces.Discrete)
            else first[name].reshape(len(first[name]), -1)
            for name, space in self._spaces.items()
        ]
        return np.concatenate([part.astype(np.float32) for part in parts], 1)

    def advance(self, actions: Array, step: Step) -> tuple[Array, Array]:
        assert step.own_rewards is not None
        observations = self.begin(step.current)
        if not (np.isfinite(step.own_rewards).all() and np.isfinite(observations).all()):
            raise Rejected("Its reward or its observation is not a finite number.")
        return observations, step.own_rewards[:, None].astype(np.float32)

    def is_cut_short(self, step: Step) -> Array:
        """Whether the environment itself would have gone on. Success ends an episode only for the search."""
        assert step.terminated is not None
        return np.asarray(step.ended & ~step.terminated)
