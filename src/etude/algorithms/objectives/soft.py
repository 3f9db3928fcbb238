"""Objectives that weigh a stale token smoothly, in place of clipping it."""

import math

import torch
from torch import Tensor

from etude.algorithms.objectives.clipped import Clipped
from etude.protocols import MAX_LOG_RATIO, Tokens

LEAST_RATIO = 1e-8


class Sapo(Clipped):
    """SAPO (arXiv 2511.20347): a sigmoid gate on the ratio, which closes sooner for negative advantages."""

    def __init__(self, temperature_positive: float = 1.0, temperature_negative: float = 1.05) -> None:
        super().__init__("mean", "group", "token", "sequence-mean")
        self._temperatures = float(temperature_positive), float(temperature_negative)

    def loss(self, tokens: Tokens) -> Tensor:
        temperature = torch.where(tokens.advantages > 0, *self._temperatures)
        return -4 / temperature * torch.sigmoid(temperature * (self.ratios(tokens) - 1)) * tokens.advantages


class Vespo(Clipped):
    """VESPO (arXiv 2602.10693): a rollout's whole ratio w is reshaped to w^k exp(λ (1 - w)), and held constant."""

    def __init__(
        self,
        k_positive: float = 2.0,
        lambda_positive: float = 3.0,
        k_negative: float = 3.0,
        lambda_negative: float = 2.0,
    ) -> None:
        super().__init__("mean", "group", "token", "token-mean")
        self._powers = float(k_positive), float(k_negative)
        self._decays = float(lambda_positive), float(lambda_negative)

    def loss(self, tokens: Tokens) -> Tensor:
        """The sampler's importance weights are a part of w, so they are taken back out of the gradient."""
        importance = torch.ones_like(tokens.advantages) if tokens.importance is None else tokens.importance
        kept, importance = importance > 0, importance.clamp(min=LEAST_RATIO)
        log_ratios = (tokens.logprobs.detach() - tokens.old_logprobs + importance.log()) * kept
        log_ratio = tokens.sums(log_ratios).clamp(math.log(LEAST_RATIO), MAX_LOG_RATIO)[tokens.rollout]
        power, decay = (torch.where(tokens.advantages >= 0, *pair) for pair in (self._powers, self._decays))
        weight = (power * log_ratio - decay * log_ratio.expm1()).exp() * kept / importance
        return -weight * tokens.advantages * tokens.logprobs
