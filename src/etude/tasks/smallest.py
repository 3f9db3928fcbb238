"""Pick the smallest of a few two-digit numbers.

Every prompt opens with the same worked examples, so an untrained chat model already answers with a bare number.
What it lacks is the comparison.
"""

import random

from etude.tasks.task import Split, generate
from etude.types import Messages, Row

EXAMPLES = [(59, 23, 81), (74, 90, 46), (18, 65, 37)]
SIZES = {"train": 4000, "eval": 256, "demonstrations": 4000}


def _question(numbers: list[int]) -> Messages:
    return [{"role": "user", "content": f"Smallest of {', '.join(map(str, numbers))}?"}]


def _problem(rng: random.Random) -> Row:
    numbers = rng.sample(range(10, 100), 3)
    prompt = [{"role": "system", "content": "Give only the answer."}]
    for example in EXAMPLES:
        prompt += [*_question(list(example)), {"role": "assistant", "content": str(min(example))}]
    return {"prompt": prompt + _question(numbers), "answer": str(min(numbers)), "numbers": numbers}


def rows(split: Split) -> list[Row]:
    # The same numbers in another order are the same problem.
    return generate(_problem, lambda row: str(sorted(row["numbers"])), split, SIZES[split])
