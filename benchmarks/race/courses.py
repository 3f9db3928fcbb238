"""The races of time_to_target.py: their tasks and targets, the settings that each side may try, and those it chose."""

import random
import runpy
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from etude.config import read_settings
from etude.tasks import TASKS

EXAMPLES = Path(__file__).parents[2] / "examples"

Choice = tuple[int, int, float]
"""Problems a step, rollouts a problem, and the learning rate."""


def as_settings(choice: Choice) -> dict:
    """A rate that is set by hand was tuned with plain RLOO."""
    return dict(zip(("rollout.problems", "rollout.group", "optim.lr"), choice, strict=True)) | {"objective.use": "rloo"}


@dataclass(frozen=True)
class Task:
    """All that the two sides share."""

    model: str
    train: list[dict]
    held_out: list[dict]
    reward: Callable[..., float]
    max_tokens: int


def right(completion: str, answer: str, **row: object) -> float:
    return float(completion.strip() == answer)


def with_number(row: dict, number: int) -> dict:
    first, *rest = row["prompt"]
    return row | {"prompt": [first | {"content": f"{number}. {first['content']}"}, *rest]}


@dataclass(frozen=True, kw_only=True)
class Course:
    name: str
    """A recipe's, or with dashes an example's."""
    title: str
    built_in: str | None = None
    """The recipe's task. An example reads its rows from `data`."""
    data: Path | None = None
    numbered: bool = False
    """Whether an example's prompts begin with their own numbers, so that they have no beginning in common."""
    target: float
    every: int
    """Steps between evaluations."""
    held_out: int
    patience: float
    """Seconds of training after which a run has failed."""
    most_steps: int = 100_000
    """Steps after which it has failed too: a stalled run's are so quick that its evaluations would take hours."""
    micro_batch: int
    """TRL's."""
    mixed_precision: bool = False
    """Whether TRL computes in bf16 on a CPU that has it. It saves a third of a step, but rounds small updates away."""
    grid: tuple[Choice, ...]
    tuned: dict[str, Choice]
    """For `trl`, and for `allocation` unless Etude runs on its defaults."""
    warmup_steps: int = 0
    """For a rate that is set by hand."""

    def task(self) -> Task:
        if self.built_in:
            recipe, rows = read_settings(self.name), TASKS[self.built_in].rows
            train, test = ([{k: row[k] for k in ("prompt", "answer")} for row in rows(s)] for s in ("train", "eval"))
            return Task(recipe["model"], train, self._some(test), right, recipe["rollout.max_tokens"])
        given = runpy.run_path(str(EXAMPLES / self.name.replace("-", "_") / "train.py"))["settings"](self.data)
        test, max_tokens = self._some(given["eval"]), given["rollout"]["max_tokens"]
        train = list(map(with_number, given["data"], count())) if self.numbered else given["data"]
        return Task(given["model"], train, test, given["reward"], max_tokens)

    def _some(self, rows: list[dict]) -> list[dict]:
        return rows if len(rows) <= self.held_out else random.Random(0).sample(rows, self.held_out)


ON_CHAINS = {
    "every": 5,
    "held_out": 500,
    "patience": 600,
    "micro_batch": 128,
    "grid": ((16, 8, 2e-4), (16, 8, 3e-4), (8, 8, 2e-4), (8, 8, 1e-4), (16, 4, 2e-4), (32, 4, 3e-4)),
    "tuned": {"trl": (8, 8, 1e-4), "allocation": (8, 8, 2e-4)},
}
ON_EXAMPLES = {
    "every": 2,
    "held_out": 256,
    "patience": 3000,
    "most_steps": 200,
    "micro_batch": 4,
    "warmup_steps": 3,
}

COURSES = {
    course.name: course
    for course in (
        Course(
            name="chains-wide", title="A tiny model on chains-wide", built_in="chains-wide", target=0.9, **ON_CHAINS
        ),
        Course(name="chains", title="A tiny model on chains", built_in="chains", target=0.95, **ON_CHAINS),
        Course(
            name="quickstart",
            title="Pretrained SmolLM2-135M",
            built_in="smallest",
            target=0.6,
            every=2,
            held_out=128,
            patience=1100,
            most_steps=100,
            micro_batch=4,
            grid=((4, 4, 1e-5), (2, 4, 1e-5), (4, 4, 2e-5), (8, 4, 2e-5)),
            tuned={"trl": (4, 4, 1e-5), "allocation": (4, 4, 2e-5)},
            warmup_steps=4,
        ),
        Course(
            name="function-calls",
            title="Function calls",
            target=0.56,
            grid=((4, 4, 2e-5), (4, 4, 1e-5), (4, 4, 4e-5), (8, 4, 4e-5), (2, 4, 2e-5), (2, 8, 2e-5)),
            tuned={"trl": (4, 4, 2e-5)},
            mixed_precision=True,
            **ON_EXAMPLES,
        ),
        Course(
            name="word-problems",
            title="Word problems",
            target=0.232,
            grid=((8, 8, 2e-5), (8, 8, 4e-5), (8, 4, 2e-5), (4, 8, 2e-5), (4, 8, 1e-5), (4, 4, 1e-5), (4, 8, 5e-6)),
            tuned={"trl": (4, 8, 1e-5)},
            **ON_EXAMPLES,
        ),
    )
}
