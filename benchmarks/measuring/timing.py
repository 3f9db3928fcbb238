"""The clocks that the experiments read."""

import math
import resource
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from unittest.mock import patch

import etude
from etude.runs.events import IMITATED


def clocks() -> dict[str, float]:
    """The time by the wall clock, and the processor time of this process and of its descendants that have ended."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return {
        "seconds": time.perf_counter(),
        "processor_seconds": time.process_time() + children.ru_utime + children.ru_stime,
    }


def user_seconds() -> float:
    """This process's processor time, without the kernel's. A virtual machine's page faults vary tenfold in cost."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_utime


def spans(marks: list[dict[str, float]]) -> dict[str, list[float]]:
    """For each clock, the time from each of its readings to the next."""
    return {clock: [end[clock] - start[clock] for start, end in pairwise(marks)] for clock in marks[0]}


def timed(work: Callable[[], object]) -> float:
    """The processor seconds of one call."""
    started = clocks()
    work()
    return spans([started, clocks()])["processor_seconds"][0]


def ratio(ours: Callable[[], float], theirs: Callable[[], float], repeats: int) -> float:
    """The median ratio of two costs. They are measured in turn, so that both meet the machine's drift alike."""
    return statistics.median(ours() / theirs() for _ in range(repeats))


class StepClock(etude.Callback):
    """Reads the clocks, and the count of generated tokens, after each step of a run."""

    def __init__(self) -> None:
        self._marks: list[dict[str, float]] = []

    def on_step(self, metrics: dict) -> None:
        self._marks.append(clocks() | {"tokens": metrics["tokens"]})

    def steps(self) -> dict[str, list[float]]:
        """What each step took, but for the first, which warms up, and the last, which also checks the model."""
        return spans(self._marks[:-1])


class Stopwatch(etude.Callback):
    """Times a run from `start` on, has it evaluated off the clock as it passes each mark, and ends it at the last.

    Once its accuracy has reached the `target`, only the last mark is left.
    """

    def __init__(self, marks: tuple[float, ...], target: float = math.inf) -> None:
        self._target, self._marks, self._seconds, self._imitated = target, list(marks), 0.0, 0
        self.curve: list[dict] = []

    def start(self, *_: object) -> None:
        self._started = user_seconds()

    def wants_evaluation(self, metrics: dict) -> bool:
        self._seconds += user_seconds() - self._started
        return self._seconds >= self._marks[0]

    def on_step(self, metrics: dict) -> bool:
        self._imitated += IMITATED in metrics
        if "eval_accuracy" in metrics:
            point = {"step": metrics["step"], "imitated": self._imitated, "seconds": self._seconds}
            self.curve.append(point | {"tokens": metrics["tokens"], "accuracy": 100 * metrics["eval_accuracy"]})
            left = [mark for mark in self._marks if mark > self._seconds]
            self._marks = left[-1:] if self.curve[-1]["accuracy"] >= self._target else left
        self.start()
        return not self._marks


@contextmanager
def unsaved() -> Iterator[None]:
    """Within it, runs write no checkpoint and no model."""
    with patch("etude.training.loop.Trainer._save"), patch("etude.runs.folder.RunFolder.write_model"):
        yield
