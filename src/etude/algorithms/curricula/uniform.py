"""Every problem once, in a new order on each pass."""

from collections.abc import Sequence

import numpy as np

from etude.protocols import Curriculum
from etude.types import Problem, State
from etude.utils.seeds import derive_seed


class Uniform(Curriculum):
    def __init__(self, bank: Sequence[Problem], seed: int) -> None:
        self._bank = bank
        self._seed = seed
        self.restore({"passes": 0, "position": 0})

    def draw(self, count: int) -> list[Problem]:
        drawn = []
        for _ in range(count):
            if self._position == len(self._bank):
                self.restore({"passes": self._passes + 1, "position": 0})
            drawn.append(self._bank[self._order[self._position]])
            self._position += 1
        return drawn

    def state(self) -> State:
        return {"passes": self._passes, "position": self._position}

    def restore(self, state: State) -> None:
        self._passes: int = state["passes"]
        self._position: int = state["position"]
        rng = np.random.default_rng(derive_seed(self._seed, "order", self._passes))
        self._order = rng.permutation(len(self._bank))
