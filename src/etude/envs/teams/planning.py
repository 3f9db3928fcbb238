"""Plan-Path, Sokoban and Sudoku: a tool agent works out an action, and a plan agent commits one."""

import re
from dataclasses import dataclass, replace
from typing import Any

from etude.envs.teams.excerpts import FORMAT_PENALTY, excerpt, what_it_printed
from etude.envs.teams.protocol import Environment, Outcome
from etude.images import readable
from etude.tasks import sokoban, sudoku
from etude.tasks.grids import MOVES
from etude.tasks.mazes import TERSE, Maze, route
from etude.tasks.snippets import code_of
from etude.types import Problem

TOOL, PLAN = "tool", "plan"
MAX_MOVES = 500


@dataclass(frozen=True)
class Position:
    board: Any
    span: int
    """What remained to do at the start, so that all progress adds up to 1."""
    advice: str = ""
    """What the tool gave in this turn, as the plan agent sees it."""
    proposal: str | None = None
    history: tuple[str, ...] = ()


class Planning(Environment):
    """A puzzle on a board, for a tool agent and a plan agent. A board has `solved`, `remaining()` and a `str`."""

    roles = (TOOL, PLAN)
    board: Any
    rules: str
    form: str
    """How an action is written."""

    @property
    def runs_code(self) -> bool:  # type: ignore[override]
        return not self.alone

    def action_in(self, text: str) -> str | None:
        raise NotImplementedError

    def act(self, board: Any, action: str) -> tuple[Any, str | None]:
        """The board afterwards, and what was illegal about the action, if anything."""
        raise NotImplementedError

    def solve(self, board: Any) -> str:
        raise NotImplementedError

    def consult(self, board: Any, reply: str) -> tuple[str, str | None]:
        """Run the tool agent's reply. Gives what the plan agent is shown, and the action that came out."""
        code = code_of(reply)
        ran = self.sandbox.run(f"grid = {str(board).split()!r}\n{code}")
        shown = f"```python\n{excerpt(code)}\n```\n{what_it_printed(ran)}"
        return shown, None if ran.error else self.action_in(ran.output)

    def start(self, problem: Problem) -> Position:
        grid = problem.row.get("grid", problem.prompt)
        board = self.board.read(readable(grid, "") if isinstance(grid, str) else grid)
        return Position(board, board.remaining())

    def copy(self, state: Position) -> Position:
        return state

    def prompt(self, state: Position, role: str) -> str:
        parts = [self.rules, *state.history, f"The grid now:\n{state.board}"]
        if role == TOOL:
            parts.append(
                "Write a Python program that works out what to do. The variable `grid` holds the grid, as a list of "
                f"strings. The program must end by printing {self.form}. Put it in a ```python block."
            )
        else:
            parts += [f"A teammate wrote this program, which may be wrong:\n{state.advice}"] if state.advice else []
            parts.append(f"Decide what to do. End your reply with {self.form}.")
        return "\n\n".join(parts)

    def step(self, state: Position, role: str, reply: str) -> Outcome:
        advice, action = self.consult(state.board, reply) if role == TOOL else ("", self.action_in(reply))
        board, fault = self.act(state.board, action) if action else (state.board, "No action could be read.")
        team = board.solved + (state.board.remaining() - board.remaining()) / state.span
        local = FORMAT_PENALTY if fault else 0.0
        if role == TOOL:
            # Paid for what its action would do. The board stays as it was.
            return Outcome(replace(state, advice=advice, proposal=action), team, local, success=False)
        record = f"In turn {len(state.history) + 1}"
        if not self.alone:
            agreed = "agreed" if action == state.proposal else "disagreed"
            record += f" the program gave {state.proposal or 'nothing':.200}, the planner {agreed}, and"
        record += f" the action was {action or 'nothing':.200}. {fault or 'That did not solve it.'}"
        after = Position(board, state.span, history=(*state.history, record))
        return Outcome(after, team, local, done=board.solved, success=board.solved)

    def demonstrate(self, state: Position, role: str) -> str | None:
        # Printing a known answer would teach the tool agent nothing about programs.
        return self.solve(state.board) if role == PLAN else None


