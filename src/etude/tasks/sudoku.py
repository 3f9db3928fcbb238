"""Sudoku on a 4×4 grid, with one solution. A grid is its 16 cells, row by row, with 0 for an empty one."""

import operator
import random
from dataclasses import dataclass
from functools import cache
from itertools import permutations
from typing import Any, Self

from etude.tasks.grids import read_grid
from etude.tasks.task import Split, generate
from etude.types import Row

SIZES = {"train": 2000, "eval": 200, "demonstrations": 1000}
EMPTY_CELLS = range(6, 12)


@cache
def full_grids() -> list[str]:
    lines = list(map("".join, permutations("1234")))
    halves = [a + b for a in lines for b in lines if not set(a[:2]) & set(b[:2])]
    grids = (top + bottom for top in halves for bottom in halves)
    return [grid for grid in grids if all(len(set(grid[column::4])) == 4 for column in range(4))]


def keeps(clues: str, cells: str) -> bool:
    return all(clue in ("0", cell) for clue, cell in zip(clues, cells, strict=True))


def completions(clues: str) -> list[str]:
    grids = full_grids()
    for place, clue in enumerate(clues):
        grids = grids if clue == "0" else [grid for grid in grids if grid[place] == clue]
    return grids


def as_lines(cells: str) -> str:
    return "\n".join(cells[start : start + 4] for start in range(0, 16, 4))


@dataclass(frozen=True)
class Sudoku:
    clues: str
    cells: str
    answer: str

    @classmethod
    def read(cls, value: Any) -> Self:
        clues = "".join(read_grid(value, "01234.")).replace(".", "0")
        if len(clues) != 16 or "0" not in clues or len(answers := completions(clues)) != 1:
            raise ValueError("its grid needs 16 cells, some of them empty, and exactly one solution")
        return cls(clues, clues, answers[0])

    @property
    def solved(self) -> bool:
        return self.cells == self.answer

    def remaining(self) -> int:
        return sum(map(operator.ne, self.cells, self.answer))

    def __str__(self) -> str:
        return as_lines(self.cells)


def _row(rng: random.Random) -> Row:
    clues, wanted = rng.choice(full_grids()), rng.choice(EMPTY_CELLS)
    for place in rng.sample(range(16), 16):
        fewer = f"{clues[:place]}0{clues[place + 1 :]}"
        if clues.count("0") < wanted and len(completions(fewer)) == 1:
            clues = fewer
    return {"prompt": as_lines(clues), "grid": as_lines(clues), "level": clues.count("0")}


def rows(split: Split) -> list[Row]:
    return generate(_row, operator.itemgetter("grid"), split, SIZES[split])
