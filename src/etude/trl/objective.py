"""Two options of TRL's that apply on top of any of its losses."""

import statistics
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from etude.algorithms.credit import STD_EPSILON
from etude.algorithms.objectives import OBJECTIVES
from etude.protocols import Objective, Run, Tokens
from etude.trl.metrics import scores_of
from etude.types import Group, Rollout


def _standardised(values: dict[Rollout, float]) -> dict[Rollout, float]:
    if len(values) < 2:
        return dict.fromkeys(values, 0.0)
    mean, spread = statistics.fmean(values.values()), statistics.stdev(values.values())
    return {rollout: (value - mean) / (spread + STD_EPSILON) for rollout, value in values.items()}


class Extended(Objective):
    def __init__(
        self, base: str, base_args: dict[str, Any], normalises_each: bool, most_drift: float | None = None
    ) -> None:
        """With `normalises_each`, every reward is standardised in its group before the sum, and the sums in the batch.

        A rollout with a negative advantage is masked once its tokens have lost over `most_drift` nats, on average.
        """
        self._base, self._normalises_each, self._most_drift = OBJECTIVES[base](**base_args), normalises_each, most_drift
        self._advantages: dict[Rollout, float] = {}

    def setup(self, run: Run) -> None:
        self._base.setup(run)
        self.average, self._weights = self._base.average, run.config.reward.weights

    def begin_batch(self, groups: Sequence[Group]) -> None:
        self._base.begin_batch(groups)
        sums = {rollout: 0.0 for group in groups for rollout in group.scored}
        for group in groups if self._normalises_each else ():
            for number, scores in enumerate(scores_of(group.scored).values()):
                weight = self._weights[number] if number < len(self._weights) else 1.0
                for rollout, value in _standardised(scores).items():
                    sums[rollout] += weight * value
        self._advantages = _standardised(sums)

    def advantages(self, group: Group) -> Sequence[float]:
        if self._normalises_each:
            return [self._advantages[rollout] for rollout in group.scored]
        return self._base.advantages(group)

    def loss(self, tokens: Tokens) -> Tensor:
        losses = self._base.loss(tokens)
        if self._most_drift is None:
            return losses
        assert tokens.sampler_logprobs is not None
        drift_s = tokens.sums(tokens.sampler_logprobs - tokens.logprobs.detach()) / tokens.lengths
        return losses * ((tokens.advantages >= 0) | (drift_s[tokens.rollout] <= self._most_drift))
