"""PCL (arXiv 2510.01135): predict each candidate's mean reward from its text, and take the most middling."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from etude.curricula.networks import Network
from etude.curricula.selection import draw_candidates
from etude.seeds import derive_seed
from etude.types import Group, Problem, State, Update


class Outcome(NamedTuple):
    group: Group
    rewards: tuple[float, ...]
    mean: float


def outcomes(groups: Sequence[Group]) -> list[Outcome]:
    """Of the groups in which any reward was seen."""
    found = []
    for group in groups:
        if seen := [(own.reward, own.weight) for own in group.rollouts if own.weight and own.reward is not None]:
            rewards, weights = zip(*seen, strict=True)
            found.append(Outcome(group, rewards, float(np.average(rewards, weights=weights))))
    return found


class Pcl:
    def __init__(
        self, bank: Sequence[Problem], network: Network, candidates: int, warmup_steps: int, epochs: int, seed: int
    ) -> None:
        self._bank = bank
        self._network = network
        self._candidates = candidates
        self._warmup_steps = warmup_steps
        self._epochs = epochs
        self._seed = seed
        self._steps = self._draws = 0
        self._seen: list[float] = []
        """The lowest and highest reward so far, which stand for 0 and 1."""
        self.metrics: dict[str, float] = {}

    def draw(self, count: int) -> list[Problem]:
        rng = np.random.default_rng(derive_seed(self._seed, "pcl", self._draws))
        self._draws += 1
        places = rng.permutation(draw_candidates(len(self._bank), self._candidates, count, rng))
        candidates = [self._bank[place] for place in places]
        if self._steps < self._warmup_steps:
            return candidates[:count]
        # A logit of zero is a reward halfway between the lowest and the highest.
        order = self._network.scores([problem.text for problem in candidates]).abs().argsort(stable=True)
        return [candidates[place] for place in order[:count]]

    def observe(self, groups: Sequence[Group], update: Update) -> None:
        self._learn(outcomes(groups))

    def _learn(self, seen: list[Outcome]) -> None:
        self._steps += 1
        if not seen:
            return
        rewards = [*self._seen, *(reward for own in seen for reward in own.rewards)]
        low, high = self._seen = [min(rewards), max(rewards)]
        if low < high:
            targets = (torch.tensor([own.mean for own in seen], dtype=torch.float32) - low) / (high - low)
            losses = [lambda scores: (scores.sigmoid() - targets).square().mean()] * self._epochs
            self._network.train([own.group.problem.text for own in seen], losses)

    def state(self) -> State:
        return self._network.state() | {"steps": self._steps, "draws": self._draws, "seen": self._seen}

    def restore(self, state: State) -> None:
        self._network.restore(state)
        self._steps, self._draws, self._seen = state["steps"], state["draws"], state["seen"]
