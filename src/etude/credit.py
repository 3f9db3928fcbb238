"""Rewards to advantages, and groups to samples."""

import statistics
from collections.abc import Sequence

from etude.types import Group, Rollout, Sample

# As in TRL, so that a tuned learning rate carries over.
STD_EPSILON = 1e-4


def advantages(rollouts: Sequence[Rollout], baseline: str = "leave-one-out") -> list[float]:
    """Each rollout's advantage within its group.

    Leave-one-out is w_i · Σ_j w_j (r_i - r_j) / (G - 1), with inclusion weights w. G counts abandoned
    rollouts, but not unscored ones. Both get zero.
    """
    scored = {r: r.reward for r in rollouts if r.reward is not None and r.weight}
    if len(scored) < 2:
        return [0.0] * len(rollouts)
    size = len(scored) + sum(not rollout.weight for rollout in rollouts)
    # Measured from one of them, equal rewards cancel exactly.
    origin = next(iter(scored.values()))
    total_weight = sum(rollout.weight for rollout in scored)
    total_reward = sum(rollout.weight * (reward - origin) for rollout, reward in scored.items())
    scale = 1 / (size - 1 if baseline == "leave-one-out" else size)
    if baseline == "standardised":
        scale /= statistics.stdev(scored.values()) + STD_EPSILON
    return [
        r.weight * (total_weight * (scored[r] - origin) - total_reward) * scale if r in scored else 0.0
        for r in rollouts
    ]


def credit(groups: Sequence[Group], baseline: str, mask_truncated: bool = False) -> list[Sample]:
    """A sample for every rollout of the batch, in order. Those that teach nothing count in the loss's denominator.

    A whole episode has one advantage, and a sample for each of its moves.
    """
    samples = []
    for group in (group for group in groups if not group.dropped):
        for rollout, advantage in zip(group.rollouts, advantages(group.rollouts, baseline), strict=True):
            weight = group.weight * rollout.weight
            for policy, own in [(move.policy, move.rollouts[0]) for move in rollout.moves] or [(group.policy, rollout)]:
                trained = weight > 0 and (own.finish == "stop" or (own.finish == "length" and not mask_truncated))
                tokens, mask = own.prompt + own.tokens, [False] * len(own.prompt) + [trained] * len(own.tokens)
                for place, inserted in sorted(own.inserted.items(), reverse=True):
                    gap = slice(len(own.prompt) + place, len(own.prompt) + place)
                    tokens[gap], mask[gap] = inserted, [False] * len(inserted)
                logprobs = own.logprobs if trained else []
                samples.append(
                    Sample(tokens, mask, group.weight * advantage, logprobs, policy, own.version, weight, rollout)
                )
    return samples
