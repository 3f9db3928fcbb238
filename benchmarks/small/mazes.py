"""Plan-Path on 5×5 mazes that each need a detour, with a token for each cell."""

import operator
import re
from functools import partial

import etude
from etude.envs.teams.planning import PLAN, TOOL, Position, TinyPlanPath
from etude.tasks.mazes import Maze, maze_row
from etude.tasks.task import Split, generate
from etude.types import Problem

SIDE, TURNS = 5, 2
SIZES = {"train": 3000, "eval": 200, "demonstrations": 2000}


def rows(split: Split) -> list[dict]:
    return generate(partial(maze_row, SIDE, True), operator.itemgetter("grid"), split, SIZES[split])


def spaced(symbols: str) -> str:
    return "".join(f" {symbol}" for symbol in symbols)


class Team(TinyPlanPath):
    """The tool agent calls a path finder, as `01-34`, and the plan agent reads its result and commits moves."""

    def prompt(self, state: Position, role: str) -> str:
        grid = "".join(f"{number}{spaced(line)}\n" for number, line in enumerate(str(state.board).split()))
        return grid + ("Path:" if role == TOOL else f"Found{spaced(state.advice)}, go")

    def consult(self, board: Maze, reply: str) -> tuple[str, str | None]:
        _, moves = super().consult(board, reply)
        return moves or "?", moves

    def action_in(self, text: str) -> str | None:
        return text.replace(" ", "") if re.fullmatch("( ?[UDLR])+", text) else None

    def demonstrate(self, state: Position, role: str) -> str:
        return super().demonstrate(state, role) if role == TOOL else spaced(state.board.solution())


class OneAgent(etude.Env):
    """One agent calls the same path finder and then moves, on the team's prompts. It is paid for its moves alone."""

    game = Team()

    def reset(self, problem: Problem) -> str:
        self._state, self._replies = self.game.start(problem), 0
        return self.game.prompt(self._state, TOOL)

    def step(self, reply: str) -> etude.Step:
        role, coming = (PLAN, TOOL) if self._replies % 2 else (TOOL, PLAN)
        outcome = self.game.step(self._state, role, reply)
        self._state, self._replies = outcome.state, self._replies + 1
        return etude.Step(
            (outcome.team + outcome.local) * (role == PLAN),
            prompt=self.game.prompt(self._state, coming),
            done=outcome.done or self._replies == 2 * TURNS,
            success=outcome.success,
        )
