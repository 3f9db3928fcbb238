"""Rewards to advantages, and groups to samples."""

import math
from collections.abc import Mapping, Sequence, Sized
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from etude.errors import EtudeError
from etude.protocols import Objective
from etude.types import Group, Rollout, Sample
from etude.utils import plugins

# As in TRL, so that a tuned learning rate carries over.
STD_EPSILON = 1e-4


def leave_one_out(rewards: Tensor, weights: Tensor) -> Tensor:
    """PAIR's estimator of the leave-one-out advantages: A_i = w_i · Σ_j w_j (r_i - r_j) / (G - 1).

    The last axis is the group of G rollouts. Their inclusion weights w are 1 / probability for those that were
    finished, and zero for the others, whose rewards are ignored.
    """
    finished = weights > 0
    # Measured from one of them, equal rewards cancel exactly.
    origin = rewards.gather(-1, weights.argmax(-1, keepdim=True))
    gaps = (rewards - origin).where(finished, 0)
    pairs = weights.sum(-1, keepdim=True) * gaps - (weights * gaps).sum(-1, keepdim=True)
    return (weights * pairs).where(finished, 0) / (rewards.shape[-1] - 1)


def advantages(rollouts: Sequence[Rollout], baseline: str = "leave-one-out") -> list[float]:
    """Each rollout's advantage within its group, whose size counts abandoned rollouts but not unscored ones."""
    counted = [rollout for rollout in rollouts if rollout.reward is not None or not rollout.weight]
    if len(counted) < 2:
        return [0.0] * len(rollouts)
    rewards, weights = torch.tensor([(r.reward or 0.0, r.weight) for r in counted], dtype=torch.float64, device="cpu").T
    scale = 1 if baseline == "leave-one-out" else (len(counted) - 1) / len(counted)
    by_rollout = dict(zip(counted, leave_one_out(rewards, weights).tolist(), strict=True))
    return [scale * by_rollout.get(rollout, 0.0) for rollout in rollouts]


def credit(
    groups: Sequence[Group], objective: Objective, mask_truncated: bool = False, rewards: Mapping[Rollout, float] = {}
) -> list[Sample]:
    """A sample for every rollout of the batch, in order. Those that teach nothing count in the loss's denominator.

    A whole episode has one advantage, and a sample for each of its prompts. The objective is shown any `rewards` in
    place of the rollouts' own.
    """
    samples, kept = [], [group for group in groups if not group.dropped]
    objective.begin_batch(shown := [_with_rewards(group, rewards) for group in kept] if rewards else kept)
    for group, as_shown in zip(kept, shown, strict=True):
        by_rollout: dict[Rollout, float] = {}
        if len(scored := group.scored) > 1:
            given = _numbers(objective.advantages(as_shown), len(scored), objective, "advantages", "`group.scored`")
            by_rollout = dict(zip(scored, given, strict=True))
        for rollout in group.rollouts:
            weight, advantage = group.weight * rollout.weight, group.weight * by_rollout.get(rollout, 0.0)
            parts = [(move.policy, move.rollouts[0]) for move in rollout.moves] or [(group.policy, rollout)]
            for policy, part in parts:
                trained = weight > 0 and (part.finish == "stop" or (part.finish == "length" and not mask_truncated))
                tokens, mask = _sequence(part, trained)
                logprobs = part.logprobs if trained else []
                samples.append(Sample(tokens, mask, advantage, logprobs, policy, part.version, weight, rollout))
    _credit_tokens([sample for sample in samples if sample.logprobs], objective)
    return samples


def _with_rewards(group: Group, rewards: Mapping[Rollout, float]) -> Group:
    return replace(group, rollouts=[replace(r, reward=rewards.get(r, r.reward)) for r in group.rollouts])


def weighed(groups: Sequence[Group], samples: list[Sample], objective: Objective) -> list[Sample]:
    """The samples as the objective's `weigh_samples` leaves them, checked."""
    given: Any = objective.weigh_samples(groups, samples)
    if not (isinstance(given, list) and list(map(type, given)) == [Sample] * len(samples)):
        source = plugins.place_of(objective, "weigh_samples")
        raise EtudeError(f"{source} returned {given!r:.80}. It must give a list of {len(samples)} samples.")
    return given


def _sequence(rollout: Rollout, trained: bool) -> tuple[list[int], list[bool]]:
    """A rollout's tokens in order, with the prompt and any tool results, and the mask of those trained on."""
    mask = rollout.with_inserted([trained] * len(rollout.tokens), lambda _: False)
    return rollout.prompt + rollout.with_inserted(rollout.tokens), [False] * len(rollout.prompt) + mask


def _credit_tokens(samples: list[Sample], objective: Objective) -> None:
    given: Any = objective.token_advantages(samples) if samples else None
    if given is None:
        return
    if not (isinstance(given, Sized) and len(given) == len(samples)):
        source = plugins.place_of(objective, "token_advantages")
        raise EtudeError(f"{source} returned {given!r:.80}. It must give a list for each of {len(samples)} samples.")
    for sample, values in zip(samples, given, strict=True):  # type: ignore[call-overload]
        values = _numbers(values, len(sample.logprobs), objective, "token_advantages", "a sample's trained tokens")
        sample.token_advantages, sample.advantage = values, math.hypot(*values) / math.sqrt(len(values))


def _numbers(given: Any, count: int, objective: Objective, method: str, what: str) -> list[float]:
    with suppress(TypeError, ValueError, RuntimeError):
        values = list(map(float, given))
        if len(values) == count and all(map(math.isfinite, values)):
            return values
    raise EtudeError(
        f"{plugins.place_of(objective, method)} returned {given!r:.80}. It must give a finite number for each of "
        f"{what}, here {count}."
    )
