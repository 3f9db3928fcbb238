"""The supervised update: cross-entropy on demonstrations, as a mean over their replies' tokens."""

from contextlib import suppress

import torch
from torch import Tensor

from etude.learner.optimizer import Optimizer, Overflow
from etude.learner.scoring import Scorer
from etude.learner.steering import Slopes, SteeredRate
from etude.models.policy import Policy
from etude.types import Sample

# Steering takes the whole loss for learnable, and so asks too much of free text. Its rate is held under this over the
# model's width, which is near the rates that are usual for fine-tuning, and under so many times that for an adapter.
RATE_BY_WIDTH, ADAPTER_FACTOR = 0.08, 10


class ImitationLearner:
    """It shares the optimiser of the policy's `Learner`, whose checkpoints therefore hold its progress."""

    def __init__(self, policy: Policy, scorer: Scorer, optimizer: Optimizer) -> None:
        self._processes, self._scorer, self._optimizer = policy.processes, scorer, optimizer
        self._device = policy.device
        width = policy.network.get_input_embeddings().weight.shape[1]
        self._highest_rate = RATE_BY_WIDTH / width * (ADAPTER_FACTOR if policy.has_adapter else 1)
        self._processes.register(self)

    def step(self, samples: list[Sample], rate: float, steering: SteeredRate | None = None) -> dict[str, float]:
        """With `steering`, `rate` is a share of the steered rate, which is in proportion to the loss."""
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
            report["lr"] = rate * min(steering.rate, self._highest_rate)
            return report["lr"]

        local = samples[self._processes.rank :: self._processes.size]
        while True:
            report["loss"] = sum(self._processes.gather(self._scorer.within_memory(local, backpropagate).item()))
            with suppress(Overflow):
                return {"grad_norm": self._optimizer.step(steer if steering else rate)} | report

    def finish(self) -> None:
        """Forget Adam's moments, which the updates that follow have no use for."""
        self._processes.run_on_all(self._finish)

    def _finish(self) -> None:
        self._optimizer.reset()
