"""What a built-in task is, and how its held-out problems stay held out."""

import random
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from etude.types import Row

Split = Literal["train", "eval", "demonstrations"]


@dataclass(frozen=True)
class Task:
    rows: Callable[[Split], list[Row]]
    reward: str | None
    """The reward that is used when the settings name none. It is None if an environment of the same name plays it."""


def generate(
    make: Callable[[random.Random], Row], identity: Callable[[Row], str], split: Split, count: int
) -> list[Row]:
    """A split's rows. One problem in eight, chosen by its `identity`, can appear in the eval split and no other."""
    rng = random.Random(split)
    rows: list[Row] = []
    while len(rows) < count:
        row = make(rng)
        if (zlib.crc32(identity(row).encode()) % 8 == 0) == (split == "eval"):
            rows.append(row)
    return rows


def boxed_demonstrations(rows: list[Row], split: Split) -> list[Row]:
    """The rows, each with its boxed answer as a `completion` if they are demonstrations."""
    if split != "demonstrations":
        return rows
    return [row | {"completion": f"\\boxed{{{row['answer']}}}"} for row in rows]
