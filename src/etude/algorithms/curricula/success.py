"""The model of success, which `curator`, `guided`, `pcl` and the default allocator all read."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from etude.algorithms.curricula.networks import Network
from etude.algorithms.curricula.reward_scale import RewardScale
from etude.algorithms.curricula.selection import DECAY, Floats
from etude.types import Group, State

# This is added to both the successes and the failures, so that their odds are finite.
SMOOTHING = 0.05
# A group teaches if its value, 4s(1 - s), is above this. Among distinct replies it is hardly ever zero.
TEACHING_VALUE = 0.1


def reward_variance(success: Floats) -> Floats:
    """The variance of a reward of 0 or 1, as a share of the most that it can be. It is how much a problem teaches."""
    return 4 * success * (1 - success)


class SuccessModel:
    """Predicts from a problem's text the share of its replies that will be right.

    It is fitted by log loss, since squared error has next to no gradient where nearly every group fails. The network
    learns only departures from the recent mean, or it would spend its first steps, and every feature, on that mean.
    """

    def __init__(self, network: Network, epochs: int) -> None:
        self._network = network
        self._epochs = epochs
        self._scale = RewardScale()
        self._tally = [0.0, 0.0]
        """Decayed sums of groups' success rates, and of their failure rates."""

    def logits(self, texts: Sequence[str]) -> Tensor:
        return self._network.scores(texts) + self._mean_logit()

    def chances(self, texts: Sequence[str]) -> Floats:
        return self.logits(texts).double().sigmoid().numpy()

    def observe(self, groups: Sequence[Group]) -> Floats:
        """Learn from scored groups, and return their success rates, which are zero until some rewards have differed."""
        if (rates := self._scale.success_rates(groups)) is None:
            return np.zeros(len(groups))
        successes = sum(rates.tolist())
        self._tally = [DECAY * self._tally[0] + successes, DECAY * self._tally[1] + len(rates) - successes]
        targets, mean = torch.as_tensor(rates, dtype=torch.float32), self._mean_logit()
        losses = [lambda scores: binary_cross_entropy_with_logits(scores + mean, targets)] * self._epochs
        self._network.train([group.problem.text for group in groups], losses)
        return rates

    def _mean_logit(self) -> float:
        return math.log((self._tally[0] + SMOOTHING) / (self._tally[1] + SMOOTHING))

    def state(self) -> State:
        return self._network.state() | self._scale.state() | {"tally": self._tally}

    def restore(self, state: State) -> None:
        self._network.restore(state)
        self._scale.restore(state)
        self._tally = state["tally"]
