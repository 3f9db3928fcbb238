"""The log-probabilities of samples' trained tokens, in micro-batches."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import compress
from typing import Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from etude.errors import is_out_of_memory
from etude.learner.lm_head import Logits, Matmul, token_logprobs, torch_matmul
from etude.learner.router_loss import packed_router_loss, padded_router_loss
from etude.models import liger
from etude.models.attention import hidden_states
from etude.models.compatibility import plain_logits
from etude.models.hardware import to_device
from etude.models.memory import CHUNK_LOGITS
from etude.models.packing import Packing, packed_batches
from etude.models.policy import Policy
from etude.models.recomputing import recomputing
from etude.types import Sample

# With FSDP, a process that has no samples runs this one, so that all make the same passes.
IDLE = Sample([1, 1], [False, True], 0.0)
RAN_OUT = "Memory ran out in the update, which goes on with"
Result = TypeVar("Result")
Pass = Callable[[Sequence[Sample]], Tensor]
Statistic = Callable[[Tensor], Tensor]
"""A function from rows of log-probabilities over the vocabulary to a number for each row."""


class TrainingPass(Protocol):
    """An engine's own forward and backward pass, which reuses the activations that it saved while sampling."""

    @property
    def is_usable(self) -> bool: ...

    def __call__(self, packing: Packing) -> tuple[Tensor, Logits]: ...

    def matmul(self, left: Tensor, right: Tensor, total: Tensor | None) -> Tensor: ...


