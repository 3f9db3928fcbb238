"""The log-probabilities of samples' trained tokens, in micro-batches."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from etude.learner.head import token_logprobs
from etude.models.attention import hidden_states
from etude.models.fit import plain_logits
from etude.models.packing import Packing, packed_batches
from etude.models.policy import Policy
from etude.types import Sample


class Scorer:
    def __init__(self, policy: Policy, temperature: float, batch_tokens: int) -> None:
        self._policy = policy
        self._temperature = temperature
        self._batch_tokens = batch_tokens

    def batches(self, samples: Sequence[Sample]) -> Iterator[list[Sample]]:
        if not self._policy.misfit:
            yield from packed_batches(samples, lambda sample: sample.tokens, self._batch_tokens)
            return
        ordered = sorted(samples, key=lambda sample: -len(sample.tokens))
        start = 0
        while start < len(ordered):
            rows = max(1, self._batch_tokens // len(ordered[start].tokens))
            yield ordered[start : start + rows]
            start += rows

    def __call__(self, batch: Sequence[Sample]) -> Tensor:
        """One value for each trained token, the samples end to end."""
        return self._padded(batch) if self._policy.misfit else self._packed(batch)

    @torch.no_grad()
    def each(self, samples: Sequence[Sample]) -> list[Tensor]:
        """A tensor for each sample, without gradients."""
        scored: dict[Sample, Tensor] = {sample: torch.empty(0) for sample in samples}
        for batch in self.batches([sample for sample in samples if any(sample.mask)]):
            scored.update(zip(batch, self(batch).split([sum(sample.mask) for sample in batch]), strict=True))
        return [scored[sample] for sample in samples]

    def _packed(self, batch: Sequence[Sample]) -> Tensor:
        model = self._policy.network
        packing = Packing([sample.tokens[:-1] for sample in batch], self._policy.device)
        trained = np.concatenate([sample.mask[1:] for sample in batch])
        states = np.concatenate(packing.paths)[trained]
        targets = np.concatenate([sample.tokens[1:] for sample in batch])[trained]
        hidden = hidden_states(model, packing, fuse_norms=True)
        return token_logprobs(hidden, model.get_output_embeddings(), states, targets, self._temperature)

    def _padded(self, batch: Sequence[Sample]) -> Tensor:
        # Padding on the right needs no mask: a causal model cannot look ahead. It repeats a real token,
        # because a pad token's zero embedding gives some architectures a NaN gradient.
        width = max(len(sample.tokens) for sample in batch)
        device = self._policy.device
        tokens = torch.tensor([s.tokens + s.tokens[-1:] * (width - len(s.tokens)) for s in batch], device=device)
        trained = torch.tensor([s.mask + [False] * (width - len(s.mask)) for s in batch], device=device)[:, 1:]
        logits = plain_logits(self._policy.network, tokens)
        logprobs: Tensor = (logits[:, :-1][trained].float() / self._temperature).log_softmax(-1)
        return logprobs.gather(1, tokens[:, 1:][trained][:, None])[:, 0]
