"""Rows of totals, which people put under a table and which are no part of its data."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import takewhile

from etude.data.cells import Merged, Uncomputed

Record = tuple[str, list[str]]
"""A line of a table: its place, and its cells."""

TOTAL = r"(?:(?:grand|overall|sub|running)[ -]?)?totals?"
# Other languages' words are what their spreadsheets write.
SUMMARY = (
    rf"{TOTAL}|sums?|sum total|average|avg|mean|median|count|(?:gesamt|zwischen)?summe|gesamt(?:ergebnis)?"
    "|total g[eé]n[eé]ral|total geral|totale|totaal|totalt"
    "|somme|suma|soma|summa|razem|итого|всего|合计|总计|合計|총계|합계"
)
COUNTED = "(?:rows|questions|problems|items)"
# As in '**Total:**', 'Total (20 rows)' and 'Total: 20'.
LABEL = r"[\s*]*(?:{})[\s*:.]*(?:\([\w ]{{1,20}}\)[\s:]*|(?<=[: ])\d+(?: " + COUNTED + r")?\s*)?"
SUBTOTAL_LABEL, CLOSING_LABEL = (re.compile(LABEL.format(words), re.IGNORECASE) for words in (TOTAL, SUMMARY))
# 'Total marks' may be a label or a question. Only the figures beside it can tell.
POSSIBLE_LABEL = re.compile(rf"\s*(?:(?:{SUMMARY})(?: [^\W\d]+){{1,3}}|\w+ {TOTAL})[\s:]*", re.IGNORECASE)
# A spreadsheet's own subtotals read 'North Total'.
GROUP_LABEL = re.compile(rf"\s*(?:\S+ ){{1,3}}{TOTAL}[\s:]*", re.IGNORECASE)
NO_LABEL = re.compile(rf"\s*(?:\d*|\d+ {COUNTED}|-)\s*")
MAX_NOTES = 5
FIGURE = re.compile(r"[\W\d_]*(?:(?<=\d)[eE][-+]?\d+|(?<=\d) ?[^\W\d]{1,9})?\s*|#[\w/]+[!?]?|(?i:n/a)")


def without_totals(records: list[Record], prompt_at: int | None) -> tuple[list[Record], list[str]]:
    """The records that are data, and the places of the others. `prompt_at` is the prompt's column, if there is one."""
    labels = [_label(cells, prompt_at) for _, cells in records]
    # In a list of words, 'total' is a word like any other.
    are_words = sum(label.strip().isalpha() and label.isascii() for label in labels) > max(1, 0.9 * len(labels))
    end = _closing_totals(records, labels, are_words)
    if end == len(records):
        # Notes under the totals, such as the table's source, have one cell each.
        notes = takewhile(lambda record: sum(map(bool, record[1])) == 1, records[: -MAX_NOTES - 1 : -1])
        last = end - len(list(notes))
        end = above if (above := _closing_totals(records[:last], labels, are_words)) < last else end
    are_totals = [*_subtotals(records[:end], labels, are_words), *[True] * (len(records) - end)]
    kept = [record for record, is_total in zip(records, are_totals, strict=True) if not is_total]
    return kept, [place for (place, _), is_total in zip(records, are_totals, strict=True) if is_total]


def _closing_totals(records: list[Record], labels: list[str], are_words: bool) -> int:
    """The index at which the table's closing totals begin, or its length if it has none."""
    end = len(records)
    while end > 1:
        is_plain = CLOSING_LABEL.fullmatch(label := labels[end - 1])
        is_bare = _has_only_figures(records[end - 1][1], label)
        is_possible = is_plain or (is_bare and POSSIBLE_LABEL.fullmatch(label))
        if not ((is_plain and is_bare and not are_words) or (is_possible and _adds_up(records[:end]))):
            break
        end -= 1
    return end


def _subtotals(records: list[Record], labels: list[str], are_words: bool) -> Iterator[bool]:
    """Whether each record is a subtotal. 'North Total' is one if it adds up its group. A first group needs 2 rows."""
    start, sums, has_groups = 0, Sums(), any(map(GROUP_LABEL.fullmatch, labels))
    for index, (label, (_, cells)) in enumerate(zip(labels, records, strict=False)):
        is_plain = SUBTOTAL_LABEL.fullmatch(label) and not are_words
        is_total = is_plain or (GROUP_LABEL.fullmatch(label) and sums.are_in(cells, 1 if start else 2))
        if is_total and _has_only_figures(cells, label):
            start, sums = index + 1, Sums()
        elif has_groups:
            sums.add(cells)
        yield start > index


def _label(cells: list[str], prompt_at: int | None) -> str:
    """What a record is called: its prompt or, if that has no letters, its first cell that has some."""
    prompt = cells[prompt_at : prompt_at + 1] if prompt_at is not None else []
    if prompt and not NO_LABEL.fullmatch(prompt[0]):
        return prompt[0]
    own = (cell for cell in cells if not (isinstance(cell, Merged) or NO_LABEL.fullmatch(cell)))
    return next((cell for cell in own if any(map(str.isalpha, cell))), "")


def _has_only_figures(cells: list[str], label: str) -> bool:
    return all(cell == label or isinstance(cell, Uncomputed | Merged) or FIGURE.fullmatch(cell[:100]) for cell in cells)


class Sums:
    """Each column's sum over the rows that have been added, and how many figures that is of."""

    def __init__(self) -> None:
        self._columns: dict[int, tuple[float, int]] = defaultdict(lambda: (0.0, 0))

    def add(self, cells: list[str]) -> None:
        for column, value in enumerate(map(_value, cells)):
            total, terms = self._columns[column]
            self._columns[column] = total + value, terms + bool(value)

    def are_in(self, cells: list[str], least: int) -> bool:
        """Whether some cell equals its column's sum, and that sum is of at least `least` figures."""
        pairs = ((value, *self._columns[column]) for column, value in enumerate(map(_value, cells)) if value)
        return any(terms >= least and abs(total - value) < 0.005 for value, total, terms in pairs)


def _adds_up(records: Sequence[Record]) -> bool:
    """Whether some cell of the last record is the sum of two or more above it."""
    sums = Sums()
    for _, cells in records[:-1]:
        sums.add(cells)
    return sums.are_in(records[-1][1], 2)


def _value(cell: str) -> float:
    try:
        return float(cell.replace(",", "" if "." in cell else "."))
    except ValueError:
        return 0.0
