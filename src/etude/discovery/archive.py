"""MAP-Elites: the fittest program for each size of observation and of reward."""

from collections.abc import Iterable

from etude.discovery.candidates import Candidate


class Archive:
    def __init__(self, candidates: Iterable[Candidate] = ()) -> None:
        self.own: Candidate | None = None
        """Candidate 0, once it has been assessed."""
        self.history: list[Candidate] = []
        """The other candidates, from number 1 on."""
        self.cells: dict[tuple[int, int], Candidate] = {}
        for candidate in candidates:
            self.add(candidate)

    def add(self, candidate: Candidate) -> None:
        if candidate.number:
            self.history.append(candidate)
        else:
            self.own = candidate
        if candidate.result and candidate.fitness > self.cells.setdefault(candidate.cell, candidate).fitness:
            self.cells[candidate.cell] = candidate

    @property
    def everyone(self) -> list[Candidate]:
        return [self.own, *self.history] if self.own else self.history

    def __getitem__(self, number: int | None) -> Candidate:
        return next(candidate for candidate in self.everyone if candidate.number == number)

    def up_to(self, number: int) -> "Archive":
        """A copy, as it was when that candidate had been added."""
        return Archive(candidate for candidate in self.everyone if candidate.number <= number)

    def elites(self) -> list[Candidate]:
        """Each cell's candidate, the fittest first, and of equals the earliest."""
        return sorted(self.cells.values(), key=lambda candidate: (-candidate.fitness, candidate.number))
