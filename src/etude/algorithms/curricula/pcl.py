"""PCL (arXiv 2510.01135): predict each candidate's mean reward from its text, and take the most middling."""

from collections.abc import Sequence

import numpy as np

from etude.algorithms.curricula.networks import Network
from etude.algorithms.curricula.selection import draw_candidates
from etude.algorithms.curricula.success import SuccessPredictor
from etude.protocols import Curriculum
from etude.types import Group, Problem, State, Update
from etude.utils.seeds import derive_seed


class Pcl(Curriculum):
    def __init__(
        self, bank: Sequence[Problem], network: Network, candidates: int, warmup_steps: int, epochs: int, seed: int
    ) -> None:
        self._bank = bank
        self._success = SuccessPredictor(network, epochs)
        self._candidates = candidates
        self._warmup_steps = warmup_steps
        self._seed = seed
        self._steps = self._draws = 0

    def draw(self, count: int) -> list[Problem]:
        rng = np.random.default_rng(derive_seed(self._seed, "pcl", self._draws))
        self._draws += 1
        places = rng.permutation(draw_candidates(len(self._bank), self._candidates, count, rng))
        candidates = [self._bank[place] for place in places]
        if self._steps < self._warmup_steps:
            return candidates[:count]
        order = self._success.logits([problem.text for problem in candidates]).abs().argsort(stable=True)
        return [candidates[place] for place in order[:count]]

    def observe(self, groups: Sequence[Group], update: Update) -> None:
        self._steps += 1
        self._success.observe(groups)

    def state(self) -> State:
        return self._success.state() | {"steps": self._steps, "draws": self._draws}

    def restore(self, state: State) -> None:
        self._success.restore(state)
        self._steps, self._draws = state["steps"], state["draws"]
