"""Five real tasks, each as a user would give it: rows, a reward and a limit on tokens.

The defaults were tuned on `routing` and `word-problems` alone.
"""

import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from measuring.arms import tiny_model
from measuring.examples import TINY_ROWS, example
from measuring.options import Options
from suite_rewards import same_slots, same_words
from workloads import MODEL

HELD_OUT = 300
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


def extraction(folder: Path) -> dict:
    """Restaurants-8k's messages, to JSON with the slots that they fill."""

    def row_of(row: dict) -> dict:
        prompt = f"Asked for: {', '.join(row['asked']) or 'nothing'}\nMessage: {row['message']}"
        return {"prompt": prompt, "answer": json.dumps({k: row["slots"][k] for k in SLOTS if k in row["slots"]})}

    system = f"Reply with JSON that has those of {', '.join(SLOTS)} that the message gives, in its own words."
    task = {"data.system": system, "reward": same_slots, "rollout.max_tokens": 48}
    return mapped(read(folder, "restaurants"), row_of) | task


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


REPLY_COLUMNS = {"word-problems": "expression", "rewriting": "original"}


@dataclass(frozen=True)
class Task:
    """A task's settings for Etude, and the same task in the form that TRL takes."""

    settings: dict
    reply_column: str

    @property
    def model(self) -> str:
        return self.settings["model"]

    def demonstrations(self) -> list[dict]:
        def messages(prompt: str | list[dict]) -> list[dict]:
            if isinstance(prompt, list):
                return prompt
            return [{"role": "system", "content": self.settings["data.system"]}, {"role": "user", "content": prompt}]

        return [
            {"prompt": messages(row[self.settings.get("data.prompt", "prompt")])}
            | {"completion": [{"role": "assistant", "content": row[self.reply_column]}]}
            for row in self.settings["data.train"]
        ]

    def score(self, reply: str, number: int) -> float:
        """The reward of a reply to the training row of this number."""
        reward, row = self.settings["reward"], self.settings["data.train"][number]
        if reward == "exact":
            return float(reply.strip() == row["answer"])
        wanted = inspect.signature(reward).parameters
        return reward(reply, **{name: value for name, value in row.items() if name in wanted})


def task(options: Options, name: str) -> Task:
    settings = {"model": MODEL, "eval.problems": HELD_OUT} | TASKS[name](options.data)
    if options.tiny:
        few = {key: rows[:TINY_ROWS] for key, rows in settings.items() if isinstance(rows, list)}
        # The tiny model's tokenizer reads only digits, and a prompt needs a token.
        settings |= few | {"model": tiny_model(options), "reward.check": False, "data.system": "2"}
    return Task(settings, REPLY_COLUMNS.get(name, "answer"))
