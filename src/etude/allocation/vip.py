"""VIP (arXiv 2602.01601): from its prompt alone, a problem gets more rollouts the more its reward should vary."""

import time
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from etude.allocation.design import Floats
from etude.allocation.ledger import Ledger
from etude.allocation.predictor import Predictor
from etude.seeds import derive_seed
from etude.types import Engine, Environment, Group, Problem, State, rollouts_of

FEWEST = 2


def group_sizes(variance: Floats, cost: Floats, tokens: float, most: int, dither: Floats) -> NDArray[np.int64]:
    """clip(1 + sqrt(variance / λ), 2, most), rounded at random by `dither`, at the least λ that `tokens` allow."""

    def sizes(scale: float) -> NDArray[np.int64]:
        return np.asarray((1 + scale * np.sqrt(variance / variance.min()) + dither).clip(FEWEST, most), np.int64)

    low, high = 0.0, float(most)
    for _ in range(30):
        middle = (low + high) / 2
        low, high = (middle, high) if sizes(middle) @ cost <= tokens else (low, middle)
    return sizes(low)


class Vip:
    def __init__(self, problems: int, group: int, budget: float, warmup_steps: int, seed: int) -> None:
        self._problems = problems
        self._group = group
        self._budget = budget
        self._warmup_steps = warmup_steps
        self._seed = seed
        self._predictor = Predictor(seed)
        self._ledger = Ledger()
        self._steps = 0
        self.metrics: dict[str, float] = {}

    def collect(self, draw: Callable[[int], list[Problem]], environment: Environment, engine: Engine) -> list[Group]:
        most = 2 * self._group
        groups = environment.open(draw(self._problems), most)
        engine.generate(rollouts_of(groups), environment.sampling, pause_at=0)

        started = time.perf_counter()
        prediction = self._predictor.predict(groups)
        variance, cost = prediction.forecast.variance[:, 0], prediction.forecast.cost[:, 0]
        steered = self._predictor.ready and self._steps >= self._warmup_steps
        sizes = np.full(len(groups), self._group)
        if steered:
            tokens = self._ledger.allowance(self._budget * self._group * float(cost.sum()))
            dither = np.random.default_rng(derive_seed(self._seed, "allocation", self._steps)).random(len(groups))
            sizes = group_sizes(variance, cost, tokens, most, dither)
        for group, size in zip(groups, sizes, strict=True):
            del group.rollouts[size:]
            group.weight = float(sizes.mean() / size)  # Each problem counts alike in the loss.
        seconds = time.perf_counter() - started

        engine.generate(rollouts_of(groups), environment.sampling)
        environment.score(groups)

        started = time.perf_counter()
        spent = np.array([sum(len(rollout.tokens) for rollout in group.rollouts) for group in groups])
        full = self._group * float((spent / sizes).sum())
        self.metrics = self._ledger.record(float(spent.sum()), full, self._budget if steered else None)
        self.metrics |= self._predictor.learn(prediction, groups)
        self.metrics["allocation/seconds"] = seconds + time.perf_counter() - started
        self._steps += 1
        return groups

    def state(self) -> State:
        return self._predictor.state() | self._ledger.state() | {"steps": self._steps}

    def restore(self, state: State) -> None:
        self._predictor.restore(state)
        self._ledger.restore(state)
        self._steps = state["steps"]
