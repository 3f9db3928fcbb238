"""Gymnasium environments, in shares that processes step side by side. The results do not depend on their number."""

import time
import weakref
from itertools import count, pairwise
from typing import Any

import numpy as np

from etude.discovery.simulators.gym_processes import RemoteEnvironments
from etude.discovery.simulators.gym_share import Environments, Stepped
from etude.discovery.simulators.worlds import Array, Fields, Step
from etude.discovery.tasks import GymTask
from etude.errors import EtudeError
from etude.utils.console import note
from etude.utils.secrets import child_variables

# Workers take seconds to start, so they do only once stepping has taken this long, at this much for a batch.
WORTH_STARTING, WORTH_SHARING = 2.0, 0.002
LEAST_SHARE = 8


def _joined(parts: list[Fields]) -> Fields:
    return parts[0] if len(parts) == 1 else {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _close(workers: list[RemoteEnvironments]) -> None:
    while workers:
        workers.pop().close()


class GymSimulator:
    def __init__(
        self,
        task: GymTask,
        processes: int = 1,
        reference: str | None = None,
        eager: bool = False,
        variables: dict[str, str] | None = None,
    ) -> None:
        """`reference` is the task's `file.py:name`, and `variables` the environment, for workers.

        Unless `eager`, the workers start only once stepping has proved slow enough to repay them.
        """
        self._variables = variables or child_variables()
        self._here = Environments(task)
        self.actions, self.max_steps, self.own_space = self._here.actions, self._here.max_steps, self._here.own_space
        self._task, self._processes, self._eager = reference or task, processes, eager
        self._workers: list[RemoteEnvironments] = []
        weakref.finalize(self, _close, self._workers)
        self.numbers = count()
        self.seconds, self.world_steps = 0.0, 0

    def open(self, count: int, seed: int) -> "GymWorlds":
        pays = self.seconds > WORTH_STARTING and self.seconds / self.world_steps * count > WORTH_SHARING
        wanted = min(self._processes, count // LEAST_SHARE) - 1 if pays or self._eager else 0
        try:
            starting = [RemoteEnvironments(self._task, self._variables) for _ in range(wanted - len(self._workers))]
            self._workers += starting
            for worker in starting:
                worker.receive()  # It has loaded the task.
        except EtudeError as error:
            note(f"The simulator steps in one process, since others cannot load it ({str(error).rstrip('.')}).")
            _close(self._workers)
            self._processes = 1
        return GymWorlds(self, self._here, self._workers[: max(0, wanted)], count, seed)


class GymWorlds:
    def __init__(
        self, simulator: GymSimulator, here: Environments, workers: list[RemoteEnvironments], count: int, seed: int
    ) -> None:
        self._simulator, self._here, self._workers = simulator, here, workers
        self._number, self._count = next(simulator.numbers), count
        self._shares = list(pairwise(count * part // (len(workers) + 1) for part in range(len(workers) + 2)))
        self._rng = np.random.default_rng(seed)
        for done in (here.done, *(worker.done for worker in workers)):
            weakref.finalize(self, done.append, self._number)

    def _ask(self, method: str, arguments: list[Any]) -> list[Any]:
        for worker, argument in zip(self._workers, arguments[1:], strict=True):
            worker.send(method, self._number, argument)
        return [getattr(self._here, method)(self._number, arguments[0]), *(w.receive() for w in self._workers)]

    def _begin(self, worlds: Array) -> Fields:
        seeds = {int(world): int(self._rng.integers(1 << 31)) for world in worlds}
        shares = [{w - start: seed for w, seed in seeds.items() if start <= w < end} for start, end in self._shares]
        return _joined([begun for begun in self._ask("begin", shares) if begun])

    def reset(self) -> Fields:
        return self._begin(np.arange(self._count))

    def step(self, actions: Array) -> Step:
        started = time.perf_counter()
        parts: list[Stepped] = self._ask("step", [actions[start:end] for start, end in self._shares])
        after, outcomes, measures = (_joined(list(part)) for part in zip(*parts, strict=True))
        current = after
        if len(ended := np.flatnonzero(outcomes["ended"])):
            begun = self._begin(ended)
            current = {name: values.astype(np.result_type(values, begun[name])) for name, values in after.items()}
            for name, values in current.items():
                values[ended] = begun[name]
        self._simulator.seconds += (time.perf_counter() - started) * len(parts)
        self._simulator.world_steps += self._count
        return Step(after, current, measures=measures, **outcomes)
