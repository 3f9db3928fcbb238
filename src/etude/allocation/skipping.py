"""The default: leave out most of the groups that the curriculum expects to be flat, and weight the rest of them up."""

from collections.abc import Callable, Sequence

import numpy as np

from etude.allocation.design import OVERHEAD, Floats
from etude.allocation.ledger import Ledger, full_tokens
from etude.seeds import derive_seed
from etude.types import Engine, Environment, Group, Problem, State, rollouts_of

SWEEPS = 20


def chances_of_keeping(variances: Floats, floor: float) -> Floats:
    """The least noise × cost, Σ v/q × Σ (OVERHEAD + q). There q² = v / price, and price = noise / cost."""
    keep = np.ones_like(variances)
    for _ in range(SWEEPS):
        price = (variances / keep).sum() / (OVERHEAD + keep).sum()
        keep = np.sqrt(variances / price).clip(floor, 1)
    return keep


class Skipping:
    def __init__(
        self, problems: int, group: int, variances: Callable[[Sequence[str]], Floats], floor: float, seed: int
    ) -> None:
        """`variances` predicts how much each problem's reward varies, from its text."""
        self._problems = problems
        self._group = group
        self._variances = variances
        self._floor = floor
        self._seed = seed
        self._ledger = Ledger()
        self._steps = 0
        self.metrics: dict[str, float] = {}

    def collect(self, draw: Callable[[int], list[Problem]], environment: Environment, engine: Engine) -> list[Group]:
        groups = environment.open(draw(self._problems), self._group)
        chances = chances_of_keeping(self._variances([group.problem.text for group in groups]), self._floor)
        lots = np.random.default_rng(derive_seed(self._seed, "allocation", self._steps)).random(len(groups))
        for group, chance, keeps in zip(groups, chances.tolist(), (lots < chances).tolist(), strict=True):
            group.weight = keeps / chance
            for rollout in group.rollouts:
                rollout.weight, rollout.probability = float(keeps), chance
        kept = [group for group in groups if group.weight]
        engine.generate(rollouts_of(kept), environment.sampling)
        environment.score(kept)

        tokens = np.array([sum(len(rollout.tokens) for rollout in group.rollouts) for group in groups])
        usual = np.full(len(groups), tokens.sum() / len(kept))
        full = full_tokens(usual, tokens, np.array([group.weight for group in groups]))
        self.metrics = self._ledger.record(float(tokens.sum()), full, None)
        self.metrics["allocation/finished"] = len(kept) / len(groups)
        self._steps += 1
        return groups

    def state(self) -> State:
        return self._ledger.state() | {"steps": self._steps}

    def restore(self, state: State) -> None:
        self._ledger.restore(state)
        self._steps = state["steps"]
