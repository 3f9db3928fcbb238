"""Sampling through `transformers`' own `generate`, for models that the fast path does not fit."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from etude.engines.sampling import Job, choose, open_jobs, record
from etude.models.fit import disagree, probe_tokens
from etude.models.policy import Policy
from etude.types import Rollout, Sampling

MAX_ROWS = 128


class GeneralEngine:
    def __init__(self, policy: Policy, batch_tokens: int) -> None:
        self._policy = policy
        self._batch_tokens = batch_tokens
        self._version = 0
        self._pads = self._ignores_padding()

    def sync(self, version: int) -> None:
        self._version = version

    def generate(self, rollouts: Sequence[Rollout], sampling: Sampling, pause_at: int | None = None) -> None:
        jobs = open_jobs(rollouts, self._policy, sampling, pause_at, self._version)
        if not jobs:
            return
        jobs.sort(key=lambda job: len(job.sequence))
        longest = len(jobs[-1].sequence) + max(job.room for job in jobs)
        rows = max(1, min(MAX_ROWS, self._batch_tokens // longest))
        # With padding, one row's reply could carry another row past the model's last position.
        pads = self._pads and longest <= (self._policy.context or longest)
        for alike in [jobs] if pads else [list(same) for _, same in groupby(jobs, lambda job: len(job.sequence))]:
            for start in range(0, len(alike), rows):
                self._run(alike[start : start + rows], sampling)

    def _run(self, jobs: list[Job], sampling: Sampling) -> None:
        model, device = self._policy.network, self._policy.device
        sequences = [job.sequence for job in jobs]
        width = max(map(len, sequences))
        tokens = torch.tensor([[0] * (width - len(row)) + row for row in sequences], device=device)
        mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in sequences], device=device)

        def force_our_choice(_: Tensor, logits: Tensor) -> Tensor:
            draws = torch.tensor([1.0 if job.done else job.next_draws(1)[0] for job in jobs], dtype=torch.float32)
            chosen, logprobs = choose(logits, draws.to(device), sampling)
            record(jobs, chosen, logprobs)
            return torch.full_like(logits, -torch.inf).scatter_(1, chosen[:, None], 0)

        def all_done(*_: Any, **__: Any) -> Tensor:
            return torch.full((len(jobs),), all(job.done for job in jobs), device=device)

        # The model's defaults, such as a repetition penalty, would change the distribution.
        defaults, model.generation_config = model.generation_config, GenerationConfig(pad_token_id=0)
        try:
            model.generate(
                input_ids=tokens,
                attention_mask=mask,
                max_new_tokens=max(job.room for job in jobs),
                logits_processor=LogitsProcessorList([force_our_choice]),
                stopping_criteria=StoppingCriteriaList([all_done]),
            )
        finally:
            model.generation_config = defaults

    def _ignores_padding(self) -> bool:
        """Some architectures let padding into their state or their positions."""
        tokens = probe_tokens(self._policy.network, 12)
        alone, beside = Rollout(tokens[:3], 0), Rollout(tokens[:3], 0)
        for rollouts in ([alone], [beside, Rollout(tokens[3:], 0)]):
            self._run([Job(rollout, self._policy, 3, None) for rollout in rollouts], Sampling(3, temperature=0))
        return alone.tokens == beside.tokens and not disagree(
            torch.tensor(beside.logprobs).exp(), torch.tensor(alone.logprobs).exp(), self._policy.dtype
        )
