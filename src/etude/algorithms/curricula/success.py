"""A prediction, from a problem's text, of where its mean reward lies between a wrong reply's and a right one's."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from etude.algorithms.curricula.contrast import Contrasts, outcomes
from etude.algorithms.curricula.networks import Network
from etude.types import Group, State


class SuccessPredictor:
    def __init__(self, network: Network, epochs: int) -> None:
        self._network = network
        self._epochs = epochs
        self._contrasts = Contrasts()

    def logits(self, texts: Sequence[str]) -> Tensor:
        """Zero is halfway."""
        return self._network.scores(texts)

    def observe(self, groups: Sequence[Group]) -> None:
        seen = outcomes(groups)
        self._contrasts.add(seen)
        if seen and (anchors := self._contrasts.wrong_and_right()):
            means = [np.average(np.interp(o.rewards, anchors, (0, 1)), weights=o.weights) for o in seen]
            targets = torch.tensor(means, dtype=torch.float32)
            losses = [lambda scores: (scores.sigmoid() - targets).square().mean()] * self._epochs
            self._network.train([outcome.group.problem.text for outcome in seen], losses)

    def state(self) -> State:
        return self._network.state() | self._contrasts.state()

    def restore(self, state: State) -> None:
        self._network.restore(state)
        self._contrasts.restore(state)