class Scorer:
    """Runs a policy on samples: packed if the model allows it, and otherwise padded."""

    def __init__(
        self,
        policy: Policy,
        temperature: float,
        batch_tokens: int,
        recomputes: bool = False,
        tell: Callable[[str], None] = warnings.warn,
        training_pass: TrainingPass | None = None,
    ) -> None:
        self._policy, self._tell, self._training_pass = policy, tell, training_pass
        self._temperature = temperature
        self._batch_tokens = batch_tokens
        self._recomputes = recomputes

    def batches(self, samples: Sequence[Sample]) -> list[list[Sample]]:
        """Split samples into micro-batches. With FSDP every process needs as many, so some may be empty."""
        batches = list(self._batches(samples))
        most = max(self._policy.processes.gather(len(batches))) if self._policy.is_sharded else 0
        return batches + [[]] * (most - len(batches))

    def within_memory(self, samples: Sequence[Sample], work: Callable[[list[list[Sample]]], Result]) -> Result:
        """Have `work` take the gradient of these samples' micro-batches, and begin again if memory runs out."""
        while True:
            batches = self.batches(samples)
            try:
                return work(batches)
            except RuntimeError as error:
                # With FSDP the other processes are waiting inside the pass.
                if not is_out_of_memory(error) or self._policy.is_sharded or not self._use_less(samples, len(batches)):
                    raise
            self._policy.drop_gradients()

    def _use_less(self, samples: Sequence[Sample], batches: int) -> bool:
        """Halve the micro-batch until these samples need more of them, or else turn on gradient checkpointing."""
        usual = self._batch_tokens
        while self._batch_tokens > 1:
            self._batch_tokens //= 2
            if len(self.batches(samples)) > batches:
                self._tell(f"{RAN_OUT} micro-batches of {self._batch_tokens} tokens.")
                return True
        if self._recomputes:
            return False
        self._batch_tokens, self._recomputes = usual, True
        self._tell(f"{RAN_OUT} gradient checkpointing.")
        return True

    def _batches(self, samples: Sequence[Sample]) -> Iterator[list[Sample]]:
        if not self._policy.why_unsupported:
            yield from packed_batches(samples, lambda sample: sample.tokens, self._batch_tokens)
            return
        ordered = sorted(samples, key=lambda sample: -len(sample.tokens))
        start = 0
        while start < len(ordered):
            rows = max(1, self._batch_tokens // len(ordered[start].tokens))
            yield ordered[start : start + rows]
            start += rows

    def with_entropies(self, batch: Sequence[Sample]) -> tuple[Tensor, Tensor]:
        """Each trained token's log-probability, and the entropy of the distribution that it came from."""
        logprobs, entropies = self(batch, entropies=True).unbind(1)
        return logprobs, entropies

    def __call__(self, batch: Sequence[Sample], entropies: bool = False) -> Tensor:
        """The log-probability of each trained token, with the samples end to end."""
        reuses = self._training_pass and not self._recomputes and self._training_pass.is_usable
        training_pass = self._training_pass if reuses else None
        score = self._padded if self._policy.why_unsupported else partial(self._packed, training_pass=training_pass)
        policy, recomputes = self._policy, self._recomputes and torch.is_grad_enabled()
        fusing = liger.fusing(policy.network, policy.device, policy.dtype)
        with fusing(), recomputing(policy.network, fusing) if recomputes else nullcontext():
            return self._per_token(partial(score, entropies=entropies), batch)

    def _pieces(self, sample: Sample) -> Iterator[Sample]:
        """The sample, cut short at the end of each rotary regime, so that a token is scored as it was sampled."""
        rotary, start = self._policy.rotary, 0
        if not rotary.depends_on_length:
            yield sample
            return
        while True in sample.mask[start:]:
            first = sample.mask.index(True, start)
            start = rotary.longest(first) + 1
            yield Sample(sample.tokens[:start], [False] * first + sample.mask[first:start], 0.0)

    def _per_token(self, work: Pass, batch: Sequence[Sample]) -> Tensor:
        return self._by_regime(work, [piece for sample in batch for piece in self._pieces(sample)], per_token=True)

    def _by_regime(self, work: Pass, samples: Sequence[Sample], per_token: bool) -> Tensor:
        """`work`'s results in the samples' order, from a pass for each rotary regime.

        It gives a row for each sample. With `per_token` it gives one for each trained token, and reads no last token.
        """
        policy = self._policy
        if not policy.rotary.depends_on_length:
            return policy.run(partial(work, samples)) if samples else policy.run(partial(work, [IDLE]))[:0]
        regimes: dict[int, list[Sample]] = {}
        for sample in samples:
            regimes.setdefault(policy.rotary.regime(len(sample.tokens) - per_token), []).append(sample)
        # With FSDP every process must make as many passes.
        passes = max(1, *policy.processes.gather(len(regimes))) if policy.is_sharded else max(1, len(regimes))
        results: dict[Sample, Tensor] = {}
        for alike in regimes.values():
            policy.rotary.reset()
            rows = [sum(sample.mask[1:]) if per_token else 1 for sample in alike]
            results.update(zip(alike, policy.run(partial(work, alike)).split(rows), strict=True))
        idle = [policy.run(partial(work, [IDLE]))[:0] for _ in range(passes - len(regimes))]
        return torch.cat([*(results[sample] for sample in samples), *idle])

    def last_states(self, batch: Sequence[Sample]) -> Tensor:
        """The last hidden state of each sample's last token."""
        model = self._policy.network

        def packed(samples: Sequence[Sample]) -> Tensor:
            packing = self._pack([sample.tokens for sample in samples])
            return hidden_states(model, packing)[to_device([path[-1] for path in packing.paths], packing.device)]

        def padded(samples: Sequence[Sample]) -> Tensor:
            sequences = [sample.tokens for sample in samples]
            with self._pad(sequences) as inputs:
                states: Tensor = model.base_model(**inputs, use_cache=False)[0]
            lasts = to_device([len(sequence) - 1 for sequence in sequences], states.device)
            return states[torch.arange(len(sequences), device=states.device), lasts]

        work = padded if self._policy.why_unsupported else packed
        return self._by_regime(work, batch, per_token=False)

    @torch.no_grad()
    def statistics(self, batch: Sequence[Sample], statistic: Statistic) -> Tensor:
        """The statistic of the distribution that each trained token came from, with the samples end to end."""
        policy = self._policy

        def work(samples: Sequence[Sample]) -> Tensor:
            sequences, head = [sample.tokens[:-1] for sample in samples], policy.network.get_output_embeddings()
            places = [np.flatnonzero(sample.mask[1:]) for sample in samples]
            if policy.why_unsupported:
                logits = self._plain_logits(sequences)
                rows, layer = logits.flatten(0, 1), torch.nn.Identity()
                wanted = [row * logits.shape[1] + own for row, own in enumerate(places)]
            else:
                packing = self._pack(sequences)
                rows, layer = hidden_states(policy.network, packing), head
                wanted = [path[own] for path, own in zip(packing.paths, places, strict=True)]
            size = max(1, CHUNK_LOGITS[False] // len(head.weight))
            chunks = to_device(np.concatenate(wanted), policy.device).split(size)
            return torch.cat([statistic((layer(rows[c]).float() / self._temperature).log_softmax(1)) for c in chunks])

        return self._per_token(work, batch)

    def router_losses(self, batch: Sequence[Sample]) -> Tensor:
        """The batch's load-balancing loss for a mixture of experts, once for each sample. It takes its own pass."""
        model = self._policy.network

        def work(samples: Sequence[Sample]) -> Tensor:
            sequences = [sample.tokens for sample in samples]
            if self._policy.why_unsupported:
                with self._pad(sequences) as inputs:
                    loss = padded_router_loss(model, inputs, list(map(len, sequences)))
            else:
                loss = packed_router_loss(model, self._pack(sequences))
            return loss.expand(len(samples))

        with recomputing(model) if self._recomputes else nullcontext():
            return self._by_regime(work, batch, per_token=False)

    @torch.no_grad()
    def each(self, samples: Sequence[Sample]) -> list[Tensor]:
        """Each sample's trained tokens' log-probabilities, without gradients."""
        scored: dict[Sample, Tensor] = dict.fromkeys(samples, torch.empty(0, device=self._policy.device))
        for batch in self.batches([sample for sample in samples if any(sample.mask)]):
            scored.update(zip(batch, self(batch).split([sum(sample.mask) for sample in batch]), strict=True))
        return [scored[sample] for sample in samples]

    def on_host(self, samples: Sequence[Sample]) -> list[Tensor]:
        """The result of `each`, brought to the CPU in one copy."""
        scored = self.each(samples)
        return list(torch.cat(scored).cpu().split([len(each) for each in scored])) if scored else []

    def _packed(self, batch: Sequence[Sample], entropies: bool, training_pass: TrainingPass | None) -> Tensor:
        model = self._policy.network
        packing = self._pack([sample.tokens[:-1] for sample in batch])
        trained = np.concatenate([sample.mask[1:] for sample in batch])
        states = np.concatenate(packing.paths)[trained]
        targets = np.concatenate([sample.tokens[1:] for sample in batch])[trained]
        matmul: Matmul = torch_matmul
        if training_pass:
            (hidden, known), matmul = training_pass(packing), training_pass.matmul
        else:
            hidden, known = hidden_states(model, packing, fuse_norms=True), None
        head = model.get_output_embeddings()
        return token_logprobs(hidden, head, states, targets, self._temperature, known, matmul, entropies)

    def _pack(self, sequences: Sequence[list[int]]) -> Packing:
        vision = self._policy.vision
        read_images = partial(vision.inputs, recomputes=self._recomputes) if vision else None
        return Packing(sequences, self._policy.device, read_images)

    def _pad(self, sequences: Sequence[list[int]]) -> AbstractContextManager[dict[str, Tensor]]:
        # Padding on the right needs no mask: a causal model cannot look ahead. It repeats a real token,
        # because a pad token's zero embedding gives some architectures a NaN gradient.
        width = max(map(len, sequences))
        return self._policy.plain_inputs([row + row[-1:] * (width - len(row)) for row in sequences])

    def _plain_logits(self, sequences: Sequence[list[int]]) -> Tensor:
        with self._pad(sequences) as inputs:
            return plain_logits(self._policy.outermost, **inputs)

    def _padded(self, batch: Sequence[Sample], entropies: bool) -> Tensor:
        logits = self._plain_logits([sample.tokens[:-1] for sample in batch])
        masks = [sample.mask[1:] + [False] * (logits.shape[1] + 1 - len(sample.mask)) for sample in batch]
        # Indexing by a mask would wait for the device, to learn the result's size.
        trained = tuple(to_device(places, logits.device) for places in np.array(masks).nonzero())
        targets = to_device(
            [t for sample in batch for t in compress(sample.tokens[1:], sample.mask[1:])], logits.device, torch.int64
        )
        logprobs: Tensor = (logits[trained].float() / self._temperature).log_softmax(-1)
        picked = logprobs.gather(1, targets[:, None])[:, 0]
        return torch.stack([picked, -(logprobs.exp() * logprobs).sum(-1)], 1) if entropies else picked
