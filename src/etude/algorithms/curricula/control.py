"""The share of each batch that is drawn evenly. It shows whether choosing the rest pays, and starves no problem.

A group's value is 4s(1 - s) for its success rate s. The curator discounts it where the reward seems to be noise.
"""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from etude.algorithms.curricula.selection import DECAY, Floats
from etude.algorithms.curricula.success import TEACHING_VALUE
from etude.algorithms.curricula.uniform import Uniform
from etude.types import Group, Problem, State

# As the share of even draws that teach goes from the first to the second, the even part of a batch grows to all of it.
FEW_TEACH, MOST_TEACH = 0.2, 0.8
# Choosing starts when the predictions' correlation with the values is this many standard errors above zero.
EVIDENCE = 0.5
# After this many steps, choosing is compared with even draws. If it does worse, it stops for twice as many.
TRIAL_STEPS = 10


@dataclass
class Sums:
    """Decayed sums over recent groups."""

    even: list[float] = field(default_factory=lambda: [0.0] * 3)
    """Sums of 1, of the value, and of whether the group taught, over the evenly drawn groups."""
    chosen: list[float] = field(default_factory=lambda: [0.0] * 3)
    """The same sums over the chosen groups."""
    predictions: list[float] = field(default_factory=lambda: [0.0] * 6)
    """Sums of 1, the predicted value p, the value v, p², v² and pv."""

    def add(self, weights: Floats, is_chosen: Floats, predicted: Floats, values: Floats) -> None:
        ones = np.ones(len(values))
        self.even = _decayed(self.even, [ones, values, values > TEACHING_VALUE], weights * (1 - is_chosen))
        self.chosen = _decayed(self.chosen, [ones, values, values > TEACHING_VALUE], weights * is_chosen)
        terms = [ones, predicted, values, predicted**2, values**2, predicted * values]
        self.predictions = _decayed(self.predictions, terms, weights)

    def correlation(self) -> float:
        _, p, v, pp, vv, pv = np.array(self.predictions) / (self.predictions[0] or 1)
        spreads = pp - p**2, vv - v**2
        return float((pv - p * v) / np.sqrt(np.prod(spreads))) if min(spreads) > 1e-9 else 0.0

    def choosing_pays(self) -> bool:
        return self.chosen[1] * self.even[0] > self.even[1] * self.chosen[0]


def _decayed(sums: list[float], terms: Sequence[NDArray[Any]], weights: Floats) -> list[float]:
    return [DECAY * total + float(term @ weights) for total, term in zip(sums, terms, strict=True)]


class Control:
    def __init__(self, bank: Sequence[Problem], floor: float, seed: int, eager: bool) -> None:
        """`floor` is the least share of a batch that is drawn evenly.

        If `eager`, the first trial needs no evidence where few groups teach, since there it would come late.
        """
        self._even = Uniform(bank, seed)
        self._floor = floor
        self._eager = eager
        self._sums = Sums()
        self._next_trial = 0
        self._choosing_since: int | None = None
        self._chosen: set[int] = set()
        """The identities of the problems that were chosen and have not been observed yet."""

    def how_many_to_choose(self, count: int, rng: np.random.Generator) -> int:
        return int((1 - self._even_share()) * count + rng.random()) if self.is_choosing else 0

    def fill(
        self, chosen: list[Problem], count: int, soundness: Callable[[list[str]], Floats], rng: np.random.Generator
    ) -> list[Problem]:
        """The chosen problems, and enough even draws to make `count`. A draw is kept as often as it seems sound."""
        self._chosen.update(map(id, chosen))
        batch = list(chosen)
        while len(batch) < count:
            drawn = self._even.draw(count - len(batch))
            chances = soundness([problem.text for problem in drawn]) if self._floor < 1 else 1
            batch += compress(drawn, rng.random(len(drawn)) < chances)
        return batch

    def record(self, groups: Sequence[Group], predicted: Floats, observed: Floats) -> None:
        """Take in scored groups, with their predicted and observed values."""
        weights, is_chosen = np.array([(group.weight, id(group.problem) in self._chosen) for group in groups]).T
        self._sums.add(weights, is_chosen, predicted, observed)

    def decide(self, groups: Sequence[Group], steps: int, may_start: bool) -> dict[str, float]:
        """After a batch, settle whether to choose from now on, and return the metrics."""
        self._chosen.difference_update(id(group.problem) for group in groups)
        sums = self._sums
        metrics = {"predictor/skill": self.skill(), "curriculum/even_teach": self.teaching_share()}
        metrics = metrics if sums.even[0] else {}  # Neither has been measured yet.
        if self._choosing_since is None:
            is_predictive = sums.correlation() * sums.predictions[0] ** 0.5 > EVIDENCE
            is_worth_trying = self._eager and not self._next_trial and 0 < self.teaching_share() <= FEW_TEACH
            is_due = may_start and steps >= self._next_trial
            if is_due and (is_predictive or is_worth_trying) and self._even_share() < 1:
                self._choosing_since, sums.chosen = steps, [0.0] * 3
        elif steps >= self._choosing_since + TRIAL_STEPS and not sums.choosing_pays():
            self._choosing_since, self._next_trial = None, steps + 2 * TRIAL_STEPS
            metrics["curriculum/gave_up"] = 1
        return metrics

    @property
    def is_choosing(self) -> bool:
        return self._choosing_since is not None

    def teaching_share(self) -> float:
        """The share of recent even draws whose groups taught."""
        count, _, taught = self._sums.even
        return taught / (count or 1)

    def _even_share(self) -> float:
        """Where even draws teach already, choosing has little to gain, and could starve a kind of problem."""
        return float(np.interp(self.teaching_share(), (FEW_TEACH, MOST_TEACH), (self._floor, 1)))

    def skill(self) -> float:
        """The share of the variance of groups' values that was predicted."""
        return max(0.0, self._sums.correlation()) ** 2

    def state(self) -> State:
        trial = {"next_trial": self._next_trial, "choosing_since": self._choosing_since}
        return self._even.state() | trial | {"sums": asdict(self._sums)}

    def restore(self, state: State) -> None:
        self._even.restore(state)
        self._sums = Sums(**state["sums"])
        self._next_trial, self._choosing_since = state["next_trial"], state["choosing_since"]
