"""The default: PCL's rule, once even draws have shown that it is needed. The allocator reads its predictions too."""

from collections.abc import Sequence

import numpy as np

from etude.curricula.networks import Network
from etude.curricula.pcl import Pcl, outcomes
from etude.curricula.selection import Floats
from etude.curricula.uniform import Uniform
from etude.seeds import derive_seed
from etude.types import Group, Problem, State, Update

# It starts choosing once this share of recent groups had equal rewards.
FLAT_ENOUGH = 0.2
# Under this skill, it tells the allocator nothing.
POOR_SKILL = 0.1
# The share of its records that it keeps at each step.
RECALL = 0.9


class Guided(Pcl):
    def __init__(
        self,
        bank: Sequence[Problem],
        network: Network,
        candidates: int,
        warmup_steps: int,
        epochs: int,
        seed: int,
        floor: float,
    ) -> None:
        """`floor` is the share of each batch that is drawn evenly, so that no mistaken prediction lasts."""
        super().__init__(bank, network, candidates, warmup_steps, epochs, seed)
        self._even = Uniform(bank, seed)
        self._floor = floor
        self._chooses = False
        self._record = np.zeros(5)
        """Recent sums over groups: of 1, flatness, the mean reward, its square, and its prediction's squared error."""

    def draw(self, count: int) -> list[Problem]:
        chosen: list[Problem] = []
        if self._chooses:
            rng = np.random.default_rng(derive_seed(self._seed, "floor", self._draws))
            chosen = super().draw(count - int(self._floor * count + rng.random()))
        self.metrics = {"curriculum/chosen": len(chosen) / count}
        return chosen + self._even.draw(count - len(chosen))

    def variances(self, texts: Sequence[str]) -> Floats:
        """Of each problem's reward, in any unit. They are all equal unless it has shown some skill."""
        if not self._chooses or self._skill() < POOR_SKILL:
            return np.ones(len(texts))
        means = self._means(texts)
        return means * (1 - means) + 1e-8

    def observe(self, groups: Sequence[Group], update: Update) -> None:
        seen = outcomes(groups)
        if judged := [own for own in seen if len(own.rewards) > 1]:
            means = np.array([own.mean for own in judged])
            flat = [min(own.rewards) == max(own.rewards) for own in judged]
            low, high = self._seen or (0.0, 0.0)
            errors = low + (high - low) * self._means([own.group.problem.text for own in judged]) - means
            terms = np.array([np.ones(len(judged)), flat, means, means**2, errors**2])
            self._record = RECALL * self._record + terms @ [own.group.weight for own in judged]
        self._learn(seen)
        needed = self._record[1] > FLAT_ENOUGH * self._record[0]
        self._chooses |= bool(needed) and self._steps >= self._warmup_steps and self._candidates > len(groups)
        self.metrics["predictor/skill"] = self._skill()

    def _means(self, texts: Sequence[str]) -> Floats:
        """From 0 for the lowest reward so far, to 1 for the highest."""
        return self._network.scores(texts).double().sigmoid().numpy()

    def _skill(self) -> float:
        """The share of the variance of groups' mean rewards that it foresaw."""
        count, _, total, squares, errors = self._record.tolist()
        spread = squares - total**2 / count if count else 0.0
        return float(1 - errors / spread) if spread > 1e-9 * squares else 0.0

    def state(self) -> State:
        return super().state() | self._even.state() | {"chooses": self._chooses, "record": self._record.tolist()}

    def restore(self, state: State) -> None:
        super().restore(state)
        self._even.restore(state)
        self._chooses, self._record = state["chooses"], np.array(state["record"])
