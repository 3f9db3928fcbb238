"""AdamW on a policy's fp32 masters, with clipping and learning-rate schedules."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from etude.errors import EtudeError
from etude.models.adam import moments, restore_moments
from etude.models.policy import Policy
from etude.types import State

# One bad batch must not end a run, since resuming would meet it again.
MAX_SKIPPED = 3


@dataclass(frozen=True)
class Schedule:
    peak: float
    steps: int
    shape: Literal["constant", "linear", "cosine"] = "constant"
    warmup: int = 0

    def __call__(self, done: int) -> float:
        """The rate of the step that follows `done` steps. It is never zero: a step costs rollouts."""
        if done < self.warmup:
            return self.peak * (done + 1) / self.warmup
        progress = (done - self.warmup) / max(1, self.steps - self.warmup)
        shares = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
        return self.peak * shares[self.shape]


class Optimizer:
    def __init__(
        self, policy: Policy, betas: tuple[float, float] = (0.9, 0.999), weight_decay: float = 0, max_norm: float = 1
    ) -> None:
        self._policy = policy
        self._max_norm = max_norm
        self._skipped = 0
        masters = list(policy.masters.values())
        self._adam = torch.optim.AdamW(
            [
                {"params": [master for master in masters if master.ndim > 1], "weight_decay": weight_decay},
                {"params": [master for master in masters if master.ndim <= 1], "weight_decay": 0.0},
            ],
            betas=betas,
            fused=True,
        )

    def backward(self, loss: Tensor) -> None:
        """Micro-batches' gradients add up in fp32."""
        loss.backward()
        self._policy.collect_gradients()

    def step(self, rate: float) -> float:
        """Apply and clear the gradient. Returns its norm before clipping, or NaN if it had to be skipped."""
        norm = self._policy.combine_gradients()
        grads = [master.grad for master in self._policy.masters.values() if master.grad is not None]
        if not math.isfinite(norm):
            self._adam.zero_grad()
            self._skipped += 1
            if self._skipped >= MAX_SKIPPED:
                raise EtudeError(
                    f"The gradient was not finite {MAX_SKIPPED} times in a row, and was not applied. The last "
                    "checkpoint is whole. Check the rewards' scale, or start again with a lower optim.lr."
                )
            return math.nan
        self._skipped = 0
        if 0 < self._max_norm < norm:
            torch._foreach_mul_(grads, self._max_norm / norm)
        for group in self._adam.param_groups:
            group["lr"] = rate
        self._adam.step()
        self._adam.zero_grad()
        self._policy.refresh()
        return norm

    def state(self) -> State:
        return moments(self._adam, self._policy.masters)

    def restore(self, state: State) -> None:
        restore_moments(self._adam, self._policy.masters, state)
