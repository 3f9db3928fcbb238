"""The share of each batch that is drawn evenly. It is the control that shows whether choosing the rest pays."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field

import numpy as np

from etude.algorithms.curricula.contrast import Outcome
from etude.algorithms.curricula.selection import Floats
from etude.algorithms.curricula.uniform import Uniform
from etude.types import Group, Problem, State

# As the share of even draws that teach goes from the first to the second, the even part of a batch grows to all of it.
FEW_TEACH, MOST_TEACH = 0.2, 0.8
# Choosing starts when the predictions' correlation with the values is this many standard errors above zero.
EVIDENCE = 2.0
# After this many steps, choosing is compared with even draws. If it does worse, it stops for twice as many.
TRIAL_STEPS = 10
# When the network's skill is under this, the allocator is told that all problems' variances are equal.
POOR_SKILL = 0.1
# The decay, at each step, of the sums in `Record`.
RECALL = 0.9


@dataclass
class Record:
    """Sums over recent groups."""

    even: list[float] = field(default_factory=lambda: [0.0] * 3)
    """Sums of 1, of the value, and of whether the group taught, over the evenly drawn groups."""
    chosen: list[float] = field(default_factory=lambda: [0.0] * 3)
    """Sums of 1, of the value, and of whether the group taught, over the chosen groups."""
    predictions: list[float] = field(default_factory=lambda: [0.0] * 6)
    """Sums of 1, the prediction p, the value v, p², v² and pv."""

    def add(self, weights: Floats, chosen: Floats, values: Floats, teach: Floats, predicted: Floats) -> None:
        ones = np.ones(len(values))
        self.even = _decayed(self.even, [ones, values, teach], weights * (1 - chosen))
        self.chosen = _decayed(self.chosen, [ones, values, teach], weights * chosen)
        terms = [ones, predicted, values, predicted**2, values**2, predicted * values]
        self.predictions = _decayed(self.predictions, terms, weights)

    def correlation(self) -> float:
        _, p, v, pp, vv, pv = np.array(self.predictions) / (self.predictions[0] or 1)
        spreads = pp - p**2, vv - v**2
        return float((pv - p * v) / np.sqrt(np.prod(spreads))) if min(spreads) > 1e-9 else 0.0

    def choosing_pays(self) -> bool:
        return self.chosen[1] * self.even[0] > self.even[1] * self.chosen[0]


def _decayed(sums: list[float], terms: list[Floats], weights: Floats) -> list[float]:
    return [RECALL * total + float(term @ weights) for total, term in zip(sums, terms, strict=True)]


class Control:
    def __init__(self, bank: Sequence[Problem], floor: float, first_step: float, seed: int, eager: bool) -> None:
        """`floor` is the least even share. Nothing is chosen before `first_step`, which may be infinite.

        If `eager`, the first trial needs no evidence where few groups teach, since there it would come late.
        """
        self._even = Uniform(bank, seed)
        self._floor = floor
        self._eager = eager
        self._first_step = first_step
        self._record = Record()
        self._next_trial = 0
        self._choosing_since: int | None = None
        self._chosen: set[int] = set()
        """The identities of the problems that were chosen and have not been observed yet."""

    def to_choose(self, count: int, rng: np.random.Generator) -> int:
        return 0 if self._choosing_since is None else int((1 - self._even_share()) * count + rng.random())

    def fill(self, chosen: list[Problem], count: int) -> list[Problem]:
        self._chosen.update(map(id, chosen))
        return chosen + self._even.draw(count - len(chosen))

    def record(self, seen: Sequence[Outcome], values: Floats, teach: Floats, predicted: Floats) -> None:
        weights, chosen = np.array([(o.group.weight, id(o.group.problem) in self._chosen) for o in seen]).T
        self._record.add(weights, chosen, values, teach, predicted)

    def decide(self, groups: Sequence[Group], steps: int) -> dict[str, float]:
        """Settle whether to choose from now on, and return the metrics."""
        self._chosen.difference_update(id(group.problem) for group in groups)
        record = self._record
        metrics = {"predictor/skill": self.skill(), "curriculum/even_teach": self.teaching_share()}
        metrics = metrics if record.even[0] else {}  # Neither has been measured yet.
        if self._choosing_since is None:
            is_predictive = record.correlation() * record.predictions[0] ** 0.5 > EVIDENCE
            is_worth_trying = self._eager and not self._next_trial and 0 < self.teaching_share() <= FEW_TEACH
            is_due = steps >= max(self._first_step, self._next_trial)
            if is_due and (is_predictive or is_worth_trying) and self._even_share() < 1:
                self._choosing_since, record.chosen = steps, [0.0] * 3
        elif steps >= self._choosing_since + TRIAL_STEPS and not record.choosing_pays():
            self._choosing_since, self._next_trial = None, steps + 2 * TRIAL_STEPS
            metrics["curriculum/gave_up"] = 1
        return metrics

    @property
    def trusts_predictions(self) -> bool:
        return self._choosing_since is not None and self.skill() >= POOR_SKILL

    def teaching_share(self) -> float:
        count, _, teach = self._record.even
        return teach / (count or 1)

    def _even_share(self) -> float:
        """Where even draws teach already, choosing has little to gain, and could starve a kind of problem."""
        return float(np.interp(self.teaching_share(), (FEW_TEACH, MOST_TEACH), (self._floor, 1)))

    def skill(self) -> float:
        """The share of the variance of groups' values that was predicted."""
        return max(0.0, self._record.correlation()) ** 2

    def state(self) -> State:
        trial = {"next_trial": self._next_trial, "choosing_since": self._choosing_since}
        return self._even.state() | trial | {"sums": asdict(self._record)}

    def restore(self, state: State) -> None:
        self._even.restore(state)
        self._record = Record(**state["sums"])
        self._next_trial, self._choosing_since = state["next_trial"], state["choosing_since"]