class Walking(Planning):
    form = "a list of moves from U (up), D (down), L (left) and R (right), such as [D, D, R]"

    def action_in(self, text: str) -> str | None:
        """The last bracketed list of moves, or else a last line that holds nothing but moves."""
        last_line = text.strip().rpartition("\n")[2].rpartition(":")[2]
        for listed in [*reversed(re.findall(r"\[([^\[\]]*)\]", text)), last_line]:
            moves = re.sub(r"UP|DOWN|LEFT|RIGHT", lambda word: word[0][0], listed.upper())
            moves = re.sub(r"[\s,.'\"`*]", "", moves)
            if moves and set(moves) <= set(MOVES):
                return moves[:MAX_MOVES]
        return None

    def act(self, board: Any, action: str) -> tuple[Any, str | None]:
        for number, move in enumerate(action, 1):
            if (moved := board.moved(move)) is None:
                return board, f"Move {number} was blocked, so the rest were not made."
            if (board := moved).solved:
                break
        return board, None

    def solve(self, board: Any) -> str:
        return f"[{', '.join(board.solution() or '')}]"


class PlanPath(Walking):
    board = Maze
    rules = "Walk from S to G on a grid. # is a wall and . is free. You cannot enter a wall or leave the grid."


class Sokoban(Walking):
    board = sokoban.Warehouse
    rules = (
        f"Play Sokoban: push every box onto a goal. {sokoban.LEGEND}. Walking into a box pushes it one cell, if the "
        "cell behind it is free. Boxes cannot be pulled."
    )


class Sudoku(Planning):
    board = sudoku.Sudoku
    rules = (
        "Solve a 4×4 Sudoku: each row, each column and each 2×2 box must hold 1, 2, 3 and 4. 0 is an empty cell. "
        "The clues may not be changed."
    )
    form = "the whole grid, as four lines of four digits"

    def prompt(self, state: Position, role: str) -> str:
        clues = f"The clues:\n{sudoku.as_lines(state.board.clues)}"
        return super().prompt(replace(state, history=(clues, *state.history)) if state.history else state, role)

    def action_in(self, text: str) -> str | None:
        """The last run of 16 digits with no word among them."""
        runs = (re.sub("[^0-9]", "", run) for run in reversed(re.split(r"[A-Za-z]", text)))
        return next((run[-16:] for run in runs if len(run) >= 16), None)

    def act(self, board: Any, action: str) -> tuple[Any, str | None]:
        if max(action) > "4" or not sudoku.keeps(board.clues, action):
            return board, "It changed a clue or had a digit above 4, so it was refused."
        return replace(board, cells=action), None

    def solve(self, board: Any) -> str:
        return sudoku.as_lines(board.answer)


class TinyPlanPath(PlanPath):
    """Plan-Path in the tiny model's characters. The tool call `01-34` finds a path from row 0, column 1 to 3, 4."""

    runs_code = False
    _KEYS = str.maketrans("8246", "UDLR")

    def prompt(self, state: Position, role: str) -> str:
        return str(state.board.terse()) + ("?" if role == TOOL else f"={state.advice}=")

    def action_in(self, text: str) -> str | None:
        return text.translate(self._KEYS) if re.fullmatch("[8246]+", text) else None

    def consult(self, board: Any, reply: str) -> tuple[str, str | None]:
        call = re.fullmatch("([0-9])([0-9])-([0-9])([0-9])", reply)
        row, column, *goal = map(int, call.groups()) if call else (0, 0)
        moves = route(board.walls, (row, column), tuple(goal)) if call else None
        return moves.translate(TERSE) if moves else "#", moves or None

    def demonstrate(self, state: Position, role: str) -> str:
        if role == TOOL:
            return "{}{}-{}{}".format(*state.board.agent, *state.board.goal)
        return str(state.board.solution()).translate(TERSE)
