"""A live bar on a terminal, and a line now and then in a log."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Self

from rich.progress import BarColumn, TextColumn
from rich.progress import Progress as Bar

from etude.console import console, note
from etude.types import Row

SECONDS_BETWEEN_LINES = 10
SECONDS_BEFORE_HEARTBEAT = 3
FORMATS = {"accuracy": "{:.0%}", "tokens/s": "{:,.0f}"}


def judged_by(row: Row) -> str:
    """The phrase that follows an accuracy to name the reward that judged it, where a run has several."""
    return f", judged by '{row['judge']}' (eval.reward)" if row.get("judge") else ""


@contextmanager
def heartbeat(status: Callable[[], str]) -> Iterator[None]:
    """Print the status now and then, if the work lasts. From a thread, since one batch can take minutes."""
    started, ended = time.monotonic(), threading.Event()

    def beat() -> None:
        wait = SECONDS_BEFORE_HEARTBEAT
        while not ended.wait(wait):
            note(f"{status()}, {timedelta(seconds=round(time.monotonic() - started))} so far")
            wait = SECONDS_BETWEEN_LINES

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


class Progress:
    def __init__(self, label: str, done: int, total: int, token_limit: int | None = None) -> None:
        self._label = label
        self._token_limit = token_limit or math.inf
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

    def show(self, done: int, values: dict[str, Any], tokens: int = 0) -> None:
        now = time.monotonic()
        end = min(self._total, max(done, done * self._token_limit / tokens)) if tokens else self._total
        left = timedelta(seconds=round((now - self._started) / (done - self._first) * (end - done)))
        shown = [f"{name} {_formatted(name, value)}" for name, value in values.items() if value is not None]
        line = "  ".join([f"{self._label} {done}/{self._total}", *shown, f"{left} left"])
        self._bar.update(self._task, total=end, completed=done, description=line)
        if done == end or (not console.is_terminal and now - self._printed >= SECONDS_BETWEEN_LINES):
            self._printed = now
            note(line)

    def show_row(self, row: Row) -> None:
        """Show the progress in a row of metrics.jsonl."""
        if row["step"] > self._first:
            before = self._previous or {"tokens": 0, "seconds": 0.0}
            rate = (row["tokens"] - before["tokens"]) / (row["seconds"] - before["seconds"])
            accuracy = f"accuracy ({row['judge']})" if row.get("judge") else "accuracy"
            values = {"reward": row["reward"], accuracy: row["accuracy"], "tokens/s": rate}
            self.show(row["step"], values, row["tokens"])
        else:
            self._started = time.monotonic()
        self._previous = row
        if "eval_accuracy" in row:
            low, high = row["eval_pass@1_interval"]
            accuracy = f"{row['eval_accuracy']:.1%} (95% interval {low:.1%} to {high:.1%})"
            reward, failed = row.get("eval_reward"), row.get("eval_failed")
            paid = "" if reward in (None, row["eval_accuracy"]) else f"; reward {reward:.3g}"
            lost = f"; {failed:.0%} of episodes failed, and count as unsolved" if failed else ""
            note(f"step {row['step']}: held-out accuracy {accuracy}{judged_by(row)}{paid}{lost}")


def _formatted(name: str, value: Any) -> str:
    return FORMATS.get(name.partition(" ")[0], "{:.3g}").format(value)
