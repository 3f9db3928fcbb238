"""Rows that keep a question's choices in columns of their own."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from string import ascii_uppercase as LETTERS

from etude.errors import EtudeError
from etude.types import Problem, Row
from etude.utils.rows import decoded

LISTS = ("choices", "options")
# A table may have a column for each choice, named by its letter after one of these.
PREFIXES = ("", "option_", "choice_")
MAX_CELL_CHARS = 100_000


@dataclass(frozen=True)
class Choices:
    texts: list[str]
    labels: list[str]
    """The labels that the data gives the choices, if it gives any."""
    are_text: bool = True
    are_listed: bool = True
    """Whether the choices came as a list, which an answer indexes from 0, and not as a column each."""


def choices_of(row: Row) -> Choices | None:
    """The row's choices, or None if it has none. The row's names must be in lower case."""
    cell = next((row[name] for name in LISTS if row.get(name) is not None), None)
    given = decoded(cell) if isinstance(cell, str) and len(cell) < MAX_CELL_CHARS else cell
    are_listed = given is not None
    for prefix in PREFIXES:
        cells = [row.get(prefix + letter) for letter in "abcdefghij"]
        if given is None and all(cell not in (None, "") for cell in cells[:4]):
            given = [cell for cell in cells if cell not in (None, "")]
    labels = None
    if isinstance(given, Mapping):
        labels, given = (given.get("label"), given["text"]) if "text" in given else (list(given), list(given.values()))
    elif isinstance(given, list) and all(isinstance(entry, Mapping) and "text" in entry for entry in given):
        labels, given = [entry.get("label") for entry in given], [entry["text"] for entry in given]
    if not (isinstance(given, list) and 2 <= len(given) <= len(LETTERS)):
        return None
    if not all(isinstance(entry, str | int | float) for entry in given):
        return None
    texts = [str(getattr(entry, "text", entry)).strip() for entry in given]
    marks = [re.match(rf"\(?{letter}[.):]\s*", text, re.I) for letter, text in zip(LETTERS, texts, strict=False)]
    if all(marks):
        texts = [text[mark.end() :] for text, mark in zip(texts, marks, strict=True) if mark]
    names = list(map(str, labels)) if isinstance(labels, list) and len(labels) == len(texts) else []
    return Choices(texts, names, all(isinstance(entry, str) for entry in given), are_listed)


def _by_label(gold: str, choices: Choices) -> int | None:
    label = gold.strip("().").upper()
    labels = next((names for names in (choices.labels, list(LETTERS[: len(choices.texts)])) if label in names), None)
    return labels.index(label) if labels else None


def _by_text(gold: str, choices: Choices) -> int | None:
    return choices.texts.index(gold) if gold in choices.texts else None


def _counting_from(first: int) -> Callable[[str, Choices], int | None]:
    def read(gold: str, choices: Choices) -> int | None:
        numbers = [str(first + place) for place in range(len(choices.texts))]
        return numbers.index(number) if (number := gold.removesuffix(".0")) in numbers else None

    return read


def with_choices(problems: Sequence[Problem], found: Sequence[Choices], golds_are_numbers: bool) -> list[Problem]:
    """The problems with their choices in the prompt. A gold answer that points to a choice becomes its letter."""
    places = _places(problems, found, golds_are_numbers and all(choices.are_text for choices in found))
    shown = []
    for problem, choices, place in zip(problems, found, places, strict=True):
        assert isinstance(problem.prompt, str)
        lettered = place is not None or problem.answer is None
        lines = [
            f"{f'{letter}.' if lettered else '-'} {text}" for letter, text in zip(LETTERS, choices.texts, strict=False)
        ]
        ask = "" if place is None else "\n\nAnswer with the letter of your choice."
        listed = all(
            re.search(rf"\b{letter}[.):]\s*{re.escape(text)}", problem.prompt, re.I)
            for letter, text in zip(LETTERS, choices.texts, strict=False)
        )
        prompt = problem.prompt if listed else "\n".join([problem.prompt.rstrip(), "", *lines]) + ask
        shown.append(replace(problem, prompt=prompt, answer=problem.answer if place is None else LETTERS[place]))
    return shown


def _places(problems: Sequence[Problem], found: Sequence[Choices], are_indices: bool) -> list[int | None]:
    """Which choice each gold points to, by the one reading that fits every row. None where a gold is its own text."""

    def fitting(read: Callable[[str, Choices], int | None]) -> list[int | None] | None:
        places = [read(p.answer, choices) if p.answer else None for p, choices in zip(problems, found, strict=True)]
        return places if all(at is not None or not p.answer for at, p in zip(places, problems, strict=True)) else None

    if places := fitting(_by_label):
        return places
    from_zero, from_one, by_text = fitting(_counting_from(0)), fitting(_counting_from(1)), fitting(_by_text)
    if from_zero and from_one and from_zero != from_one and not (by_text or found[0].are_listed):
        raise EtudeError(f"{problems[0].place}: the answers may count the choices from 0 or from 1. Give letters.")
    counted = from_zero or from_one
    if counted and by_text and counted != by_text and not are_indices:
        problem = next(p for p, one, other in zip(problems, counted, by_text, strict=True) if one != other)
        raise EtudeError(
            f"{problem.place}: the answer {problem.answer} may be a choice's number or its text. Give letters."
        )
    if not (counted or by_text):
        golds = [(problem, choices) for problem, choices in zip(problems, found, strict=True) if problem.answer]
        first, choices = golds[0]
        reads = (_by_label, _by_text, _counting_from(0))
        read = next((read for read in reads if read(first.answer or "", choices) is not None), _by_label)
        odd = next(problem for problem, choices in golds if read(problem.answer or "", choices) is None)
        raise EtudeError(
            f"{odd.place}: the answer {odd.answer!r:.60} names none of its choices, in the way of the other rows. Give "
            "every answer as a choice's letter, number or text, or put the choices' column in data.ignore."
        )
    return counted or [None] * len(problems)
