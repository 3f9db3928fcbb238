"""What the learner adds to any objective: the importance correction, the KL term and the entropy bonus."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from etude.protocols import MAX_LOG_RATIO


@dataclass(frozen=True)
class Correction:
    """Truncated importance weights, for tokens that another program, or an older version, sampled."""

    per_token: bool = True
    cap: float = 2.0
    masks: bool = False
    """Whether a weight over the cap becomes zero, and not the cap."""

    def __call__(self, logprobs_t: Tensor, gaps_t: Tensor, lengths_s: Tensor) -> tuple[Tensor, Tensor]:
        """The same values with weighted gradients, and how many tokens met the cap. A gap is log(ours / theirs)."""
        if not self.per_token:
            owner_t = torch.repeat_interleave(lengths_s, output_size=len(gaps_t))
            gaps_t = gaps_t.new_zeros(len(lengths_s)).index_add(0, owner_t, gaps_t)[owner_t]
        weights, fixed = gaps_t.exp(), logprobs_t.detach()
        over = weights > self.cap
        return fixed + weights.masked_fill(over, 0.0 if self.masks else self.cap) * (logprobs_t - fixed), over.sum()


@dataclass(frozen=True)
class Regularisers:
    kl: float = 0.0
    kl_form: Literal["loss", "weighted", "reward"] = "loss"
    """A term of the loss; that term times the token's ratio; or a penalty that the loop takes off the reward."""
    reference_every: int = 0
    reference_mix: float = 0.6
    """Every so many updates, the KL's reference moves this share of the way to the policy."""
    entropy: float = 0.0
    router_loss: float = 0.0

    @property
    def kl_in_loss(self) -> float:
        return 0.0 if self.kl_form == "reward" else self.kl


def kl_estimate(logprobs: Tensor, reference: Tensor) -> Tensor:
    """An unbiased, never negative estimate of KL(policy ‖ reference) at each token."""
    gap = (reference - logprobs).clamp(max=MAX_LOG_RATIO)
    return gap.expm1() - gap
