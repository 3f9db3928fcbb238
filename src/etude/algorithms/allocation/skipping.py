"""The default: leave out most of the groups that the curriculum expects to be flat, and weight the rest of them up."""

from collections.abc import Callable, Sequence

import numpy as np

from etude.algorithms.allocation.design import OVERHEAD, Floats
from etude.algorithms.allocation.ledger import Ledger, full_tokens
from etude.protocols import Allocator
from etude.types import Group, Problem, State

SWEEPS = 20


def chances_of_keeping(variances: Floats, floor: float) -> Floats:
    """Each group's probability q, for the least noise × cost, Σ v/q × Σ (OVERHEAD + q): q² = v × cost / noise."""
    keep = np.ones_like(variances)
    for _ in range(SWEEPS):
        price = (variances / keep).sum() / (OVERHEAD + keep).sum()
        keep = np.sqrt(variances / price).clip(floor, 1)
    return keep


class Skipping(Allocator):
    def __init__(self, variances: Callable[[Sequence[Problem]], Floats], floor: float) -> None:
        """`variances` predicts how much each problem's reward varies."""
        self._variances = variances
        self._floor = floor
        self._ledger = Ledger()

    def probabilities(self, groups: Sequence[Group]) -> Floats:
        return chances_of_keeping(self._variances([group.problem for group in groups]), self._floor)

    def observe(self, groups: Sequence[Group]) -> None:
        tokens = np.array([sum(len(rollout.tokens) for rollout in group.rollouts) for group in groups])
        weights = np.array([group.weight for group in groups])
        kept = int(np.count_nonzero(weights))
        full = full_tokens(np.full(len(groups), tokens.sum() / kept), tokens, weights)
        self.metrics = self._ledger.record(float(tokens.sum()), full, None)
        self.metrics["allocation/finished"] = kept / len(groups)

    def state(self) -> State:
        return self._ledger.state()

    def restore(self, state: State) -> None:
        self._ledger.restore(state)
