"""Sokoban: push every box onto a goal."""

import operator
import random
from dataclasses import dataclass
from typing import Any, Self

from etude.tasks.grids import MOVES, WALL, Cell, Grid, beyond, cells_of, read_grid, redrawn, shortest
from etude.tasks.task import Split, generate
from etude.types import Row

SIDE = 6
SIZES = {"train": 2000, "eval": 200, "demonstrations": 1000}
LEGEND = "# is a wall, . is floor, P is you, B is a box, G is a goal, * is a box on a goal, and + is you on a goal"


@dataclass(frozen=True)
class Warehouse:
    floor: Grid
    """The grid of walls and goals."""
    player: Cell
    boxes: frozenset[Cell]

    @classmethod
    def read(cls, value: Any) -> Self:
        grid = read_grid(value, "#.PBG*+")
        players, boxes = cells_of(grid, "P+"), cells_of(grid, "B*")
        if len(players) != 1 or "B" not in "".join(grid) or len(boxes) != len(cells_of(grid, "G*+")):
            raise ValueError("its grid needs one player, a box that is not placed, and as many goals as boxes")
        return cls(tuple(line.translate(str.maketrans("PB*+", "..GG")) for line in grid), players[0], frozenset(boxes))

    @property
    def solved(self) -> bool:
        return not self.remaining()

    def remaining(self) -> int:
        return sum(self.floor[row][column] != "G" for row, column in self.boxes)

    def solution(self) -> str | None:
        return shortest(self, Warehouse.moved, operator.attrgetter("solved"))

    def moved(self, move: str) -> "Warehouse | None":
        cell = beyond(self.floor, self.player, move)
        if cell is None or cell not in self.boxes:
            return cell and Warehouse(self.floor, cell, self.boxes)
        pushed = beyond(self.floor, cell, move)
        if pushed is None or pushed in self.boxes:
            return None
        return Warehouse(self.floor, cell, self.boxes - {cell} | {pushed})

    def __str__(self) -> str:
        things = dict.fromkeys(self.boxes, "B*") | {self.player: "P+"}
        symbols = {(row, column): pair[self.floor[row][column] == "G"] for (row, column), pair in things.items()}
        return "\n".join(redrawn(self.floor, symbols))


def _row(rng: random.Random) -> Row:
    """A random puzzle. Its boxes are pulled away from their goals, so pushing them back is always possible."""
    room = (WALL * SIDE, *[WALL + "." * (SIDE - 2) + WALL] * (SIDE - 2), WALL * SIDE)
    while True:
        cells = rng.sample(cells_of(room, "."), 5)
        player, walls, boxes = cells[0], cells[1 : 1 + rng.randrange(3)], set(cells[3 : 4 + rng.randrange(2)])
        floor = redrawn(room, dict.fromkeys(walls, WALL) | dict.fromkeys(boxes, "G"))
        for move in rng.choices(list(MOVES), k=40):
            if (cell := beyond(floor, player, move)) and cell not in boxes:
                behind = 2 * player[0] - cell[0], 2 * player[1] - cell[1]
                boxes = boxes - {behind} | {player} if behind in boxes else boxes
                player = cell
        warehouse = Warehouse(floor, player, frozenset(boxes))
        if warehouse.remaining() == len(boxes):
            return {"prompt": str(warehouse), "grid": str(warehouse), "level": len(boxes)}


def rows(split: Split) -> list[Row]:
    return generate(_row, operator.itemgetter("grid"), split, SIZES[split])
