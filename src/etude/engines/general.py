"""Sampling through `transformers`' own `generate`, for models that the fast path does not fit."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from etude.engines.request import Request, by_rotary_regime, keep_hidden
from etude.engines.sampler import choose
from etude.errors import is_out_of_memory
from etude.models.compatibility import plain_logits, probe_tokens
from etude.models.policy import Policy
from etude.types import Rollout, Sampling

MAX_ROWS = 128


class GeneralEngine:
    def __init__(self, policy: Policy, cache_tokens: int) -> None:
        self._policy = policy
        self._cache_tokens = cache_tokens
        self._version = 0
        self._hidden: Tensor | None = None
        self._probe(policy.current_code())

    def _probe(self, code: object) -> None:
        """Test whether `generate` may pad, and use its cache. With some architectures and hooks, either changes it."""
        self._code, tokens = code, probe_tokens(self._policy.network, 12)
        self._pads = self._agrees([tokens[:3], tokens[3:]])
        self._caches = self._pads or self._agrees([tokens[:6], tokens[6:]])

    def sync(self, version: int) -> None:
        self._version = version

    def generate(self, rollouts: Sequence[Rollout], sampling: Sampling, pause_at: int | None = None) -> None:
        if (code := self._policy.current_code()) != self._code:
            self._probe(code)
        with nullcontext() if pause_at is None else self._watching_head():
            for _, requests in by_rotary_regime(rollouts, self._policy, sampling, pause_at, self._version):
                self._extend(requests, sampling)

    def _extend(self, requests: list[Request], sampling: Sampling) -> None:
        requests.sort(key=lambda request: request.length)
        longest = requests[-1].length + max(request.remaining for request in requests)
        rows = max(1, min(MAX_ROWS, self._cache_tokens // longest))
        # With padding, one row's reply could carry another row past the model's last position, or out of its regime.
        limit = min(self._policy.context or longest, self._policy.rotary.longest(requests[-1].length) + 1)
        pads = self._pads and longest <= limit
        by_length = (list(same) for _, same in groupby(requests, lambda request: request.length))
        for alike in [requests] if pads else by_length:
            for start in range(0, len(alike), rows):
                (self._run if self._caches else self._run_uncached)(alike[start : start + rows], sampling)

    @contextmanager
    def _watching_head(self) -> Iterator[None]:
        """Keep the output layer's input in `_hidden`. A model that never calls that layer shows no hidden state."""
        head = self._policy.network.get_output_embeddings() or nn.Identity()
        try:
            with head.register_forward_pre_hook(lambda _, inputs: setattr(self, "_hidden", inputs[0][:, -1])):
                yield
        finally:
            self._hidden = None

    def _advance(self, requests: list[Request], logits: Tensor, sampling: Sampling) -> Tensor:
        draws = [1.0 if request.done else float(request.draws[len(request.rollout.tokens)]) for request in requests]
        chosen, logprobs = choose(logits, torch.tensor(draws).to(logits.device, torch.float32), sampling)
        for request, token, logprob in zip(requests, chosen.tolist(), logprobs.tolist(), strict=True):
            request.append(token, logprob)
        if self._hidden is not None:
            keep_hidden([[request] for request in requests], self._hidden)
        return chosen

    def _run(self, requests: list[Request], sampling: Sampling) -> None:
        model, device = self._policy.network, self._policy.device
        sequences = [request.sequence for request in requests]
        width = max(map(len, sequences))
        rows = [[0] * (width - len(row)) + row for row in sequences]
        mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in sequences], device=device)

        def force_our_choice(_: Tensor, logits: Tensor) -> Tensor:
            chosen = self._advance(requests, logits, sampling)
            if len(inputs) > 1 and self._policy.vision:
                chosen = self._policy.vision.processor.without_placeholders(chosen)
            return torch.full_like(logits, -torch.inf).scatter_(1, chosen[:, None], 0)

        def all_done(*_: Any, **__: Any) -> Tensor:
            return torch.full((len(requests),), all(request.done for request in requests), device=device)

        # The model's defaults, such as a repetition penalty, would change the distribution.
        defaults, model.generation_config = model.generation_config, GenerationConfig(pad_token_id=0)
        try:
            with self._policy.plain_inputs(rows) as inputs:
                model.generate(
                    **inputs,
                    attention_mask=mask,
                    max_new_tokens=max(1, *(request.remaining for request in requests)),
                    logits_processor=LogitsProcessorList([force_our_choice]),
                    stopping_criteria=StoppingCriteriaList([all_done]),
                )
        finally:
            model.generation_config = defaults

    @torch.no_grad()
    def _run_uncached(self, requests: list[Request], sampling: Sampling) -> None:
        while requests := [request for request in requests if not request.done]:
            with self._policy.plain_inputs([request.sequence for request in requests]) as inputs:
                self._advance(requests, plain_logits(self._policy.outermost, **inputs)[:, -1], sampling)

    @torch.no_grad()
    def _agrees(self, prompts: list[list[int]]) -> bool:
        """Whether `generate` on this batch gives the log-probabilities of a plain forward pass."""
        requests = [Request(Rollout(prompt, seed), self._policy, 4, None) for seed, prompt in enumerate(prompts)]
        try:
            self._run(requests, Sampling(4))
        except Exception as error:  # Any failure in an architecture's own code means the same thing.
            if is_out_of_memory(error):
                raise
            return False
        for request in requests:
            tokens = torch.tensor([request.sequence], device=self._policy.device)
            logprobs = plain_logits(self._policy.outermost, tokens)[0, :-1].float().log_softmax(-1)
            plain = logprobs.gather(1, tokens[0, 1:, None])[len(request.rollout.prompt) - 1 :, 0].cpu()
            gap = (plain - torch.tensor(request.rollout.logprobs)).abs().mean()
            if not gap < (1e-3 if self._policy.dtype == torch.float32 else 0.25):
                return False
        return True
