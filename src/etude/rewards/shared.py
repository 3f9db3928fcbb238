"""Grading that the processes share, a whole group to a process."""

from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING

from accelerate.utils import set_seed

from etude.rewards.grader import Grade, Grader
from etude.rewards.types import Attempt
from etude.utils.seeds import derive_seed

if TYPE_CHECKING:
    from etude.utils.distributed import ProcessGroup


class SharedGrader:
    def __init__(self, grader: Grader, processes: "ProcessGroup", seed: int) -> None:
        self._grader = grader
        self._processes = processes
        self._seed = seed
        processes.register(self)

    def grade(self, attempts: Sequence[Attempt]) -> list[Grade]:
        groups = [list(same) for _, same in groupby(attempts, lambda attempt: id(attempt.problem))]
        ranks, context = self._processes.shard(list(map(len, groups))), self._grader.context
        owners = [rank for group, rank in zip(groups, ranks, strict=True) for _ in group]
        shares: list[list[Attempt]] = [[] for _ in range(self._processes.size)]
        for attempt, rank in zip(attempts, owners, strict=True):
            shares[rank].append(attempt)
        results = self._processes.scatter(self._grade, shares, context.step, context.epoch)
        for _, logged in results[1:]:
            for name, values in logged.items():
                context.metrics[name] += values
        grades = [iter(share_grades) for share_grades, _ in results]
        return self._grader.with_verdicts(attempts, [next(grades[rank]) for rank in owners])

    def _grade(self, attempts: list[Attempt], step: int, epoch: float) -> tuple[list[Grade], dict[str, list[float]]]:
        context = self._grader.context
        if not self._processes.is_main:
            context.step, context.epoch = step, epoch
            context.metrics.clear()
            set_seed(
                derive_seed(self._seed, step, self._processes.rank, *(attempt.text for attempt in attempts)) % 2**32
            )
        return self._grader.score(attempts), {} if self._processes.is_main else dict(context.metrics)
