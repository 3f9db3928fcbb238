"""Train a team on word problems with AT-GRPO: a starter writes the first operation, and a finisher the rest."""

import argparse
import re
import sys
from collections import Counter
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import Any

from train import expression_reward
from train import settings as one_agent_settings

import etude
from etude.teams import Environment, Outcome

SPLITS = "data", "eval"
NUMBER = r"\d+(?:\.\d+)?"
FIRST_OPERATION = re.compile(rf"({NUMBER}) *([-+*/]) *({NUMBER})")
# Each is a question, the starter's operation, and the finisher's if the question has numbers left.
WORKED_TURNS = [
    ("Ana has 12 pens and 3 caps, and buys 5 more pens. How many pens does she have?", "12 + 5", "Done"),
    ("A box holds 6 eggs. How many eggs are in 4 boxes?", "6 * 4", None),
    ("Raj had 30 cards, lost 8 and won 3. How many has he now?", "30 - 8", "+ 3"),
    ("18 sweets are shared by 3 boys. How many does each get?", "18 / 3", None),
    ("Lin picks 9 red plums and 7 green ones, and eats 2. How many are left?", "9 + 7", "- 2"),
    ("Of 20 buns, 2 are eaten and the rest go in bags of 6. How many bags are filled?", "20 - 2", "/ 6"),
]


@dataclass
class Working:
    question: str
    answer: float
    start: str = ""


def unused_numbers(question: str, start: str) -> list[str]:
    return list((Counter(re.findall(NUMBER, question)) - Counter(re.findall(NUMBER, start))).elements())


def exchange(question: str, start: str = "", ending: str | None = None) -> list[dict[str, str]]:
    """The finisher's prompt continues the starter's, so Etude runs the question once for both."""
    unused = unused_numbers(question, start) if start else []
    texts = [question, start, unused and f"Unused: {', '.join(unused)}", ending]
    return [{"role": role, "content": text} for role, text in zip(cycle(["user", "assistant"]), texts) if text]


class Relay(Environment):
    """Both roles are paid from the answer alone, with no worked solution. No prompt or ending depends on it."""

    roles = ("starter", "finisher")

    def start(self, problem: Any) -> Working:
        return Working(problem.row["question"], problem.row["answer"])

    def prompt(self, state: Working, role: str) -> list[dict[str, str]]:
        task = {"role": "system", "content": "Reply with one arithmetic operation."}
        worked = [message for turn in WORKED_TURNS for message in exchange(*turn)]
        return [task, *worked, *exchange(state.question, state.start)]

    def step(self, state: Working, role: str, reply: str) -> Outcome:
        if role == "finisher":
            right = expression_reward(f"({state.start}) {reply.strip().removeprefix('Done')}", state.answer)
            return Outcome(state, team=right, done=True, success=bool(right))
        if not (found := FIRST_OPERATION.match(reply.strip())):
            return Outcome(state, done=True)
        state.start = " ".join(found.groups())
        unused = unused_numbers(state.question, state.start)
        # The starter is paid for what a good finisher could make of its operation.
        endings = ["", *(f" {sign} {number}" for sign in "+-*/" for number in unused)]
        rewards = [expression_reward(f"({state.start}){ending}", state.answer) for ending in endings]
        # What follows the operation is ignored. Unless it costs something, replies drift to the token limit.
        brevity = 0.2 * (found[0] == reply.strip())
        return Outcome(state, team=max(rewards), local=brevity, done=not unused, success=bool(rewards[0]))


def alone(question: str) -> list[dict[str, str]]:
    """One agent has the same worked turns, each as a whole expression."""
    messages = [{"role": "system", "content": "Reply with one arithmetic expression."}]
    for example, start, ending in WORKED_TURNS:
        first = f"({start})" if ending and ending[0] in "*/" else start
        messages += exchange(example, start if ending in (None, "Done") else f"{first} {ending}")[:2]
    return messages + exchange(question)


def settings(folder: Path, method: str = "at-grpo") -> dict[str, Any]:
    """Every method has the same number of tokens to generate."""
    task = one_agent_settings(folder) | {"steps": 1000, "token_limit": 60_000}
    if method == "single":
        return task | {part: [row | {"prompt": alone(row["question"])} for row in task[part]] for part in SPLITS}
    team = {"use": Relay, "method": method, "turns": 1}
    return task | {"team": team, "reward": None, "objective": "explore"}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with mawps_train.jsonl and mawps_test.jsonl")
    parser.add_argument("--method", choices=["at-grpo", "grpo", "single"], default="at-grpo", help="or a control")
    parser.add_argument("--seed", type=int, default=0, help="0 by default")
    parser.add_argument("--steps", type=int, help="by default, as many as generate 60,000 tokens")
    parser.add_argument("--out", help="the run's folder; runs/word_problems-METHOD by default")
    options = parser.parse_args()
    out = options.out or f"runs/word_problems-{options.method}"
    steps = {} if options.steps is None else {"steps": options.steps}
    try:
        etude.train(**settings(options.data, options.method) | steps, seed=options.seed, out=out)
    except FileNotFoundError as error:
        sys.exit(f"There is no {error.filename}. README.md says how to make it.")
    except (OSError, etude.EtudeError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
