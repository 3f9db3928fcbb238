"""A policy's log-probabilities and hidden states for given tokens, for an engine that holds no model."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from etude.learner.scoring import Scorer, Statistic
from etude.models.policy import Policy
from etude.types import Sample


class DistributedScorer:
    """Scores samples on all processes, and returns the results to the main one."""

    def __init__(self, policy: Policy, batch_tokens: int) -> None:
        self._policy, self._processes = policy, policy.processes
        self._batch_tokens = batch_tokens
        self._processes.register(self)

    def logprobs(self, samples: Sequence[Sample], temperature: float) -> list[float]:
        return self._processes.run_on_all(self._logprobs, samples, temperature)

    def last_states(self, sequences: Sequence[list[int]]) -> list[NDArray[np.float32]]:
        return self._processes.run_on_all(self._last_states, sequences)

    def statistics(self, samples: Sequence[Sample], temperature: float, statistic: Statistic) -> list[list[float]]:
        """For each sample, the statistic of the distribution that each of its trained tokens came from."""
        bare = [replace(sample, rollout=None) for sample in samples]
        return self._processes.run_on_all(self._statistics, bare, temperature, statistic)

    def _statistics(self, samples: Sequence[Sample], temperature: float, statistic: Statistic) -> list[list[float]]:
        scorer, own = Scorer(self._policy, temperature, self._batch_tokens), self._share(samples)
        values: dict[Sample, torch.Tensor] = {}
        for batch in scorer.batches(own):
            lengths = [sum(sample.mask) for sample in batch]
            values.update(zip(batch, scorer.statistics(batch, statistic).cpu().split(lengths), strict=True))
        return [each for share in self._processes.gather([values[sample].tolist() for sample in own]) for each in share]

    def _share(self, samples: Sequence[Sample]) -> Sequence[Sample]:
        rank, size = self._processes.rank, self._processes.size
        return samples[len(samples) * rank // size : len(samples) * (rank + 1) // size]

    def _logprobs(self, samples: Sequence[Sample], temperature: float) -> list[float]:
        return torch.cat(Scorer(self._policy, temperature, self._batch_tokens).each(samples)).tolist()

    @torch.no_grad()
    def _last_states(self, sequences: Sequence[list[int]]) -> list[NDArray[np.float32]]:
        scorer, processes = Scorer(self._policy, 1.0, self._batch_tokens), self._processes
        samples = self._share([Sample(sequence, [False] * len(sequence), 0.0) for sequence in sequences])
        batches = scorer.batches(samples)
        rows = torch.cat([*map(scorer.last_states, batches)]).float().cpu().numpy() if batches else ()
        states = dict(zip((sample for batch in batches for sample in batch), rows, strict=True))
        return [state for share in processes.gather([states[sample] for sample in samples]) for state in share]
