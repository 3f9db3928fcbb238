"""Holds paused rollouts' keys and values while they have no slot."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter

import numpy as np
import torch
from torch import Tensor

from etude.engines.cache import Cache
from etude.engines.sampling import Job
from etude.models.packing import Indices, padded, shared_length
from etude.types import Rollout


@dataclass(frozen=True, eq=False)
class Block:
    """What left the cache at one time: each layer's keys and values, as [tokens, heads, dim]."""

    layers: dict[int, list[Tensor]]
    device: torch.device

    @property
    def tokens(self) -> int:
        return len(next(iter(self.layers.values()))[0])


class Parking:
    """A shared beginning is held once. Rollouts that do not fit in `room` tokens are left out, to be run again."""

    def __init__(self, room: int) -> None:
        self._room = room
        self.places: dict[Rollout, tuple[Block, Indices]] = {}

    def __contains__(self, job: Job) -> bool:
        return job.rollout in self.places

    def keep(self, jobs: Sequence[tuple[int, Job]], cache: Cache, device: torch.device) -> None:
        """Copy the (slot, job) pairs out of the cache. Each one's last token is left for the step that resumes it."""
        slots: list[int] = []
        positions: list[int] = []
        paths: dict[Rollout, Indices] = {}
        previous: list[int] = []
        path: Indices = np.empty(0, dtype=np.int64)
        for held, slot, job in sorted(((job.sequence[:-1], slot, job) for slot, job in jobs), key=itemgetter(0)):
            unshared = range(shared_length(previous, held), len(held))
            if held and len(unshared) <= self._room:
                path = np.concatenate([path[: unshared.start], len(slots) + np.arange(len(unshared))])
                paths[job.rollout], previous = path, held
                slots += [slot] * len(unshared)
                positions += unshared
                self._room -= len(unshared)
        if paths:
            block = Block(cache.read(*torch.tensor([slots, positions], device=device)), device)
            self.places |= {rollout: (block, path) for rollout, path in paths.items()}

    def restore(self, jobs: Sequence[Job], cache: Cache, first_slot: int) -> list[Job]:
        """Put those of the jobs that are held here in the slots from `first_slot` on, and return them in that order."""
        held = [job for job in jobs if job in self]
        for block, same in groupby((self.places[job.rollout] for job in held), lambda place: place[0]):
            paths_bt = torch.as_tensor(padded([path for _, path in same]), device=block.device)
            for index, (key, value) in block.layers.items():
                cache.write(index, key, value, first_slot, paths_bt)
            first_slot += len(paths_bt)
        return held
