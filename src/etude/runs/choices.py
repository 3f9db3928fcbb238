"""choices.jsonl: the problems that each step drew, and how they spread over a column's values."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from etude.images import readable
from etude.types import Group, Problem, Row, first_groups

# Longer values are prompts and solutions, not labels.
MAX_LABEL_CHARS = 80
MAX_COLUMNS = 64
MAX_VALUES = 24
OTHER, ABSENT = "(others)", "(none)"


def labels(problem: Problem) -> dict[str, Any]:
    """A problem's numbers and short texts. Those inside a column get dotted names."""
    return {"prompt_length": sum(len(message["content"]) for message in problem.messages)} | _short(problem.row, "")


def _short(row: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in row.items():
        if isinstance(value, Mapping):
            found |= _short(value, f"{prefix}{name}.")
        elif isinstance(value, int | float) or (isinstance(value, str) and len(value) <= MAX_LABEL_CHARS):
            found[f"{prefix}{name}"] = value
    return found


def choice_rows(step: int, groups: Sequence[Group]) -> list[Row]:
    return [
        {"step": step, "place": problem.place, "columns": dict(islice(labels(problem).items(), MAX_COLUMNS))}
        for problem in (groups[place].problem for place in first_groups(groups))
    ]


@dataclass(frozen=True)
class Timeline:
    periods: list[str]
    values: list[str]
    shares: list[list[float]]
    """For each value, its share of each period's problems."""
    grouped: bool
    """Whether rare values were put together."""


class Choices:
    def __init__(self, rows: Iterable[Row], steps: int, periods: int) -> None:
        self._steps = steps
        self._width = max(1, math.ceil(steps / periods))
        self._totals: Counter[int] = Counter()
        self._counts: dict[str, Counter[tuple[int, Any]]] = defaultdict(Counter)
        for row in rows:
            if row["step"] <= steps:
                period = (row["step"] - 1) // self._width
                self._totals[period] += 1
                for name, value in row["columns"].items():
                    self._counts[name][period, readable(str(value)) if isinstance(value, bool | str) else value] += 1

    def columns(self) -> list[str]:
        return list(self._counts)

    def timeline(self, column: str) -> Timeline:
        counts, periods = self._counts[column], sorted(self._totals)
        overall: Counter[Any] = Counter()
        for (_, value), count in counts.items():
            if value is not None:
                overall[value] += count
        names = _names(overall)
        table = {name: dict.fromkeys(periods, 0) for name in [*names.values(), ABSENT]}
        table[ABSENT] |= self._totals
        for (period, value), count in counts.items():
            if value is not None:
                table[names[value]][period] += count
                table[ABSENT][period] -= count
        shares = {
            name: [row[period] / self._totals[period] for period in periods]
            for name, row in table.items()
            if any(row.values())
        }
        spans = [(period * self._width + 1, min(self._steps, (period + 1) * self._width)) for period in periods]
        spelled = [f"{first}-{last}" if first < last else str(first) for first, last in spans]
        return Timeline(spelled, list(shares), list(shares.values()), OTHER in shares)


def _names(counts: Counter[Any]) -> dict[Any, str]:
    """What each value is shown as, in order. Many numbers become ranges, and rare texts are put together."""
    if all(isinstance(value, int | float) for value in counts):
        ordered = sorted(counts)
        if len(ordered) <= MAX_VALUES:
            return {value: str(value) for value in ordered}
        bins = np.array_split(np.array(ordered, dtype=object), MAX_VALUES // 2)
        return {value: f"{part[0]:g} to {part[-1]:g}" for part in bins for value in part}
    common = sorted((value for value, _ in counts.most_common(MAX_VALUES)), key=lambda v: (len(str(v)), str(v)))
    names = {value: str(value) for value in common}
    return names | {value: OTHER for value in counts if value not in names}
