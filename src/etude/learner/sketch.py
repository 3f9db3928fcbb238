"""Single samples' gradients, shrunk to a size that can be kept, with their inner products intact."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from etude.learner.scoring import Scorer
from etude.models.policy import Policy
from etude.types import Sample

# A prime, so that no matrix's rows line up with it.
SIZE = 32_749


class Sketcher:
    """A count sketch: each weight's gradient is given a random sign and added to one of `size` sums.

    An inner product's error has mean zero and is about 1/√size of the norms. With fewer weights than sums, it is exact.
    """

    def __init__(self, policy: Policy, scorer: Scorer, size: int = SIZE) -> None:
        self._weights = list(policy.trained.values())
        self._scorer = scorer
        self._size = size
        generator = torch.Generator().manual_seed(0)
        self._signs = [
            torch.randint(2, (weight.numel(),), generator=generator, dtype=torch.int8).mul_(2).sub_(1).to(weight.device)
            for weight in self._weights
        ]

    def __call__(self, samples: Sequence[Sample]) -> Tensor:
        """A sketch of the gradient of each sample's log-probability, on the CPU. Each takes a backward pass."""
        sketches = torch.zeros(len(samples), self._size, device=self._weights[0].device)
        for sketch, sample in zip(sketches, samples, strict=True):
            if any(sample.mask):
                logprob = self._scorer([sample]).sum()
                sketch += self._fold(torch.autograd.grad(logprob, self._weights, materialize_grads=True))
        return sketches.cpu()

    def _fold(self, grads: Sequence[Tensor]) -> Tensor:
        total, offset = torch.zeros(self._size, device=grads[0].device), 0
        for grad, signs in zip(grads, self._signs, strict=True):
            signed = pad(grad.flatten() * signs, (offset, -(offset + len(signs)) % self._size))
            total += signed.view(-1, self._size).sum(0, dtype=torch.float32)
            offset = (offset + len(signs)) % self._size
        return total
