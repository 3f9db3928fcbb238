"""The keys and values of a conversation's earlier turns, so that the next turn does not run them again."""

from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from etude.engines.cache import Cache
from etude.engines.parking import Block, Parking
from etude.engines.sampling import Job
from etude.models.packing import Branch, Indices, Packing, padded


@dataclass(frozen=True)
class History:
    block: Block
    path: Indices
    """Where in the block each of the conversation's first tokens is."""


class Histories:
    """A rollout holds its own history, so that it is freed with the episode. Those past `room` tokens are run again."""

    def __init__(self, room: int) -> None:
        self._room = room
        self._sizes: WeakKeyDictionary[Block, int] = WeakKeyDictionary()

    def __contains__(self, job: Job) -> bool:
        """False for a history from other weights, which an earlier `Histories` kept."""
        return isinstance(job.rollout.history, History) and job.rollout.history.block in self._sizes

    def keep(self, jobs: Sequence[tuple[int, Job]], cache: Cache, device: torch.device) -> None:
        parking = Parking(self._room - sum(self._sizes.values()))
        parking.keep(jobs, cache, device)
        for rollout, (block, path) in parking.places.items():
            rollout.history = History(block, path)
            self._sizes[block] = max(self._sizes.get(block, 0), int(path.max()) + 1)


class Continuation(Packing):
    """Runs only the tokens after each job's history, and fills a slot with both."""

    def __init__(self, jobs: Sequence[Job], device: torch.device, cache: Cache, first_slot: int) -> None:
        super().__init__([], device)
        self._cache, self._first_slot = cache, first_slot
        histories: list[History] = [job.rollout.history for job in jobs]
        spans = [range(len(history.path), job.length) for job, history in zip(jobs, histories, strict=True)]
        tokens = [token for job, span in zip(jobs, spans, strict=True) for token in job.sequence[span.start :]]
        self.tokens = torch.as_tensor(tokens, device=device)
        self.positions = torch.as_tensor([position for span in spans for position in span], device=device)
        # Attention sees the new tokens' keys first, and then each block's.
        self._starts: dict[Block, int] = {}
        added, held = 0, len(tokens)
        for history, span in zip(histories, spans, strict=True):
            if history.block not in self._starts:
                self._starts[history.block] = held
                held += history.block.tokens
            queries = np.arange(added, added := added + len(span))
            self.paths.append(np.concatenate([self._starts[history.block] + history.path, queries]))
            self._branches.append(Branch(queries, self.paths[-1]))
        self._paths_bt = torch.as_tensor(padded(self.paths), device=device)
        self.ends = self._paths_bt[:, -1]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        key, value = (
            torch.cat([new, *(block.layers[layer][part] for block in self._starts)])
            for part, new in enumerate((key, value))
        )
        self._cache.write(layer, key, value, self._first_slot, self._paths_bt)
        return super().attend(layer, query, key, value, scale, window)
