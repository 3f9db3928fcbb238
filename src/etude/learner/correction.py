"""What the learner adds to any objective: the importance correction, the KL term and the entropy bonus."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from etude.protocols import MAX_LOG_RATIO
from etude.types import State


@dataclass(frozen=True)
class Correction:
    """Truncated importance weights, for tokens that another program, or an older version, sampled."""

    per_token: bool = True
    cap: float = 2.0
    masks: bool = False
    """Whether a weight over the cap or under the floor becomes zero, and not that bound."""
    floor: float = 0.0

    def weights(self, gaps_t: Tensor, lengths_s: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's weight, and whether it met a bound. A gap is log(learner's probability / sampler's)."""
        if not self.per_token:
            owner_t = torch.repeat_interleave(lengths_s, output_size=len(gaps_t))
            gaps_t = gaps_t.new_zeros(len(lengths_s)).index_add(0, owner_t, gaps_t)[owner_t]
        ratios = gaps_t.exp()
        outside = (ratios > self.cap) | (ratios < self.floor)
        return ratios.masked_fill(outside, 0.0) if self.masks else ratios.clamp(self.floor, self.cap), outside

    def __call__(self, logprobs_t: Tensor, gaps_t: Tensor, lengths_s: Tensor) -> tuple[Tensor, Tensor]:
        """The log-probabilities, unchanged but with weighted gradients, and the number of tokens that met a bound."""
        (weights, outside), fixed = self.weights(gaps_t, lengths_s), logprobs_t.detach()
        return fixed + weights * (logprobs_t - fixed), outside.sum()


@dataclass(frozen=True)
class Regularisers:
    kl: float = 0.0
    kl_form: Literal["loss", "weighted", "reward"] = "loss"
    """Whether the KL is a term of the loss, that term times the token's ratio, or a penalty taken off the reward."""
    reference_every: int = 0
    reference_mix: float = 0.6
    """After every `reference_every` updates, the KL's reference moves this share of the way to the policy."""
    entropy: float = 0.0
    entropy_target: float | None = None
    entropy_step: float = 0.005
    entropy_range: Sequence[float] = (0.0, 1.0)
    router_loss: float = 0.0

    @property
    def kl_in_loss(self) -> float:
        return 0.0 if self.kl_form == "reward" else self.kl


class EntropyBonus:
    """The entropy bonus. With a target, it is paid only after an update whose entropy was at most that.

    Its weight rises by a step after such an update, and falls after any other (Skywork-OR1, arXiv 2505.22312).
    """

    def __init__(self, settings: Regularisers) -> None:
        self._settings = settings
        self.adapts = settings.entropy_target is not None
        self.is_used = self.adapts or bool(settings.entropy)
        self._weight, self._is_paid = settings.entropy, not self.adapts

    @property
    def paid(self) -> float:
        """The bonus's weight in the next update's loss."""
        return self._weight * self._is_paid

    def observe(self, entropy: float) -> float:
        """Take an update's mean entropy, and return the new weight."""
        step, (least, most) = self._settings.entropy_step, self._settings.entropy_range
        self._is_paid = entropy <= (self._settings.entropy_target or 0.0)
        self._weight = min(self._weight + step, most) if self._is_paid else max(self._weight - step, least)
        return self._weight

    def state(self) -> State:
        return {"entropy_bonus": [self._weight, self._is_paid]} if self.adapts else {}

    def restore(self, state: State) -> None:
        if self.adapts:
            self._weight, self._is_paid = state["entropy_bonus"]


def kl_estimate(logprobs: Tensor, reference: Tensor) -> Tensor:
    """An unbiased, never negative estimate of KL(policy ‖ reference) at each token."""
    gap = (reference - logprobs).clamp(max=MAX_LOG_RATIO)
    return gap.expm1() - gap
