"""The policy-gradient objectives: one clipped loss, with four choices made differently."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

# exp() of a log-ratio past this is no longer a useful weight, and soon overflows.
MAX_LOG_RATIO = 20.0


@dataclass(frozen=True)
class Objective:
    baseline: Literal["leave-one-out", "mean", "standardised"]
    ratio: Literal["token", "sequence", "geometric-mean"]
    average: Literal["sequence-sum", "sequence-mean", "token-mean", "fixed-length"]
    clip_low: float = 0.2
    clip_high: float = 0.2
    kl: float = 0.0

    def token_weight(self, length: int, sequences: int, tokens: int, max_tokens: int) -> float:
        """The weight of each token of a sequence of `length`, in a batch of `sequences` and `tokens`."""
        denominators = {
            "sequence-sum": sequences,
            "sequence-mean": sequences * length,
            "token-mean": tokens,
            "fixed-length": sequences * max_tokens,
        }
        return 1 / denominators[self.average]

    def loss(
        self, logprobs_t: Tensor, old_t: Tensor, advantages_s: Tensor, weights_s: Tensor, lengths_s: Tensor
    ) -> tuple[Tensor, Tensor]:
        """A micro-batch's share of the loss, and how many of its tokens were clipped."""
        owner_t = torch.repeat_interleave(lengths_s, output_size=len(logprobs_t))
        log_ratio = logprobs_t - old_t
        if self.ratio == "token":
            advantages, weights, counts = advantages_s[owner_t], weights_s[owner_t], torch.ones_like(owner_t)
        else:
            log_ratio = torch.zeros_like(advantages_s).index_add(0, owner_t, log_ratio)
            advantages, weights, counts = advantages_s, weights_s, lengths_s
            if self.ratio == "geometric-mean":
                log_ratio, weights = log_ratio / lengths_s, weights_s * lengths_s
        ratio = log_ratio.clamp(max=MAX_LOG_RATIO).exp()
        free, held = ratio * advantages, ratio.clamp(1 - self.clip_low, 1 + self.clip_high) * advantages
        clipped = held < free
        return -(torch.where(clipped, held, free) * weights).sum(), (counts * clipped).sum()


@dataclass(frozen=True)
class Correction:
    """Truncated importance weights, for tokens that another program, or an older version, sampled."""

    per_token: bool = True
    cap: float = 2.0

    def __call__(self, logprobs_t: Tensor, gaps_t: Tensor, lengths_s: Tensor) -> tuple[Tensor, Tensor]:
        """The same values with weighted gradients, and how many tokens met the cap. A gap is log(ours / theirs)."""
        if not self.per_token:
            owner_t = torch.repeat_interleave(lengths_s, output_size=len(gaps_t))
            gaps_t = gaps_t.new_zeros(len(lengths_s)).index_add(0, owner_t, gaps_t)[owner_t]
        weights, fixed = gaps_t.exp(), logprobs_t.detach()
        return fixed + weights.clamp(max=self.cap) * (logprobs_t - fixed), (weights > self.cap).sum()


def kl_estimate(logprobs: Tensor, reference: Tensor) -> Tensor:
    """An unbiased, never negative estimate of KL(policy ‖ reference) at each token."""
    gap = (reference - logprobs).clamp(max=MAX_LOG_RATIO)
    return gap.expm1() - gap


OBJECTIVES = {
    "rloo": Objective("leave-one-out", "sequence", "sequence-sum"),
    "grpo": Objective("standardised", "token", "sequence-mean"),
    "dr-grpo": Objective("mean", "token", "fixed-length"),
    "dapo": Objective("standardised", "token", "token-mean", clip_high=0.28),
    "gspo": Objective("standardised", "geometric-mean", "sequence-mean", clip_low=3e-4, clip_high=4e-4),
}
