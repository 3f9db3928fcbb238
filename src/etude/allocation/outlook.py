"""A predictor that reads only a problem's text, so that the curator and the allocator can share it."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from etude.allocation.predictor import Prediction, Predictor
from etude.types import Group, rollouts_of


class Outlook(Predictor):
    """The curator trains and saves it. The allocator only asks it, before any prompt has been run."""

    def __init__(self, read: Callable[[Sequence[str]], Tensor], scalars: int, seed: int) -> None:
        """`read` gives texts' features, of which the first `scalars` count in full."""
        super().__init__(seed, scalars)
        self._read = read

    def variances(self, texts: Sequence[str]) -> Tensor:
        """Of each problem's reward. Only their ratios mean anything."""
        if not self.ready:
            return torch.ones(len(texts))
        with torch.no_grad():
            return self._outputs(self._read(texts))[1]

    def observe(self, groups: Sequence[Group]) -> dict[str, float]:
        rollouts, features = rollouts_of(groups), self._features_of(groups, [len(g.rollouts) for g in groups])
        expected = np.empty(0)
        if self.ready:
            low, span = self._range()
            with torch.no_grad():
                expected = low + span * self._outputs(features)[0].double().numpy()
        return self.learn(Prediction(rollouts, [0] * len(rollouts), features, expected), groups)

    def _features_of(self, groups: Sequence[Group], counts: Sequence[int]) -> Tensor:
        return self._read([group.problem.text for group in groups]).repeat_interleave(torch.tensor(counts), 0)
