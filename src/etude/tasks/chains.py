"""Arithmetic left to right, modulo 10: `3+7*4-9?` has the answer `3+7=0*4=0-9=#1`."""

import operator
import random

from etude.tasks.task import Split, generate
from etude.types import Row

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
EVAL_LEVELS = range(1, 11)
WIDE_LEVELS = 24
PADDED_LENGTH = 2 * WIDE_LEVELS + 2
SIZES = {"train": 20_000, "eval": 500, "demonstrations": 30_000}


def chain(rng: random.Random, level: int) -> Row:
    value = rng.randrange(10)
    prompt = answer = str(value)
    for done in range(1, level + 1):
        sign, operand = rng.choice("+-*"), rng.randrange(10)
        value = OPERATIONS[sign](value, operand) % 10
        prompt += f"{sign}{operand}"
        answer += f"{sign}{operand}={'#' if done == level else ''}{value}"
    return {"prompt": f"{prompt}?", "answer": answer, "level": level}


def padded_rows(split: Split) -> list[Row]:
    """`chains-wide`, with every prompt filled to one length by characters that mean nothing."""
    rng = random.Random(split)
    return [
        row | {"prompt": "".join(rng.choices("._", k=PADDED_LENGTH - len(row["prompt"]))) + row["prompt"]}
        for row in rows(split, WIDE_LEVELS)
    ]


def rows(split: Split, top_level: int) -> list[Row]:
    levels = range(1, top_level + 1) if split == "train" else EVAL_LEVELS
    # Demonstrations lean to the easy levels. Much steeper, and the hardest are never sampled right, so never learned.
    weights = [0.8**level for level in levels] if split == "demonstrations" else None
    return generate(
        lambda rng: chain(rng, rng.choices(levels, weights)[0]), operator.itemgetter("prompt"), split, SIZES[split]
    )
