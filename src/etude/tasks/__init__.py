"""Built-in problems, generated on demand."""

from functools import partial

from etude.tasks import chains
from etude.tasks.task import Split, Task

TASKS = {
    "chains": Task(partial(chains.rows, top_level=10), reward="exact"),
    "chains-wide": Task(partial(chains.rows, top_level=24), reward="exact"),
}

__all__ = ["TASKS", "Split", "Task"]
