"""Teach SmolLM2-135M to answer a word problem with an arithmetic expression. README.md describes the data."""

import argparse
import ast
import json
import math
import operator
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
OPERATIONS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def conversation(question: str) -> list[dict[str, str]]:
    messages = [{"role": "system", "content": "Reply with one arithmetic expression."}]
    for example, expression in WORKED_TURNS:
        messages += [{"role": "user", "content": example}, {"role": "assistant", "content": expression}]
    return [*messages, {"role": "user", "content": question}]


def problems(file: Path) -> list[dict[str, Any]]:
    found = []
    for number, line in enumerate(file.read_bytes().strip().splitlines(), 1):
        try:
            row = json.loads(line)
            # GSM8K's answers end as "#### 1,200".
            answer = float(str(row["answer"]).rpartition("####")[2].replace(",", ""))
            found.append(row | {"prompt": conversation(row["question"]), "answer": answer, "file": file.stem})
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


def settings(folder: Path, imitate: bool = False, wide: bool = False) -> dict[str, Any]:
    train = problems(folder / "mawps_train.jsonl")
    task = {
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "data": train + (problems(folder / "gsm8k_train.jsonl") if wide else []),
        "eval": problems(folder / "mawps_test.jsonl"),
        "eval.every": 0,
        "reward": expression_reward,
        "rollout": {"problems": 8, "group": 8, "max_tokens": 24},
        "steps": 70,
    }
    imitation = {"warm_start": {"data": train, "completion": "expression", "steps": 50, "lr": 1e-4}, "steps": 0}
    return task | (imitation if imitate else {})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with mawps_train.jsonl and mawps_test.jsonl")
    parser.add_argument("--imitate", action="store_true", help="train on the right expressions, and not by reward")
    parser.add_argument("--wide", action="store_true", help="mix in gsm8k_train.jsonl, which is mostly out of reach")
    parser.add_argument("--svamp", action="store_true", help="then also test on 300 problems of svamp.jsonl")
    parser.add_argument("--seed", type=int, default=0, help="0 by default")
    parser.add_argument("--steps", type=int, help="70 by default")
    parser.add_argument("--out", help="the run's folder; runs/word_problems by default")
    options = parser.parse_args()
    out = options.out or "runs/word_problems" + "-imitated" * options.imitate + "-wide" * options.wide
    steps = {} if options.steps is None else {"steps": options.steps}
    try:
        harder = problems(options.data / "svamp.jsonl") if options.svamp else []
        run = etude.train(**settings(options.data, options.imitate, options.wide) | steps, seed=options.seed, out=out)
        if harder:
            result = etude.evaluate(run.path, eval=harder, reward=expression_reward, **{"eval.problems": 300})
            print(f"Accuracy on SVAMP: {result['accuracy']:.1%}")
    except FileNotFoundError as error:
        sys.exit(f"There is no {error.filename}. README.md says how to make it.")
    except (OSError, etude.EtudeError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
