"""Rows whose answer only stands in for one, so that no reply could be right."""

import re
from collections import Counter
from collections.abc import Collection

from etude.config.data import Data
from etude.config.section import AUTO
from etude.data.cells import CELL_ERRORS, IN_TABLE
from etude.data.multiple_choice import choices_of
from etude.data.problems import lowered_columns
from etude.errors import EtudeError
from etude.types import Problem
from etude.utils.console import note

# What sets of mathematics write for a problem that has no short answer.
UNSOLVED = ("proof", "notfound", "tbd", "todo")
# These can be true answers in extraction, but are never a puzzle's solution.
ABSENT = ("not found", "n/a")


def without_placeholders(problems: list[Problem], settings: Data, rewards: Collection[object]) -> list[Problem]:
    """The problems less those whose answer is a placeholder. `rewards` are the rewards that will score them."""
    listed = {text.casefold() for text in settings.placeholders} - {AUTO}
    suspects = {*listed, *((*UNSOLVED, *ABSENT, *CELL_ERRORS) if AUTO in settings.placeholders else ())}
    found = {index: gold for index, p in enumerate(problems) if (gold := (p.answer or "").casefold()) in suspects}
    if not found:
        return problems
    others = [p.answer for index, p in enumerate(problems) if index not in found and p.answer]
    are_numbers = 2 * sum(bool(re.search(r"[\d\\]", answer)) for answer in others) >= len(others)
    unscorable = {*listed, *(UNSOLVED if "math" in rewards and are_numbers else ())}
    unscorable |= {*UNSOLVED, *ABSENT} if "arc" in rewards or "zebra" in rewards else set()
    skipped = {}
    for index, gold in found.items():
        problem = problems[index]
        if gold in CELL_ERRORS and gold not in listed and IN_TABLE.search(problem.place):
            raise EtudeError(
                f"{problem.place}: the answer is {problem.answer}, a spreadsheet's error. Mend the cell, list it in "
                "data.placeholders to skip such rows, or if it is the true answer, set data.placeholders=[]."
            )
        choices = choices_of(lowered_columns(problem.row, settings))
        if gold in unscorable or (choices and gold not in map(str.casefold, choices.texts)):
            skipped[index] = gold
    if not skipped:
        return problems
    counts = ", ".join(f"{count} {gold!r}" for gold, count in Counter(skipped.values()).items())
    message = (
        f"Skipping {len(skipped)} of {len(problems)} rows, from {problems[min(skipped)].place} on, whose answer is a "
        f"placeholder: {counts}. data.placeholders=[] keeps them."
    )
    if len(skipped) == len(problems):
        raise EtudeError(f"No row is left. {message}")
    note(message)
    return [problem for index, problem in enumerate(problems) if index not in skipped]
