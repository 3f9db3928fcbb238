"""MAP-Elites: the fittest program for each size of observation and of reward."""

from collections.abc import Iterable

import numpy as np

from etude.discovery.candidates import Candidate

BEST_AS_PARENT = 0.5


class Archive:
    def __init__(self, candidates: Iterable[Candidate] = ()) -> None:
        self.history: list[Candidate] = []
        self.cells: dict[tuple[int, int], Candidate] = {}
        for candidate in candidates:
            self.add(candidate)

    def add(self, candidate: Candidate) -> None:
        self.history.append(candidate)
        if candidate.result and candidate.fitness > self.cells.setdefault(candidate.cell, candidate).fitness:
            self.cells[candidate.cell] = candidate

    def elites(self) -> list[Candidate]:
        """Each cell's candidate, the fittest first, and of equals the earliest."""
        return sorted(self.cells.values(), key=lambda candidate: (-candidate.fitness, candidate.number))

    def parent(self, rng: np.random.Generator) -> Candidate | None:
        """An elite to mutate. `rng` is the iteration's own generator, so that a resumed search draws the same."""
        if not (elites := self.elites()):
            return None
        return elites[0 if rng.random() < BEST_AS_PARENT else rng.integers(len(elites))]
