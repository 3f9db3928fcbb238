"""The default objective keeps rare good replies alive, so that the policy does not settle on its commonest guess.

The gradient of expected reward raises a reply in proportion to its probability, so the likely grow and the unlikely
die out, right or not. Weighting a group by one over its success rate follows the gradient of log success instead, as
imitation does. This is MaxRL's weight (Tajwar et al. 2026, arXiv 2602.02710), here within each group's own range.

A group that gives one wrong reply every time has no advantages, and nothing would ever move it. But if that reply has
probability p, log success is at most log(1 - p), so that bound is raised: unlikelihood (Welleck et al. 2020).

Distinct replies find right ones that the policy would hardly ever give. There, only a group's likeliest right reply is
trained, as in hard EM (Min et al. 2019). Training them all would keep their variants in spacing alive, to fill the next
search, and training the wrong ones costs most of the update for a term whose mean is zero.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from etude.protocols import Objective, Run, Tokens
from etude.types import Group, Rollout, Sample, State, rollouts_of

# The weight of the unlikelihood term, where the log-success term has 1.
UNLIKELIHOOD_WEIGHT = 0.5
# The cap on a reply's odds p / (1 - p). Above it, they are decided by the sampler's rounding.
MAX_ODDS = 50.0
# A right reply among distinct ones is not trained once it has this probability.
LEARNED = 0.9
# The steered rate moves such a reply three times as far as a sampled one, since no wrong reply is moved with it.
FOUND_ODDS = 1 / 3

Weighed = tuple[list[Sample], dict[str, float]]
"""A batch's new samples, with the metrics of the change."""


class Exploring(Objective):
    """Wraps another objective, and adds the weight of rare successes and the unlikelihood loss to its advantages."""

    def __init__(self, base: Objective) -> None:
        self.__wrapped__ = base
        self._metrics: dict[str, float] = {}

    def setup(self, run: Run) -> None:
        base = self.__wrapped__
        base.setup(run)
        self.average, self.unbiased, self.needs_rewards = base.average, base.unbiased, base.needs_rewards

    def weigh_samples(self, groups: Sequence[Group], samples: list[Sample]) -> list[Sample]:
        samples, of_rarity = weight_by_rarity(groups, self.__wrapped__.weigh_samples(groups, samples))
        samples, of_unlikelihood = add_unlikelihood(groups, favour_best_found(groups, samples))
        self._metrics = of_rarity | of_unlikelihood
        return samples

    @property
    def metrics(self) -> dict[str, float]:
        return self._metrics | self.__wrapped__.metrics

    def begin_batch(self, groups: Sequence[Group]) -> None:
        self.__wrapped__.begin_batch(groups)

    def advantages(self, group: Group) -> Sequence[float]:
        return self.__wrapped__.advantages(group)

    def token_advantages(self, samples: Sequence[Sample]) -> Sequence[Sequence[float]] | None:
        return self.__wrapped__.token_advantages(samples)

    def loss(self, tokens: Tokens) -> Tensor:
        return self.__wrapped__.loss(tokens)

    def state(self) -> State:
        return self.__wrapped__.state()

    def restore(self, state: State) -> None:
        self.__wrapped__.restore(state)


def rarity(group: Group) -> float:
    """A group's weight, (highest - lowest) / (mean - lowest) of its rewards. A lone success gives the group's size."""
    lowest = min(group.rewards, default=0.0)
    heights, weights = [reward - lowest for reward in group.rewards], [rollout.weight for rollout in group.scored]
    return max(heights) / statistics.fmean(heights, weights) if any(heights) else 1.0


def weight_by_rarity(groups: Sequence[Group], samples: list[Sample]) -> Weighed:
    """Scale each sample's advantage by its group's rarity, and report the mean weight of those that have one."""
    weights: dict[Rollout | None, float] = {}
    for group in groups:
        weights |= dict.fromkeys(group.rollouts, rarity(group))
    samples = [replace(sample, advantage=sample.advantage * weights[sample.rollout]) for sample in samples]
    applied = [weights[sample.rollout] for sample in samples if sample.advantage]
    return samples, {"safeguard/rarity": statistics.fmean(applied)} if applied else {}


def favour_best_found(groups: Sequence[Group], samples: list[Sample]) -> list[Sample]:
    """Where distinct replies hold a right one, train only the best paid and likeliest of those."""
    by_rollout, changed = {sample.rollout: sample for sample in samples}, dict[Sample, Sample]()
    tops: dict[str | None, float] = {}
    for group in groups:
        role = group.labels.get("role")
        tops[role] = max([tops.get(role, -math.inf), *group.rewards])

    def is_right(rollout: Rollout, role: str | None) -> bool:
        """A reward with partial credit gives no verdict, but says as much by paying 1 and never more.

        A team's move, which may only advise, is right if no move of its role in the batch earned more.
        """
        if role:
            return rollout.reward == tops[role]
        return rollout.reward == tops[role] == 1 if rollout.correct is None else rollout.correct

    for group in groups:
        own = {r: by_rollout[r] for r in group.scored if r.is_distinct and r in by_rollout}
        gaining = [r for r, sample in own.items() if sample.logprobs and sample.advantage > 0]
        if not (right := [r for r in gaining if is_right(r, group.labels.get("role"))]):
            continue
        best = own[max(right, key=lambda rollout: (rollout.reward, sum(rollout.logprobs)))]
        changed |= {sample: replace(sample, advantage=0.0) for sample in own.values()}
        if sum(best.logprobs) < math.log(LEARNED):
            gain = group.weight * len(own) * (max(group.rewards) - min(group.rewards))
            changed[best] = replace(best, advantage=gain, odds=FOUND_ODDS)
    return [changed.get(sample, sample) for sample in samples]


def add_unlikelihood(groups: Sequence[Group], samples: list[Sample]) -> Weighed:
    """In groups that are all wrong alike, raise log(1 - p) for replies with p > 1/2 that earn less than right ones."""
    right = [r.reward for r in rollouts_of(groups) if r.correct and r.reward is not None]
    if not right:
        return samples, {}
    best = statistics.median(right)
    stuck = [g for g in groups if len({r.reward for r in g.rollouts}) == 1 and _all_wrong(g)]
    gaps: dict[Rollout | None, float] = {r: best - r.reward for r in rollouts_of(stuck) if r.reward is not None}
    changed: dict[int, Sample] = {}
    for index, sample in enumerate(samples):
        gap, chance = gaps.get(sample.rollout, 0.0), math.exp(sum(sample.logprobs))
        if gap > 0 and sample.logprobs and chance > 0.5:
            # The gradient of log(1 - p) is that of log p, times minus the odds.
            odds = chance / max(1 - chance, chance / MAX_ODDS)
            changed[index] = replace(sample, advantage=-UNLIKELIHOOD_WEIGHT * gap * sample.weight * odds, odds=odds)
    samples = [changed.get(index, sample) for index, sample in enumerate(samples)]
    return samples, {"safeguard/doubted": len(changed) / len(samples)} if samples else {}


def _all_wrong(group: Group) -> bool:
    """Distinct replies go past a likely wrong one anyway, and a team's move may be right in an episode that is not."""
    return "role" not in group.labels and all(r.correct is False and not r.is_distinct for r in group.rollouts)
