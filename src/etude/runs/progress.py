"""A live bar on a terminal, and a line now and then in a log."""

import time
from datetime import timedelta
from typing import Any, Self

from rich.progress import BarColumn, TextColumn
from rich.progress import Progress as Bar

from etude.console import console, note
from etude.types import Row

SECONDS_BETWEEN_LINES = 10
FORMATS = {"accuracy": "{:.0%}", "tokens/s": "{:,.0f}"}


class Progress:
    def __init__(self, label: str, done: int, total: int) -> None:
        self._label = label
        self._first = done
        self._total = total
        self._started = time.monotonic()
        self._printed = -float("inf")
        self._previous: Row | None = None
        self._bar = Bar(
            BarColumn(12),
            TextColumn("{task.description}", markup=False),
            console=console,
            transient=True,
            disable=not console.is_terminal,
            refresh_per_second=2,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task(f"{label} {done}/{total}", total=total, completed=done)

    def __enter__(self) -> Self:
        self._bar.__enter__()
        return self

    def __exit__(self, *details: Any) -> None:
        if console.is_terminal:
            self._bar.stop()

    def show(self, done: int, values: dict[str, Any]) -> None:
        now = time.monotonic()
        left = timedelta(seconds=round((now - self._started) / (done - self._first) * (self._total - done)))
        shown = [f"{name} {FORMATS.get(name, '{:.3g}').format(v)}" for name, v in values.items() if v is not None]
        line = "  ".join([f"{self._label} {done}/{self._total}", *shown, f"{left} left"])
        self._bar.update(self._task, completed=done, description=line)
        if done == self._total or (not console.is_terminal and now - self._printed >= SECONDS_BETWEEN_LINES):
            self._printed = now
            note(line)

    def show_row(self, row: Row) -> None:
        """A row of metrics.jsonl."""
        if row["step"] > self._first:
            before = self._previous or {"tokens": 0, "seconds": 0.0}
            rate = (row["tokens"] - before["tokens"]) / (row["seconds"] - before["seconds"])
            self.show(row["step"], {"reward": row["reward"], "accuracy": row["accuracy"], "tokens/s": rate})
        else:
            self._started = time.monotonic()
        self._previous = row
        if "eval_accuracy" in row:
            low, high = row["eval_pass@1_interval"]
            accuracy = f"{row['eval_accuracy']:.1%} (95% interval {low:.1%} to {high:.1%})"
            note(f"step {row['step']}: held-out accuracy {accuracy}")
