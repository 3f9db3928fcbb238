"""Plan-Path: walk from S to G through a grid with walls."""

import operator
import random
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, Self

from etude.tasks.grids import WALL, Cell, Grid, beyond, cells_of, read_grid, redrawn, routes, shortest
from etude.tasks.task import Split, generate
from etude.types import Row

WALL_SHARE = 0.22
SIDE, TINY_SIDE = 10, 5
SIZES = {"train": 5000, "eval": 500, "demonstrations": 5000}
# The tiny model's vocabulary has no letters. Moves are a keypad's arrows.
TERSE = str.maketrans("SGUDLR", "*+8246")


@lru_cache(1 << 16)
def route(walls: Grid, start: Cell, goal: Cell) -> str | None:
    return shortest(start, partial(beyond, walls), goal.__eq__)


@dataclass(frozen=True)
class Maze:
    walls: Grid
    agent: Cell
    goal: Cell

    @classmethod
    def read(cls, value: Any) -> Self:
        grid = read_grid(value, ".#SG")
        starts, goals = cells_of(grid, "S"), cells_of(grid, "G")
        if len(starts) != 1 or len(goals) != 1:
            raise ValueError("its grid needs one S and one G")
        maze = cls(redrawn(grid, dict.fromkeys(starts + goals, ".")), starts[0], goals[0])
        if maze.solution() is None:
            raise ValueError("no path leads from S to G")
        return maze

    @property
    def solved(self) -> bool:
        return self.agent == self.goal

    def solution(self) -> str | None:
        return route(self.walls, self.agent, self.goal)

    def remaining(self) -> int:
        return len(self.solution() or "")

    def moved(self, move: str) -> Self | None:
        cell = beyond(self.walls, self.agent, move)
        return None if cell is None else replace(self, agent=cell)

    def terse(self) -> str:
        """The maze in the tiny model's characters, with each row after its number."""
        return "".join(f"{number}{line}" for number, line in enumerate(str(self).translate(TERSE).split()))

    def __str__(self) -> str:
        return "\n".join(redrawn(self.walls, {self.goal: "G", self.agent: "S"}))


def maze_row(side: int, detour: bool, rng: random.Random) -> Row:
    while True:
        walls = tuple("".join(WALL if rng.random() < WALL_SHARE else "." for _ in range(side)) for _ in range(side))
        if not (free := cells_of(walls, ".")):
            continue
        start = rng.choice(free)
        lengths = {cell: len(moves) for cell, moves in routes(start, partial(beyond, walls))}
        straight = {cell: abs(cell[0] - start[0]) + abs(cell[1] - start[1]) if detour else 1 for cell in lengths}
        if goals := [cell for cell in lengths if lengths[cell] > straight[cell]]:
            maze = Maze(walls, start, rng.choice(goals))
            prompt = maze.terse() if detour else str(maze)
            return {"prompt": prompt, "grid": str(maze), "level": lengths[maze.goal]}


def rows(split: Split) -> list[Row]:
    return generate(partial(maze_row, SIDE, False), operator.itemgetter("grid"), split, SIZES[split])


def tiny_rows(split: Split) -> list[Row]:
    """Small mazes that each need a detour, since heading straight for the goal would solve most others."""
    return generate(partial(maze_row, TINY_SIDE, True), operator.itemgetter("grid"), split, SIZES[split])
