"""Learning-rate schedules. Their shapes are transformers'."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from etude.errors import EtudeError, brief


def scheduler(name: str, rate: float, warmup: int, steps: int, options: Mapping[str, Any]) -> Any:
    """One of transformers' schedulers, on an optimiser that only holds the rate."""
    from transformers import get_scheduler

    try:
        return get_scheduler(name, torch.optim.SGD([torch.zeros(())], rate), warmup, steps, dict(options))
    except (TypeError, ValueError) as error:
        raise EtudeError(f"The schedule '{name}' cannot be made with the options {options} ({brief(error)})") from error


@dataclass(frozen=True)
class Schedule:
    peak: float
    steps: int
    shape: str = "constant"
    warmup: int = 0
    floor: float = 0.0
    """The share of the peak that the rate falls to."""
    by_update: bool = False
    """Whether to count as transformers does: `steps` are updates, none is skipped, and the warm-up starts from zero."""
    options: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def _share(self) -> Callable[[int], float]:
        if self.shape == "constant":
            return lambda done: min(1.0, done / self.warmup) if self.warmup else 1.0
        made = scheduler(self.shape, self.peak, self.warmup, self.steps, self.options)
        share: Callable[[int], float] = made.lr_lambdas[0]
        return share

    def __call__(self, done: int) -> float:
        """The learning rate of the step that follows `done` steps."""
        if done < self.warmup:
            return self.peak * (self._share(done) if self.by_update else (done + 1) / self.warmup)
        return self.peak * (self.floor + (1 - self.floor) * self._share(done))
