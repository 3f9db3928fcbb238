"""The log-probability of sampled replies under the policies' present weights."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from etude.learner.scoring import Scorer
from etude.training.worker import PolicyWorker
from etude.types import Sample

if TYPE_CHECKING:
    from etude.utils.distributed import ProcessGroup


class Rescorer:
    """Every process has one, and scores its share."""

    def __init__(self, workers: Mapping[str, PolicyWorker], processes: "ProcessGroup", temperature: float) -> None:
        self._workers, self._processes, self._temperature = workers, processes, temperature
        processes.register(self)

    def __call__(self, samples: Sequence[Sample]) -> float:
        """The sum over all their trained tokens."""
        return self._processes.run_on_all(self._total, [replace(sample, rollout=None) for sample in samples])

    def _total(self, samples: list[Sample]) -> float:
        share, total = samples[self._processes.rank :: self._processes.size], 0.0
        for name, worker in self._workers.items():
            scorer = Scorer(worker.policy, self._temperature, worker.micro_batch_tokens)
            total += sum(float(each.sum()) for each in scorer.on_host([s for s in share if s.policy == name]))
        return sum(self._processes.gather(total))
