"""Public data sets whose rows hold a puzzle, but no prompt."""

import re
from typing import Any, cast

from etude.tasks import arc, countdown, programs
from etude.types import Row


def is_whole(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def countdown_of(row: Row) -> tuple[list[int], int] | None:
    """The numbers and the target, from columns or from verl's ground truth."""
    reward_model = row.get("reward_model")
    for place in (row, reward_model.get("ground_truth") if isinstance(reward_model, dict) else None):
        if isinstance(place, dict):
            numbers, target = place.get("nums") or place.get("numbers"), place.get("target")
            # In a CSV file both are text.
            if isinstance(numbers, str) and re.fullmatch(r"\[?\s*(?:[0-9]{1,18}\b[,\s]*)+\]?", numbers):
                numbers = list(map(int, re.findall("[0-9]+", numbers)))
            if isinstance(target, str) and re.fullmatch(r"-?[0-9]{1,18}", target):
                target = int(target)
            if isinstance(numbers, list) and numbers and all(map(is_whole, [*numbers, target])):
                return numbers, cast(int, target)
    return None


def _arc_pairs(row: Row, column: str) -> list[arc.Pair] | None:
    """A column's inputs and outputs, or None if it is not in 1D-ARC's layout, where a grid is a list of one row."""
    try:
        pairs = [(before, after) for pair in row[column] for [before], [after] in [(pair["input"], pair["output"])]]
        return pairs if all(is_whole(cell) for before, after in pairs for cell in [*before, *after]) else None
    except (KeyError, TypeError, ValueError):
        return None


def completed(row: Row) -> tuple[Row, str] | None:
    """The row with a prompt, and the reward that checks it, if its layout is a known one."""
    if (examples := _arc_pairs(row, "train")) and (tests := _arc_pairs(row, "test")):
        return row | {"prompt": arc.prompt(examples, tests[0][0]), "answer": arc.as_text(tests[0][1])}, "arc"
    if puzzle := countdown_of(row):
        return row | {"prompt": countdown.prompt(*puzzle)}, "countdown"
    if prompt := programs.mbpp_prompt(row):
        return row | {"prompt": prompt}, "code"
    return None
