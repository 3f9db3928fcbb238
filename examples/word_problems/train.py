"""Teach SmolLM2-135M to answer a word problem with an arithmetic expression. README.md describes the data."""

import argparse
import ast
import json
import math
import operator
import re
import sys
import warnings
from pathlib import Path
from typing import Any

import etude

WORKED_TURNS = [
    ("Ana has 12 pens and buys 5 more. How many pens does she have?", "12 + 5"),
    ("A box holds 6 eggs. How many eggs are in 4 boxes?", "6 * 4"),
    ("Raj had 30 cards, lost 8 and won 3. How many has he now?", "30 - 8 + 3"),
    ("18 sweets are shared by 3 boys. How many does each get?", "18 / 3"),
]
# With --explain, each worked turn says this first.
REASONS = [
    "Ana starts with 12 pens, and buying 5 more gives her more pens. So the answer is",
    "There are 4 boxes, and each box has the same 6 eggs in it. So the answer is",
    "Raj starts with 30 cards. Losing 8 leaves fewer, and winning 3 gives more. So the answer is",
    "There are 18 sweets in all, which are split equally among 3 boys. So the answer is",
]
TERM = r"\(*\d+(?:\.\d+)?\)*"
EXPRESSION = re.compile(rf"{TERM}(?: *[-+*/] *{TERM})+")
OPERATIONS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def conversation(question: str, explain: bool = False) -> list[dict[str, str]]:
    task = "Explain, then end with one arithmetic expression." if explain else "Reply with one arithmetic expression."
    messages = [{"role": "system", "content": task}]
    for (example, expression), reason in zip(WORKED_TURNS, REASONS, strict=True):
        reply = f"{reason} {expression}" if explain else expression
        messages += [{"role": "user", "content": example}, {"role": "assistant", "content": reply}]
    return [*messages, {"role": "user", "content": question}]


def problems(file: Path, explain: bool = False) -> list[dict[str, Any]]:
    found = []
    for number, line in enumerate(file.read_bytes().strip().splitlines(), 1):
        try:
            row = json.loads(line)
            # GSM8K's answers end as "#### 1,200".
            answer = float(str(row["answer"]).rpartition("####")[2].replace(",", ""))
            prompt = conversation(row["question"], explain)
            found.append(row | {"prompt": prompt, "answer": answer, "file": file.stem})
        except (ValueError, KeyError, TypeError):
            sys.exit(f"{file}, line {number} must be JSON with a question, and an answer that is a number.")
    return found


def value(node: ast.expr) -> float:
    """Numbers and + - * / only: a model's reply is never run as code."""
    if isinstance(node, ast.BinOp) and type(node.op) in OPERATIONS:
        return OPERATIONS[type(node.op)](value(node.left), value(node.right))
    if isinstance(node, ast.Constant) and type(node.value) in (int, float):
        return float(node.value)
    raise ValueError("not arithmetic")


def expression_reward(completion: str, answer: float, **row: Any) -> float:
    """1 if the expression's value is the answer."""
    try:
        with warnings.catch_warnings(action="ignore"):  # Python's parser remarks on replies such as "3in".
            result = value(ast.parse(completion.strip(), mode="eval").body)
    except (SyntaxError, ValueError, ZeroDivisionError):
        return 0.0
    return float(math.isclose(result, answer, rel_tol=1e-4))


def explained_reward(completion: str, answer: float, **row: Any) -> float:
    """Judges the last expression in a longer reply."""
    return expression_reward(["", *EXPRESSION.findall(completion)][-1], answer)


def settings(folder: Path, imitate: bool = False, wide: bool = False, explain: bool = False) -> dict[str, Any]:
    train = problems(folder / "mawps_train.jsonl", explain)
    task = {
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "data": train + (problems(folder / "gsm8k_train.jsonl", explain) if wide else []),
        "eval": problems(folder / "mawps_test.jsonl", explain),
        "eval.every": 0,
        "reward": explained_reward if explain else expression_reward,
        "rollout": {"max_tokens": 40 if explain else 24},
        "steps": 70,
    }
    imitation = {"warm_start": {"data": train, "completion": "expression", "steps": 50, "lr": 1e-4}, "steps": 0}
    return task | (imitation if imitate else {})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with mawps_train.jsonl and mawps_test.jsonl")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--imitate", action="store_true", help="train on the right expressions, and not by reward")
    form.add_argument("--explain", action="store_true", help="ask for a reason before the expression")
    parser.add_argument("--wide", action="store_true", help="mix in gsm8k_train.jsonl, which is mostly out of reach")
    parser.add_argument("--svamp", action="store_true", help="then also test on 300 problems of svamp.jsonl")
    parser.add_argument("--rl-only", action="store_true", help="learn from the reward alone, with no imitation first")
    parser.add_argument("--seed", type=int, default=0, help="0 by default")
    parser.add_argument("--steps", type=int, help="70 by default")
    parser.add_argument("--out", help="the run's folder; runs/word_problems by default")
    options = parser.parse_args()
    variant = "-imitated" * options.imitate + "-wide" * options.wide + "-explained" * options.explain
    out = options.out or f"runs/word_problems{variant}" + "-rl" * options.rl_only
    changes = {} if options.steps is None else {"steps": options.steps}
    changes |= {"imitation": False} if options.rl_only else {}
    try:
        harder = problems(options.data / "svamp.jsonl", options.explain) if options.svamp else []
        task = settings(options.data, options.imitate, options.wide, options.explain)
        run = etude.train(**task | changes, seed=options.seed, out=out)
        if harder:
            result = etude.evaluate(run.path, eval=harder, reward=task["reward"], **{"eval.problems": 300})
            print(f"Accuracy on SVAMP: {result['accuracy']:.1%}")
    except FileNotFoundError as error:
        sys.exit(f"There is no {error.filename}. README.md says how to make it.")
    except (OSError, etude.EtudeError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
