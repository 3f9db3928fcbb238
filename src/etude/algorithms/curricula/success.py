"""A prediction, from a problem's text, of where its mean reward lies between a wrong reply's and a right one's."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from etude.algorithms.curricula.contrast import Contrasts, Outcome, outcomes, reward_noise
from etude.algorithms.curricula.networks import Network
from etude.algorithms.curricula.selection import Floats
from etude.types import Group, State

# The decay, at each step, of the sums behind the mean success.
RECALL = 0.9
# Added to both successes and failures, so that their odds are finite.
SMOOTHING = 0.05
# A success may fall short of a right reply's reward by this share of its lead over a wrong one's,
NEARLY_RIGHT = 0.1
# and by so many standard deviations of the reward's noise.
NOISE_MARGIN = 3
# A flat group's mean reward may fall short of a success by so many of its own standard deviations.
FLAT_MARGIN = 2
# If right replies' rewards scatter more than this, as a reward model's do, problems' rewards cannot be compared.
# A group that teaches then counts as half solved, and any other as unsolved.
MOST_SCATTER = 0.3


class SuccessPredictor:
    """Fitted by squared error, as in PCL's paper."""

    def __init__(self, network: Network, epochs: int) -> None:
        self._network = network
        self._epochs = epochs
        self._contrasts = Contrasts()

    def logits(self, texts: Sequence[str]) -> Tensor:
        """Zero is halfway."""
        return self._network.scores(texts)

    def chances(self, texts: Sequence[str]) -> Floats:
        return self.logits(texts).double().sigmoid().numpy()

    def observe(self, groups: Sequence[Group]) -> Floats:
        """Returns the success of each of the groups' `outcomes`: zero, until some group's rewards have differed."""
        seen = outcomes(groups)
        contrasts = self._contrasts.add(seen)
        if not (seen and (anchors := self._contrasts.wrong_and_right())):
            return np.zeros(len(seen))
        successes = self._successes(seen, contrasts, *anchors)
        self._fit([outcome.group.problem.text for outcome in seen], successes)
        return np.array(successes)

    def _successes(self, seen: Sequence[Outcome], contrasts: Floats, wrong: float, right: float) -> list[float]:
        return [float(np.average(np.interp(o.rewards, (wrong, right), (0, 1)), weights=o.weights)) for o in seen]

    def _fit(self, texts: list[str], means: list[float]) -> None:
        targets = torch.tensor(means, dtype=torch.float32)
        self._network.train(texts, [lambda scores: (scores.sigmoid() - targets).square().mean()] * self._epochs)

    def state(self) -> State:
        return self._network.state() | self._contrasts.state()

    def restore(self, state: State) -> None:
        self._network.restore(state)
        self._contrasts.restore(state)


class RareSuccessPredictor(SuccessPredictor):
    """Fitted by log loss, since squared error has next to no gradient where nearly every group fails. The network
    learns only departures from the recent mean, or it would spend its first steps, and every feature, on that."""

    def __init__(self, network: Network, epochs: int) -> None:
        super().__init__(network, epochs)
        self._tally = [0.0, 0.0]
        """Recent groups' successes, and their failures."""

    def logits(self, texts: Sequence[str]) -> Tensor:
        return super().logits(texts) + self._mean_logit()

    def _successes(self, seen: Sequence[Outcome], contrasts: Floats, wrong: float, right: float) -> list[float]:
        """Partial credit is no success, or problems that are out of reach would seem half solved."""
        if self._contrasts.scatter_of_right() > MOST_SCATTER:
            return list(self._contrasts.teach(contrasts) / 2)
        enough, halfway = right - NEARLY_RIGHT * (right - wrong), (wrong + right) / 2
        least = max(halfway, enough - NOISE_MARGIN * reward_noise(seen))
        # Where no reply repeats, noise is not measured. A flat group that is right within its own spread is all right.
        all_right = [
            not teaches and o.rewards.mean() >= max(halfway, enough - FLAT_MARGIN * o.rewards.std())
            for o, teaches in zip(seen, self._contrasts.teach(contrasts), strict=True)
        ]
        return [
            1.0 if solved else float(np.average(o.rewards >= least, weights=o.weights))
            for o, solved in zip(seen, all_right, strict=True)
        ]

    def _mean_logit(self) -> float:
        return math.log((self._tally[0] + SMOOTHING) / (self._tally[1] + SMOOTHING))

    def _fit(self, texts: list[str], means: list[float]) -> None:
        self._tally = [RECALL * self._tally[0] + sum(means), RECALL * self._tally[1] + len(means) - sum(means)]
        targets, mean = torch.tensor(means, dtype=torch.float32), self._mean_logit()
        losses = [lambda scores: binary_cross_entropy_with_logits(scores + mean, targets)] * self._epochs
        self._network.train(texts, losses)

    def state(self) -> State:
        return super().state() | {"tally": self._tally}

    def restore(self, state: State) -> None:
        super().restore(state)
        self._tally = state["tally"]
