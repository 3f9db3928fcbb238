"""A run's progress: a live bar on a terminal or in a notebook, and a line now and then in a log."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Self

from rich.progress import BarColumn, TextColumn
from rich.progress import Progress as Bar

from etude.runs.accuracy import accuracy_text, judged_by, reward_means, reward_text
from etude.runs.events import IMITATED
from etude.types import Row
from etude.utils.console import console, note, printable
from etude.utils.notebook import InlineBar, in_notebook

SECONDS_BETWEEN_LINES = 10
SECONDS_BEFORE_HEARTBEAT = 3
FORMATS = {"accuracy": "{:.0%}", "tokens/s": "{:,.0f}"}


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
        self._inline = InlineBar() if in_notebook() else None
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
        if self._inline:
            self._inline.show(done, end, printable(line))
        elif done == end or (not console.is_terminal and now - self._printed >= SECONDS_BETWEEN_LINES):
            self._printed = now
            note(line)

    def show_row(self, row: Row) -> None:
        """Show the progress in a row of metrics.jsonl."""
        if row["step"] > self._first and IMITATED in row:
            self.show(row["step"], {"imitating, loss": row["loss"]}, row["tokens"])
        elif row["step"] > self._first:
            before = self._previous or {"tokens": 0, "seconds": 0.0}
            rate = (row["tokens"] - before["tokens"]) / (row["seconds"] - before["seconds"])
            accuracy = f"accuracy ({row['judge']})" if row.get("judge") else "accuracy"
            parts = {f"reward ({name})": mean for name, mean in reward_means(row).items() if row["accuracy"] is None}
            values = {"reward": row["reward"], **parts, accuracy: row["accuracy"], "tokens/s": rate}
            self.show(row["step"], values, row["tokens"])
        else:
            self._started = time.monotonic()
        self._previous = row
        if "eval_accuracy" in row:
            note(f"step {row['step']}: {_held_out_text(row)}")


def _held_out_text(row: Row) -> str:
    if "eval_loss" in row:
        return f"held-out loss {row['eval_loss']:.3g} nats a token"
    accuracy, reward, failed = row["eval_accuracy"], row.get("eval_reward"), row.get("eval_failed")
    lost = f"; {failed:.0%} of episodes failed" if failed else ""
    if accuracy is None:
        return (
            "no held-out reply was scored" if reward is None else f"held-out reward {reward_text(row, 'eval_')}"
        ) + lost
    paid = "" if reward in (None, accuracy) else f"; reward {reward_text(row, 'eval_')}"
    lost += ", and count as unsolved" * bool(failed)
    return f"held-out accuracy {accuracy_text(row, 'eval_', '95% interval ')}{judged_by(row, 'eval_')}{paid}{lost}"


def _formatted(name: str, value: Any) -> str:
    return FORMATS.get(name.partition(" ")[0], "{:.3g}").format(value)
