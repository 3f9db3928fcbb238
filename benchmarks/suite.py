"""Five real tasks, each as a user would give it: rows, a reward and a limit on tokens.

Imitation's defaults were tuned on `routing` and `word-problems` alone.
"""

import json
from collections.abc import Callable
from pathlib import Path

from measuring.examples import example
from workloads import MODEL

ROUTED_DOMAIN = "banking"
SLOTS = ("date", "time", "people", "first_name", "last_name")


def read(folder: Path, name: str) -> dict[str, list[dict]]:
    files = {"data.train": folder / f"{name}_train.jsonl", "data.eval": folder / f"{name}_test.jsonl"}
    return {key: list(map(json.loads, file.read_bytes().splitlines())) for key, file in files.items()}


def mapped(sets: dict[str, list[dict]], row_of: Callable[[dict], dict | None]) -> dict[str, list[dict]]:
    return {key: list(filter(None, map(row_of, rows))) for key, rows in sets.items()}


def from_example(name: str, folder: Path) -> dict:
    task = example(f"{name}.train").settings(folder)
    given = {"data.train": task["data"], "data.eval": task["eval"], "reward": task["reward"]}
    return given | {"eval.reward": task["reward"].__name__, "rollout.max_tokens": task["rollout"]["max_tokens"]}


def routing(folder: Path) -> dict:
    """CLINC150's banking requests, to one of 15 intents."""
    sets = mapped(
        read(folder, "clinc"),
        lambda row: {"prompt": row["request"], "answer": row["intent"]} if row["domain"] == ROUTED_DOMAIN else None,
    )
    labels = ", ".join(sorted({row["answer"] for row in sets["data.train"]}))
    return sets | {"data.system": f"Reply with one of: {labels}.", "reward": "exact", "rollout.max_tokens": 12}


def same_slots(completion: str, answer: str) -> float:
    try:
        return float(json.loads(completion) == json.loads(answer))
    except ValueError:
        return 0.0


def extraction(folder: Path) -> dict:
    """Restaurants-8k's messages, to JSON with the slots that they fill."""

    def row_of(row: dict) -> dict:
        prompt = f"Asked for: {', '.join(row['asked']) or 'nothing'}\nMessage: {row['message']}"
        return {"prompt": prompt, "answer": json.dumps({k: row["slots"][k] for k in SLOTS if k in row["slots"]})}

    system = f"Reply with JSON that has those of {', '.join(SLOTS)} that the message gives, in its own words."
    task = {"data.system": system, "reward": same_slots, "rollout.max_tokens": 48}
    return mapped(read(folder, "restaurants"), row_of) | task


def same_words(completion: str, original: str) -> float:
    return float(completion.lower().strip(" ?\n").split() == original.lower().strip(" ?\n").split())


def rewriting(folder: Path) -> dict:
    """Disfl-QA's disfluent questions, to the questions that were meant."""
    task = {"data.system": "Write the question that was meant.", "data.prompt": "disfluent", "reward": same_words}
    sets = mapped(read(folder, "disfl"), lambda row: row if row["disfluent"].strip() else None)
    return sets | task | {"rollout.max_tokens": 48}


TASKS: dict[str, Callable[[Path], dict]] = {
    "routing": routing,
    "word-problems": lambda folder: from_example("word_problems", folder),
    "function-calls": lambda folder: from_example("function_calls", folder),
    "extraction": extraction,
    "rewriting": rewriting,
}


def settings(name: str, folder: Path) -> dict:
    return {"model": MODEL} | TASKS[name](folder)
