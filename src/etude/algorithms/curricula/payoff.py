"""A problem's payoff: its share of the improvement that an update made to the policy."""

import statistics
from collections.abc import Sequence

import numpy as np

from etude.algorithms.credit import advantages
from etude.algorithms.curricula.selection import DECAY, Floats, draw_exactly
from etude.types import Group, State, Update

# The cost of sampling a token and of training on one, where rescoring one costs 1.
SAMPLING_COST, TRAINING_COST = 1.5, 3.0
# A log-ratio is cut off here, where one rollout would otherwise drown all the others.
MAX_LOG_RATIO = 3.0


def shares(groups: Sequence[Group]) -> list[Floats]:
    """Each rollout's raw leave-one-out advantage, scaled so that a sum over its group is a mean over all candidates."""
    size = statistics.fmean(len(group.rollouts) for group in groups)
    return [np.array(advantages(group.rollouts)) * group.weight / size for group in groups]


def mean_absolute_advantages(groups: Sequence[Group]) -> Floats:
    return np.array([np.abs(share).sum() for share in shares(groups)])


class Improvement:
    """Measures each group's payoff, mean_j (ratio_j - 1) · A_j, by rescoring its rollouts after the update.

    A ratio is a rollout's probability after the update over that before, so the payoffs' mean is the gain in expected
    reward. It leans positive, since the update was fitted to these very rollouts.

    Rescoring is held to about `overhead` of a step by drawing groups. The rest get what their mean |A| predicts, and
    the drawn ones' departures from that are weighted, so that the estimate stays unbiased.
    """

    def __init__(self, per_token: bool, overhead: float) -> None:
        self._per_token = per_token
        self._overhead = overhead
        self._sums = [0.0, 0.0]
        """Decayed sums of recent payoffs, and of their groups' mean |A|."""
        self.metrics: dict[str, float] = {}

    def __call__(self, groups: Sequence[Group], update: Update, rng: np.random.Generator) -> Floats:
        parts = shares(groups)
        sizes = np.array([np.abs(share).sum() for share in parts])
        lengths = [np.array([len(rollout.tokens) for rollout in group.rollouts]) for group in groups]
        trained = sum(int(group_lengths[share != 0].sum()) for group_lengths, share in zip(lengths, parts, strict=True))
        cost = SAMPLING_COST * sum(int(group_lengths.sum()) for group_lengths in lengths) + TRAINING_COST * trained
        chance = min(1.0, self._overhead * cost / max(1, trained))
        drawn = draw_exactly(np.where(sizes > 0, chance, 0.0), rng)

        rollouts = [groups[index].rollouts[place] for index in drawn for place in parts[index].nonzero()[0]]
        log_ratios = iter(update.log_ratios(rollouts))
        measured = np.zeros(len(drawn))
        for row, index in enumerate(drawn):
            places = parts[index].nonzero()[0]
            logs = np.array([next(log_ratios) for _ in places]) / (lengths[index][places] if self._per_token else 1)
            measured[row] = np.expm1(np.minimum(logs, MAX_LOG_RATIO)) @ parts[index][places]

        payoffs: Floats = sizes * (self._sums[0] / self._sums[1] if self._sums[1] else 0.0)
        payoffs[drawn] = measured / chance + payoffs[drawn] * (1 - 1 / chance)
        new = measured.sum(), sizes[drawn].sum()
        self._sums = [DECAY * old + float(added) for old, added in zip(self._sums, new, strict=True)]
        self.metrics = {"curriculum/rescored": len(drawn) / len(groups)}
        if len(drawn) > 2 and measured.std() and sizes[drawn].std() > 1e-12:
            self.metrics["curriculum/payoff_correlation"] = float(np.corrcoef(measured, sizes[drawn])[0, 1])
        return payoffs

    def state(self) -> State:
        return {"sums": self._sums}

    def restore(self, state: State) -> None:
        self._sums = state["sums"]
