"""Countdown: reach a target with + - * /, using each of some numbers once. The level is how many numbers, less 2."""

import operator
import random
from collections.abc import Sequence

from etude.tasks.task import Split, boxed_demonstrations, generate
from etude.types import Row

SIZES = {"train": 30_000, "eval": 300, "demonstrations": 3000}
OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.floordiv}
MAX_NUMBER, MAX_TARGET = 99, 999


def prompt(numbers: Sequence[int], target: int) -> str:
    return (
        f"Using each of the numbers {', '.join(map(str, numbers))} exactly once, write an expression that equals "
        f"{target}. You may use +, -, *, / and parentheses. Put only the expression in \\boxed{{}}."
    )


def _problem(rng: random.Random, level: int) -> Row:
    while True:
        numbers = [rng.randint(1, MAX_NUMBER) for _ in range(level + 2)]
        terms = [(number, str(number)) for number in numbers]
        while len(terms) > 1:
            (right, right_text), (left, left_text) = sorted(terms.pop(rng.randrange(len(terms))) for _ in range(2))
            signs = "+" + "-" * (left > right) + "*" * (left * right <= MAX_TARGET) + "/" * (left % right == 0)
            sign = rng.choice(signs)
            terms.append((OPERATIONS[sign](left, right), f"({left_text} {sign} {right_text})"))
        [(target, text)] = terms
        if target <= MAX_TARGET:
            row = {"prompt": prompt(numbers, target), "answer": text[1:-1]}
            return row | {"nums": numbers, "target": target, "level": level}


def rows(split: Split, levels: Sequence[int]) -> list[Row]:
    made = generate(
        lambda rng: _problem(rng, rng.choice(levels)),
        lambda row: f"{sorted(row['nums'])} {row['target']}",
        split,
        SIZES[split],
    )
    return boxed_demonstrations(made, split)
