"""VIP (arXiv 2602.01601): from its prompt alone, a problem gets more rollouts the more its reward should vary."""

import time
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from etude.algorithms.allocation.design import Floats
from etude.algorithms.allocation.ledger import Ledger
from etude.algorithms.allocation.predictor import Prediction, Predictor
from etude.protocols import Allocator
from etude.types import Group, State
from etude.utils.seeds import derive_seed

MIN_GROUP = 2


def group_sizes(variance: Floats, cost: Floats, tokens: float, most: int, dither: Floats) -> NDArray[np.int64]:
    """clip(1 + sqrt(variance / λ), 2, most), rounded at random by `dither`, at the least λ that `tokens` allow."""

    def sizes(scale: float) -> NDArray[np.int64]:
        return np.asarray((1 + scale * np.sqrt(variance / variance.min()) + dither).clip(MIN_GROUP, most), np.int64)

    low, high = 0.0, float(most)
    for _ in range(30):
        middle = (low + high) / 2
        low, high = (middle, high) if sizes(middle) @ cost <= tokens else (low, middle)
    return sizes(low)


class Vip(Allocator):
    prefix = 0
    oversampling = 2

    def __init__(self, group: int, budget: float, warmup_steps: int, seed: int) -> None:
        self._group = group
        self._budget = budget
        self._warmup_steps = warmup_steps
        self._seed = seed
        self._predictor = Predictor(seed)
        self._ledger = Ledger()
        self._steps = 0
        self._open: dict[int, tuple[Prediction, bool, float]] = {}
        """For each batch that is being sampled: its prediction, whether that steered it, and the seconds spent."""

    def probabilities(self, groups: Sequence[Group]) -> Floats:
        """Set each group's size, by giving its first rollouts a probability of 1 and the rest 0."""
        started, most = time.perf_counter(), self.oversampling * self._group
        prediction = self._predictor.predict(groups)
        variance, cost = prediction.forecast.variance[:, 0], prediction.forecast.cost[:, 0]
        steered = self._predictor.ready and self._steps >= self._warmup_steps
        sizes = np.full(len(groups), self._group)
        if steered:
            tokens = self._ledger.allowance(self._budget * self._group * float(cost.sum()))
            dither = np.random.default_rng(derive_seed(self._seed, "allocation", self._steps)).random(len(groups))
            sizes = group_sizes(variance, cost, tokens, most, dither)
        self._open[id(groups)] = prediction, steered, time.perf_counter() - started
        return (np.arange(most) < sizes[:, None]).astype(float)

    def observe(self, groups: Sequence[Group]) -> None:
        started, (prediction, steered, seconds) = time.perf_counter(), self._open.pop(id(groups))
        spent = np.array([sum(len(rollout.tokens) for rollout in group.rollouts) for group in groups])
        full = self._group * float((spent / [len(group.rollouts) for group in groups]).sum())
        self.metrics = self._ledger.record(float(spent.sum()), full, self._budget if steered else None)
        self.metrics |= self._predictor.learn(prediction, groups)
        self.metrics["allocation/seconds"] = seconds + time.perf_counter() - started
        self._steps += 1

    def state(self) -> State:
        return self._predictor.state() | self._ledger.state() | {"steps": self._steps}

    def restore(self, state: State) -> None:
        self._predictor.restore(state)
        self._ledger.restore(state)
        self._steps = state["steps"]
