"""Built-in problems, generated on demand."""

from functools import partial

from etude.tasks import arc, chains, countdown, mazes, smallest, sokoban, sudoku, zebra
from etude.tasks.task import Split, Task

TASKS = {
    "chains": Task(partial(chains.rows, top_level=10), reward="exact"),
    "chains-wide": Task(partial(chains.rows, top_level=chains.WIDE_LEVELS), reward="exact"),
    "chains-padded": Task(chains.padded_rows, reward="exact"),
    "arc-tiny": Task(arc.tiny_rows, reward="exact"),
    "smallest": Task(smallest.rows, reward="math"),
    "plan-path": Task(mazes.rows, reward=None),
    "plan-path-tiny": Task(mazes.tiny_rows, reward=None),
    "sokoban": Task(sokoban.rows, reward=None),
    "sudoku": Task(sudoku.rows, reward=None),
}
for name, puzzle in {"countdown": countdown, "zebra": zebra, "arc": arc}.items():
    TASKS[name] = Task(partial(puzzle.rows, levels=(1, 2, 3)), reward=name)
    TASKS[f"{name}-hard"] = Task(partial(puzzle.rows, levels=(4,)), reward=name)

__all__ = ["TASKS", "Split", "Task"]
