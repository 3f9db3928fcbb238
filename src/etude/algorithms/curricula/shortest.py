"""Shortest prompts first: the cheap rule that a learned curriculum has to beat."""

from collections.abc import Sequence

import numpy as np

from etude.algorithms.curricula.selection import draw_candidates
from etude.protocols import Curriculum
from etude.types import Group, Problem, State, Update
from etude.utils.seeds import derive_seed


class Shortest(Curriculum):
    """Draws evenly from the shortest of its candidates. Their share grows until, after `ramp_steps`, it is all."""

    def __init__(self, bank: Sequence[Problem], candidates: int, ramp_steps: int, seed: int) -> None:
        self._bank = bank
        self._candidates = candidates
        self._ramp_steps = ramp_steps
        self._seed = seed
        self._steps = self._draws = 0

    def draw(self, count: int) -> list[Problem]:
        rng = np.random.default_rng(derive_seed(self._seed, "shortest", self._draws))
        self._draws += 1
        places = rng.permutation(draw_candidates(len(self._bank), self._candidates, count, rng))
        ordered = sorted((self._bank[place] for place in places), key=lambda problem: len(problem.text))
        pool = count + round((len(ordered) - count) * min(1, self._steps / self._ramp_steps))
        return [ordered[place] for place in rng.choice(pool, count, replace=False)]

    def observe(self, groups: Sequence[Group], update: Update) -> None:
        self._steps += 1

    def state(self) -> State:
        return {"steps": self._steps, "draws": self._draws}

    def restore(self, state: State) -> None:
        self._steps, self._draws = state["steps"], state["draws"]
