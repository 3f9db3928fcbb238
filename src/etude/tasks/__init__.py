"""Built-in problems, generated on demand."""

from functools import partial

from etude.tasks import chains, smallest
from etude.tasks.task import Split, Task

TASKS = {
    "chains": Task(partial(chains.rows, top_level=10), reward="exact"),
    "chains-wide": Task(partial(chains.rows, top_level=24), reward="exact"),
    "smallest": Task(smallest.rows, reward="math"),
}

__all__ = ["TASKS", "Split", "Task"]
