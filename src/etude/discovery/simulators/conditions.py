"""Several variants of a task as one simulator. The worlds take turns, so each policy's share has all the variants."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from etude.discovery.simulators.worlds import Array, Fields, Simulator, Step
from etude.utils.seeds import derive_seed


class Conditions:
    def __init__(self, simulators: Sequence[Simulator]) -> None:
        self._simulators = simulators
        self.actions, self.max_steps = simulators[0].actions, simulators[0].max_steps

    def open(self, count: int, seed: int) -> "MixedWorlds":
        return MixedWorlds(self._simulators[:count], count, seed)


class MixedWorlds:
    def __init__(self, simulators: Sequence[Simulator], count: int, seed: int) -> None:
        self._places = [np.arange(first, count, len(simulators)) for first in range(len(simulators))]
        self._order = np.concatenate(self._places).argsort()
        self._parts = [
            simulator.open(len(places), derive_seed(seed, "condition", int(places[0])))
            for simulator, places in zip(simulators, self._places, strict=True)
        ]

    def _joined(self, parts: list[Any]) -> Any:
        return jax.tree.map(lambda *arrays: np.concatenate(arrays)[self._order], *parts)

    def reset(self) -> Fields:
        return dict(self._joined([part.reset() for part in self._parts]))

    def step(self, actions: Array) -> Step:
        steps = [part.step(actions[places]) for part, places in zip(self._parts, self._places, strict=True)]
        return Step(**self._joined([vars(step) for step in steps]))
