"""What is known about one proposal: a row of candidates.jsonl."""

import statistics
from dataclasses import dataclass

from etude.types import Row

# Learning sooner, and the task's own measures, only break ties between rates of success.
TIE_BREAK = 0.002
SIZE_STEP, SIZE_CELLS = 50, 11
# A reward's size doubles from one cell to the next: up to 31 nodes of its syntax tree, up to 63, and so on.
FIRST_POWER, NODE_CELLS = 4, 10
REFUSED = "The server refused the prompt"
# The ways in which a candidate is made.
OWN, GIVEN, FRESH, EDIT, TUNE = "own", "given", "fresh", "edit", "tune"
MAKING = {OWN: "the task's own", GIVEN: "yours", FRESH: "fresh", EDIT: "an edit of {}", TUNE: "a tuning of {}"}


def score(result: Row) -> float:
    """The success rate, with tie-breaks."""
    sooner = statistics.fmean(rate or 0.0 for rate in result["curve"])
    measure = next(iter(result["measures"].values()), 0.0)
    return float(result["success"] + TIE_BREAK * (sooner + measure / (1 + abs(measure))))


@dataclass(frozen=True, eq=False)
class Candidate:
    number: int
    parent: int | None
    source: str
    """The program, or "" if none could be read from the reply."""
    result: Row | None = None
    error: str | None = None
    origin: str = ""
    tokens: int = 0
    seconds: float = 0.0
    way: str = FRESH
    lesson: str = ""
    """What the proposer concluded from earlier results, before it wrote this program."""

    @property
    def making(self) -> str:
        return MAKING[self.way].format(self.parent)

    def has_learned(self, mark: float) -> bool:
        """Whether it can win, and its success reached the mark, which is clearly above an untrained policy's."""
        return (self.success or 0.0) >= mark and not self.is_barred

    @property
    def is_refused(self) -> bool:
        return (self.error or "").startswith(REFUSED)

    @property
    def success(self) -> float | None:
        return self.result["success"] if self.result else None

    @property
    def cell(self) -> tuple[int, int]:
        """The candidate's cell in the archive, by the sizes of its observation and its reward."""
        assert self.result
        power = int(self.result["reward_nodes"]).bit_length() - 1 - FIRST_POWER
        column = (self.result["observation_size"] - 1) // SIZE_STEP
        return min(column, SIZE_CELLS - 1), min(max(power, 0), NODE_CELLS - 1)

    @property
    def is_controller(self) -> bool:
        return bool(self.result and self.result["controller"])

    @property
    def is_barred(self) -> bool:
        """Whether it is a controller, and those could not win when it was assessed."""
        return bool(self.result and self.result["barred"])

    @property
    def merit(self) -> float:
        """The score, lowered so that a program that stopped at a short run is behind all that went on."""
        assert self.result
        return score(self.result) - float(self.result["stage"] == "short")

    @property
    def fitness(self) -> float:
        """The merit, lowered so that a program that cannot win is behind all others."""
        return self.merit - 3 * self.is_barred
