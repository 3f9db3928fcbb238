"""SEC (arXiv 2505.14970): a bandit over labelled categories, paid by the mean |A| of their rollouts."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from etude.algorithms.curricula.payoff import mean_absolute_advantages
from etude.protocols import Curriculum
from etude.types import Group, Problem, State, Update
from etude.utils.seeds import derive_seed


class Sec(Curriculum):
    def __init__(
        self, bank: Sequence[Problem], label: Callable[[Problem], str], temperature: float, rate: float, seed: int
    ) -> None:
        self._label = label
        self._temperature = temperature
        self._rate = rate
        self._seed = seed
        self._members: dict[str, list[Problem]] = defaultdict(list)
        for problem in bank:
            self._members[label(problem)].append(problem)
        self._values = dict.fromkeys(self._members, 0.0)
        self._draws = 0

    def draw(self, count: int) -> list[Problem]:
        rng = np.random.default_rng(derive_seed(self._seed, "sec", self._draws))
        self._draws += 1
        values, members = np.array(list(self._values.values())), list(self._members.values())
        odds = np.exp((values - values.max()) / self._temperature)
        return [
            members[arm][rng.integers(len(members[arm]))] for arm in rng.choice(len(odds), count, p=odds / odds.sum())
        ]

    def observe(self, groups: Sequence[Group], update: Update) -> None:
        payoffs: dict[str, list[float]] = defaultdict(list)
        for group, payoff in zip(groups, mean_absolute_advantages(groups), strict=True):
            payoffs[self._label(group.problem)].append(payoff)
        for label, category_payoffs in payoffs.items():
            self._values[label] += self._rate * (statistics.fmean(category_payoffs) - self._values[label])

    def state(self) -> State:
        return {"values": dict(self._values), "draws": self._draws}

    def restore(self, state: State) -> None:
        self._values |= state["values"]
        self._draws = state["draws"]
