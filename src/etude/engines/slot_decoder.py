"""Decoding with a slot of the cache for each row: prompts run once, finished rows leave, and waiting ones enter.

Rollouts of one prompt are a single row until their tokens differ.
"""

from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from etude.engines.cache import Cache, Decode, Prefill
from etude.engines.fused import FusedStack
from etude.engines.graphs import DecodeGraphs
from etude.engines.histories import Continuation, Histories
from etude.engines.kernels import project
from etude.engines.parking import Block, Parking
from etude.engines.sampling import Job, Row, advance, by_prompt, choose, draws_of, keep_hidden, record
from etude.engines.stems import AfterStem, common_stem
from etude.models.attention import Layout, hidden_states
from etude.models.footprint import footprint
from etude.models.memory import MAX_ROWS, PREFILL_TOKENS, state_tokens
from etude.models.packing import packed_batches
from etude.models.policy import Policy
from etude.types import Sampling

# Tokens that an accelerator decodes before the host looks at them.
BURST = 8
# Rollouts can share a row only if the host looks after every token. On an accelerator that pays for a batch of more
# than so many, while it saves this share of the rows.
SHARING_FROM, SHARING_SAVES = 64, 0.25


class SlotDecoder:
    def __init__(self, policy: Policy, fused: FusedStack | None, batch_tokens: int, stems: bool = True) -> None:
        """`stems` says whether the prompts' common beginning may be run alone."""
        self._policy, self._device, self._stems = policy, policy.device, stems
        self._homes, self._stamp = policy.addresses(), policy.stamp()
        self.bursts = self._device.type != "cpu"
        self._batch_tokens = batch_tokens
        self._prefill_tokens = PREFILL_TOKENS[self._device.type != "cpu"]
        shape = footprint(policy.network)
        self._state_tokens = state_tokens(shape, policy.dtype.itemsize)
        # Only keys and values are kept outside a slot, so a hybrid model runs a paused rollout again.
        self._spare_tokens = 0 if shape.state else batch_tokens
        self._head = policy.network.get_output_embeddings()
        self._fused = fused
        self._forward: Callable[[Layout], Tensor] = fused or partial(hidden_states, policy.network)
        self._cache = Cache(0, 0)
        self._graphs: DecodeGraphs | None = None
        self._parked = Parking(self._spare_tokens)
        self._histories = Histories(self._spare_tokens)
        self._stem: list[int] = []
        self._stem_block: Block | None = None

    def sync(self) -> None:
        self._stem, self._stem_block = [], None
        self._parked, self._histories = Parking(self._spare_tokens), Histories(self._spare_tokens)
        if self._fused:
            self._fused.sync()
        if self._homes != self._policy.addresses():
            self.release()
        self._homes, self._stamp = self._policy.addresses(), self._policy.stamp()

    def extend(self, jobs: list[Job], sampling: Sampling) -> None:
        if self._stamp != self._policy.stamp():
            self.sync()
        parked, self._parked = self._parked, Parking(self._spare_tokens)
        self._reserve(jobs)
        fresh = [job.sequence for job in jobs if job not in parked and job not in self._histories]
        stem = self._run_stem(common_stem(fresh) if self._stems and self._spare_tokens else [])
        slots = self._cache.slots
        groups = by_prompt(jobs)
        waiting = deque(group[start : start + slots] for group in groups for start in range(0, len(group), slots))
        running: list[Row] = []
        try:
            while running or waiting:
                # A pass for a prompt or two would cost as much as a pass for the whole batch.
                if waiting and self._free_slots(running) >= max(len(waiting[0]), slots // 8):
                    self._admit(waiting, running, parked, stem, sampling)
                else:
                    self._decode(running, sampling)
                self._regroup(running)
        finally:
            if self._graphs is None:
                self.release()

    def release(self) -> None:
        """Free the cache, with the CUDA graphs that read it, for the update."""
        self._cache, self._graphs = Cache(0, 0), None

    def _reserve(self, jobs: list[Job]) -> None:
        graphed = self._fused is not None and self._device.type == "cuda"
        rows, length = len(jobs), max(job.reach for job in jobs)
        if graphed:
            # Room to finish, even before a pause, so that one set of graphs serves both calls.
            length = -(-max(len(job.rollout.prompt) + job.limit for job in jobs) // 64) * 64
        slots = max(1, min(rows, MAX_ROWS, self._batch_tokens // (length + self._state_tokens)))
        if self._cache.length >= length and self._cache.slots >= slots:
            return
        self.release()
        self._cache = Cache(slots, length)
        self._graphs = DecodeGraphs(self._forward, self._cache, self._device) if graphed else None

    def _run_stem(self, stem: list[int]) -> Block | None:
        """It always has a pass of its own, so that it rounds alike whether or not an earlier call has run it."""
        if stem and stem != self._stem:
            self._forward(Prefill([stem], self._device, self._cache, 0))
            places = torch.arange(len(stem), device=self._device)
            self._stem, self._stem_block = stem, Block(self._cache.read(places * 0, places), self._device)
        return self._stem_block if stem else None

    def _free_slots(self, running: list[Row]) -> int:
        """A slot is held for every rollout, since any of them may part from its row."""
        return self._cache.slots - sum(map(len, running))

    def _admit(
        self, waiting: deque[list[Job]], running: list[Row], parked: Parking, stem: Block | None, sampling: Sampling
    ) -> None:
        """Move waiting groups into the batch and prefill them. Groups enter whole, so that each prompt runs once."""
        entering: list[Job] = []
        free = self._free_slots(running)
        while waiting and len(entering) + len(waiting[0]) <= free:
            entering += waiting.popleft()
        running += [[job] for job in parked.restore(entering, self._cache, len(running))]
        fresh = [job for job in entering if job not in parked]
        new, continued = list[Row](), list[Row]()
        for row in (list(same) for _, same in groupby(fresh, lambda job: job.sequence)):
            (continued if row[0] in self._histories else new).append(row)
        for rows in packed_batches(new, lambda row: row[0].sequence, self._prefill_tokens):
            sequences = [row[0].sequence for row in rows]
            if stem:
                self._begin(rows, AfterStem(sequences, stem, self._cache, len(running)), running, sampling)
            else:
                self._begin(rows, Prefill(sequences, self._device, self._cache, len(running)), running, sampling)
        for rows in packed_batches(continued, _unseen, self._prefill_tokens):
            continuation = Continuation([row[0] for row in rows], self._device, self._cache, len(running))
            self._begin(rows, continuation, running, sampling)

    def _begin(
        self, rows: list[Row], layout: Prefill | AfterStem | Continuation, running: list[Row], sampling: Sampling
    ) -> None:
        hidden = self._forward(layout)[layout.ends]
        advance(rows, hidden, self._logits(hidden), sampling)
        for row in rows:
            for job in row:
                job.rollout.history = None
        running += rows

    def _decode(self, running: list[Row], sampling: Sampling) -> None:
        firsts = [row[0] for row in running]
        lengths = [job.length for job in firsts]
        last = [(job.rollout.tokens or job.rollout.prompt)[-1] for job in firsts]
        tokens, ends = torch.as_tensor(np.array([last, lengths]), device=self._device)
        twins = _twins(firsts) if self._device.type == "cpu" else None

        def hidden_after(tokens: Tensor, step: int) -> Tensor:
            if self._graphs:
                return self._graphs(tokens, ends + (step - 1))
            return self._forward(Decode(tokens, ends + (step - 1), self._cache, max(lengths) + step, twins))

        if not self.bursts or any(len(row) > 1 for row in running):
            hidden = hidden_after(tokens, 0)
            advance(running, hidden, self._logits(hidden), sampling)
            return
        chosen = []
        for step, draws in enumerate(draws_of(firsts, min(BURST, *(job.room for job in firsts)), self._device)):
            hidden = hidden_after(tokens, step)
            tokens, logprobs = choose(self._logits(hidden), draws, sampling)
            chosen.append((tokens, logprobs))
        for tokens, logprobs in chosen:
            record(firsts, tokens, logprobs)
        keep_hidden(firsts, hidden)

    def _regroup(self, running: list[Row]) -> None:
        """Drop the rollouts that are done, and part those that drew different tokens. Rows keep the first slots."""
        branches: dict[tuple[int, ...], Row] = {}
        paused, ended = [], []
        for slot, row in enumerate(running):
            for job in row:
                if not job.done:
                    branches.setdefault((slot, *job.rollout.tokens[-1:]), []).append(job)
                elif job.paused:
                    paused.append((slot, job))
                elif job.rollout.keeps_history:
                    ended.append((slot, job))
        self._parked.keep(paused, self._cache, self._device)
        if ended:
            self._histories.keep(ended, self._cache, self._device)
        going = sum(map(len, branches.values()))
        if self.bursts and (going <= SHARING_FROM or len(branches) > (1 - SHARING_SAVES) * going):
            branches = {(*key, place): [job] for key, row in branches.items() for place, job in enumerate(row)}
        running[:] = [[]] * len(branches)
        movers = []
        for (slot, *_), row in branches.items():
            if slot < len(running) and not running[slot]:
                running[slot] = row
            else:
                movers.append((slot, row))
        if movers:
            holes = [slot for slot, row in enumerate(running) if not row]
            sources, targets = torch.tensor([[slot for slot, _ in movers], holes], device=self._device)
            self._cache.move(sources, targets, max(row[0].length for _, row in movers))
            for (_, row), hole in zip(movers, holes, strict=True):
                running[hole] = row

    def _logits(self, hidden: Tensor) -> Tensor:
        return project(hidden, self._head.weight, self._head.bias)


def _unseen(row: Row) -> list[int]:
    """The tokens after its history, behind its seed, so that no two rows seem to share a prefix."""
    return [row[0].rollout.seed, *row[0].sequence[len(row[0].rollout.history.path) :]]


def _twins(running: list[Job]) -> Tensor:
    """For each row, the first slot whose rollout holds the very same prompt, and that prompt's length."""
    first: dict[int, int] = {}
    slots = [first.setdefault(id(job.rollout.prompt), slot) for slot, job in enumerate(running)]
    return torch.as_tensor(np.array([slots, [len(job.rollout.prompt) for job in running]]))
