"""Keeping rarely sampled good replies alive, so that the policy does not settle on its commonest guess.

The gradient of expected reward raises a reply in proportion to its probability, so the likely grow and the unlikely
die out, right or not. Weighting a group by one over its success rate follows the gradient of log success instead, as
imitation does. This is MaxRL's weight (Tajwar et al. 2026, arXiv 2602.02710), here within each group's own range.

A group that gives one wrong reply every time has no advantages, and nothing would ever move it. But if that reply has
probability p, log success is at most log(1 - p), so that bound is raised: unlikelihood (Welleck et al. 2020).
"""

import math
import statistics
from collections.abc import Sequence

from etude.types import Group, Rollout, Sample, rollouts_of

# The weight of the unlikelihood term, where the log-success term has 1.
DOUBT = 0.5
# The cap on a reply's odds p / (1 - p). Above it, they are decided by the sampler's rounding.
MAX_ODDS = 50.0


def explore(groups: Sequence[Group], samples: Sequence[Sample]) -> dict[str, float]:
    return favour_rare_successes(groups, samples) | doubt_wrong_habits(groups, samples)


def rarity(group: Group) -> float:
    """The rewards' range over their mean's height in it: from 1 up to the group's size, for one success in it."""
    rewards = [rollout.reward for rollout in group.rollouts if rollout.reward is not None]
    lowest = min(rewards, default=0.0)
    heights = [reward - lowest for reward in rewards]
    return max(heights) / statistics.fmean(heights) if any(heights) else 1.0


def favour_rare_successes(groups: Sequence[Group], samples: Sequence[Sample]) -> dict[str, float]:
    """Scale each sample's advantage by its group's rarity, and report the mean weight of those that have one."""
    weights: dict[Rollout | None, float] = {}
    for group in groups:
        weights |= dict.fromkeys(group.rollouts, rarity(group))
    for sample in samples:
        sample.advantage *= weights[sample.rollout]
    applied = [weights[sample.rollout] for sample in samples if sample.advantage]
    return {"safeguard/rarity": statistics.fmean(applied)} if applied else {}


def doubt_wrong_habits(groups: Sequence[Group], samples: Sequence[Sample]) -> dict[str, float]:
    """In flat groups, push down a reply that is likelier than not and earns less than the batch's right ones."""
    right = [r.reward for r in rollouts_of(groups) if r.correct and r.reward is not None]
    if not right:
        return {}
    best = statistics.median(right)
    stuck = [g for g in groups if len({r.reward for r in g.rollouts}) == 1 and _all_wrong(g)]
    gaps: dict[Rollout | None, float] = {r: best - r.reward for r in rollouts_of(stuck) if r.reward is not None}
    doubted = 0
    for sample in samples:
        gap, chance = gaps.get(sample.rollout, 0.0), math.exp(sum(sample.logprobs))
        if gap > 0 and sample.logprobs and chance > 0.5:
            # The gradient of log(1 - p) is that of log p, times minus the odds.
            sample.odds = chance / max(1 - chance, chance / MAX_ODDS)
            sample.advantage = -DOUBT * gap * sample.weight * sample.odds
            doubted += 1
    return {"safeguard/doubted": doubted / len(samples)} if samples else {}


def _all_wrong(group: Group) -> bool:
    return all(rollout.correct is False for rollout in group.rollouts)
