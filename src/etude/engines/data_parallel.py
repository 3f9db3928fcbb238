"""Data-parallel sampling: each group of rollouts goes whole to one process's engine."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from etude.types import Engine, Rollout, Sampling
from etude.utils.distributed import ProcessGroup

FILLED = ("tokens", "logprobs", "finish", "stopped_by_text", "version", "hidden", "refusal")
# Only a search sets these. Otherwise the weight is an allocator's, which a held copy has not heard of.
SEARCHED = ("weight", "is_distinct")
# The cost of a prompt's token, where sampling a token costs 1.
PREFILL_COST = 0.5


class DataParallelEngine:
    def __init__(self, engine: Engine, processes: ProcessGroup) -> None:
        self._engine = engine
        self._processes = processes
        self._homes: dict[Rollout, int] = {}
        """In the main process, the rank that holds each paused rollout's cache."""
        self._held: dict[int, Rollout] = {}
        """This process's copies of paused rollouts, by the originals' ids. Its engine knows them by identity."""
        processes.register(self)

    def sync(self, version: int) -> None:
        self._engine.sync(version)

    def generate(self, rollouts: Sequence[Rollout], sampling: Sampling, pause_at: int | None = None) -> None:
        open_ones = (rollout for rollout in rollouts if rollout.finish is None)
        groups = [list(same) for _, same in groupby(open_ones, lambda rollout: (rollout.problem_index, rollout.prompt))]
        homes = [self._homes.get(group[0]) for group in groups]
        # Replies' lengths are not known yet. A paused group's prompt has been run.
        costs = [
            len(group) * sampling.max_tokens + (home is None) * PREFILL_COST * len(group[0].prompt)
            for group, home in zip(groups, homes, strict=True)
        ]
        ranks = self._processes.shard(costs, homes)
        shares: list[list[tuple[int, Rollout, bool]]] = [[] for _ in range(self._processes.size)]
        for group, rank in zip(groups, ranks, strict=True):
            shares[rank] += [(id(rollout), rollout, self._homes.get(rollout) == rank) for rollout in group]
        self._homes = {}
        for rank, results in enumerate(self._processes.scatter(self._extend, shares, sampling, pause_at)):
            for (_, rollout, _), values in zip(shares[rank], results, strict=True):
                for name, value in zip(_filled(sampling), values, strict=True):
                    setattr(rollout, name, value)
                if rollout.finish is None:
                    self._homes[rollout] = rank

    def _extend(
        self, share: list[tuple[int, Rollout, bool]], sampling: Sampling, pause_at: int | None
    ) -> list[list[Any]]:
        rollouts = {key: self._held[key] if is_held else rollout for key, rollout, is_held in share}
        self._engine.generate(list(rollouts.values()), sampling, pause_at)
        self._held = {key: rollout for key, rollout in rollouts.items() if rollout.finish is None}
        return [[getattr(rollout, name) for name in _filled(sampling)] for rollout in rollouts.values()]


def _filled(sampling: Sampling) -> tuple[str, ...]:
    return FILLED + SEARCHED if sampling.distinct else FILLED
