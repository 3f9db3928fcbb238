"""MaxRL (Tajwar et al. 2026, arXiv 2602.02710): follow the gradient of the log of a problem's mean reward."""

import statistics
from collections.abc import Sequence

from etude.algorithms.objectives.clipped import Clipped
from etude.types import Group


class MaxRl(Clipped):
    def __init__(self) -> None:
        super().__init__("mean", "none", "token", "sequence-sum")

    def advantages(self, group: Group) -> Sequence[float]:
        """The advantage is (reward - mean) / mean. A group with a negative reward is shifted to start at zero."""
        lowest = min(0.0, *group.rewards)
        heights = [reward - lowest for reward in group.rewards]
        mean = statistics.fmean(heights, [rollout.weight for rollout in group.scored])
        return [gap / mean if mean else 0.0 for gap in super().advantages(group)]
