"""The supervised update: cross-entropy on demonstrations, as a mean over their replies' tokens."""

from contextlib import suppress

import torch
from torch import Tensor

from etude.learner.optimizer import Optimizer, Overflow
from etude.learner.scoring import Scorer
from etude.learner.steering import Slopes, SteeredRate
from etude.models.policy import Policy
from etude.types import Sample


class ImitationLearner:
    """It shares the optimiser of the policy's `Learner`, whose checkpoints therefore hold its progress."""

    def __init__(self, policy: Policy, scorer: Scorer, optimizer: Optimizer) -> None:
        self._processes, self._scorer, self._optimizer = policy.processes, scorer, optimizer
        self._device = policy.device
        self._processes.register(self)

    def step(self, samples: list[Sample], rate: float, steering: SteeredRate | None = None) -> dict[str, float]:
        """With `steering`, `rate` is a share of the steered rate, at which a batch loses a set share of its loss."""
        return self._processes.run_on_all(self._step, samples, rate, steering)

    def _step(self, samples: list[Sample], rate: float, steering: SteeredRate | None) -> dict[str, float]:
        tokens, report = sum(sum(sample.mask) for sample in samples), {"lr": rate}

        def backpropagate(batches: list[list[Sample]]) -> Tensor:
            total = torch.zeros((), device=self._device)
            for batch in batches:
                self._optimizer.backward(loss := -self._scorer(batch).sum() / tokens)
                total += loss.detach()
            return total

        def steer(slopes: Slopes) -> float:
            assert steering
            steering.steer(report["loss"], slopes)
            report["lr"] = rate * steering.rate
            return report["lr"]

        local = samples[self._processes.rank :: self._processes.size]
        while True:
            report["loss"] = sum(self._processes.gather(self._scorer.within_memory(local, backpropagate).item()))
            with suppress(Overflow):
                return {"grad_norm": self._optimizer.step(steer if steering else rate)} | report
