"""The clipped policy-gradient loss. RLOO, GRPO, Dr. GRPO, DAPO and GSPO each make its choices differently."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from etude.algorithms.credit import STD_EPSILON, advantages
from etude.protocols import Average, Objective, Run, Tokens, ratio_of
from etude.types import Group

SETTINGS = {"clip_low", "clip_high", "max_ratio", "ratio", "average", "scale_rewards"}


@dataclass
class Clipped(Objective):
    baseline: Literal["leave-one-out", "mean"] = "mean"
    scale_rewards: Literal["none", "group", "batch", "advantages"] = "group"
    ratio: Literal["token", "sequence", "geometric-mean"] = "token"
    average: Average = "token-mean"
    clip_low: float = 0.2
    clip_high: float = 0.2
    max_ratio: float = math.inf
    _batch_spread: float = 0.0

    def setup(self, run: Run) -> None:
        vars(self).update(run.config.objective.model_dump(include=SETTINGS, exclude_none=True))
        is_linear = self.scale_rewards == "none" and self.average in ("sequence-sum", "fixed-length")
        self.unbiased = type(self) is Clipped and is_linear

    def begin_batch(self, groups: Sequence[Group]) -> None:
        if self.scale_rewards in ("batch", "advantages"):
            of_rewards = self.scale_rewards == "batch"
            values = [value for group in groups for value in (group.rewards if of_rewards else self._gaps(group))]
            self._batch_spread = statistics.stdev(values) if len(values) > 1 else 0.0

    def advantages(self, group: Group) -> Sequence[float]:
        if self.scale_rewards == "none":
            return self._gaps(group)
        spread = statistics.stdev(group.rewards) if self.scale_rewards == "group" else self._batch_spread
        return [gap / (spread + STD_EPSILON) for gap in self._gaps(group)]

    def _gaps(self, group: Group) -> list[float]:
        """Each scored rollout's reward minus the baseline."""
        by_rollout = dict(zip(group.rollouts, advantages(group.rollouts, self.baseline), strict=True))
        return [by_rollout[rollout] for rollout in group.scored]

    def log_ratio_sums(self, tokens: Tokens) -> Tensor:
        """Each rollout's log-ratio, which is the sum of its tokens'."""
        return tokens.sums(tokens.logprobs - tokens.old_logprobs)

    def ratios(self, tokens: Tokens) -> Tensor:
        """The ratio at each token, which is the token's own or its rollout's, as `ratio` says."""
        if self.ratio == "token":
            return tokens.ratio
        sums = self.log_ratio_sums(tokens)
        return ratio_of(sums / tokens.lengths if self.ratio == "geometric-mean" else sums)[tokens.rollout]

    def loss(self, tokens: Tokens) -> Tensor:
        ratio, advantage = self.ratios(tokens), tokens.advantages
        free = ratio.clamp(max=self.max_ratio) * advantage
        held = ratio.clamp(1 - self.clip_low, 1 + self.clip_high) * advantage
        tokens.metrics["clipped"] = clipped = held < free
        losses = -torch.where(clipped, held, free)
        if self.ratio != "sequence":
            return losses
        # The whole ratio's gradient already reaches every token, so a rollout's loss counts once, at its first.
        firsts = tokens.lengths.cumsum(0) - tokens.lengths
        return torch.zeros_like(losses).index_copy(0, firsts, losses[firsts])
