"""Each task's settings, with the imitation that gives its shared start. Prompts go through no chat template."""

import random
from collections.abc import Callable
from pathlib import Path

from measuring.examples import example
from measuring.timed_runs import Task

from small import mazes, programs, puzzles, routing

DEMONSTRATED_WORD_PROBLEMS = 200


def _task(rows: Callable[[str], list[dict]], settings: dict, steps: int, reply: str | None = "answer", **more) -> Task:
    imitation = {"data": rows("demonstrations"), "completion": reply, "steps": steps, "batch": 8, "lr": 2e-4} | more
    return Task({"data.train": rows("train"), "data.eval": rows("eval"), "data.chat": False} | settings, imitation)


def countdown() -> Task:
    return _task(puzzles.countdown, {"reward": "countdown", "rollout.max_tokens": 10}, 60, batch=16)


def zebra() -> Task:
    return _task(puzzles.streets, {"reward": "zebra", "rollout.max_tokens": 10}, 60)


def arc() -> Task:
    return _task(puzzles.rows_of_cells, {"reward": "exact", "rollout.max_tokens": 10}, 100)


def countdown_with_working() -> Task:
    settings = {"reward": "countdown", "rollout.max_tokens": 176, "eval.problems": 150}
    return _task(puzzles.countdown_with_working, settings, 200, "working", lr=3e-4)


def careless_countdown(searcher: str) -> Task:
    """`searcher` is the start of `countdown_with_working`. Greedy searches go round in circles, so the test samples."""
    settings = {"model": searcher, "reward": "countdown", "rollout.max_tokens": 176}
    return _task(puzzles.careless_countdown, settings | {"eval.temperature": 1.0}, 16, "working", lr=1e-4)


def requests(folder: Path, kinds: tuple[str, ...] = ()) -> Task:
    settings = {"reward": routing.reward, "rollout.max_tokens": 6, "eval.problems": 500}
    return _task(routing.splits(folder, kinds).get, settings, 12)


def wide_word_problems(folder: Path) -> Task:
    """MAWPS, in a bank of which six sevenths are from GSM8K. The reply is an expression, and the test is MAWPS."""
    script = example("word_problems.train")

    def read(name: str) -> list[dict]:
        return [
            {"prompt": f"{row['question']} =>", "answer": row["answer"], "file": name}
            | {"expression": " " + row.get("expression", "").replace(" ", "")}
            for row in script.problems(folder / f"{name}.jsonl")
        ]

    easy, shown = random.Random(0).sample(rows := read("mawps_train"), len(rows)), DEMONSTRATED_WORD_PROBLEMS
    splits = {"demonstrations": easy[:shown], "train": easy[shown:] + read("gsm8k_train"), "eval": read("mawps_test")}
    settings = {"reward": script.expression_reward, "rollout.max_tokens": 16, "eval.problems": 200}
    return _task(splits.get, settings, 4, "expression", lr=1e-4)


def plan_path() -> Task:
    settings = {"team.use": "small.mazes:Team", "team.turns": mazes.TURNS, "rollout.max_tokens": 12}
    return _task(mazes.rows, settings, 170, None)


def one_line_programs() -> Task:
    settings = {"team.use": "code", "team.turns": 2, "rollout.max_tokens": 40}
    return _task(programs.rows, settings, 16, "completion", lr=1e-4, data=programs.demonstrations())
