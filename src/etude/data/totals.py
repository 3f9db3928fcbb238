"""Rows of totals, which people put under a table and which are no part of its data."""

import re
from collections.abc import Sequence

from etude.data.cells import Uncomputed

Record = tuple[str, list[str]]
"""A place, and the cells there."""

TOTAL = r"(?:(?:grand|overall|sub|running)[ -]?)?totals?"
# Other languages' words are what their spreadsheets write.
SUMMARY = (
    rf"{TOTAL}|sums?|sum total|average|avg|mean|median|count|(?:gesamt|zwischen)?summe|gesamt(?:ergebnis)?"
    "|total g[eé]n[eé]ral|total geral|totale|totaal|totalt"
    "|somme|suma|soma|summa|razem|итого|всего|合计|总计|合計|총계|합계"
)
# As in '**Total:**', 'Total (20 rows)' and 'Total: 20'.
LABEL = r"[\s*]*(?:{})[\s*:.]*(?:\([\w ]{{1,20}}\)[\s:]*|(?<=[: ])\d+(?: rows| questions| items)?\s*)?"
SUBTOTAL_LABEL, CLOSING_LABEL = (re.compile(LABEL.format(words), re.IGNORECASE) for words in (TOTAL, SUMMARY))
# 'Total marks' may be a label or a question. Only the figures beside it can tell.
POSSIBLE_LABEL = re.compile(rf"\s*(?:(?:{SUMMARY})(?: [^\W\d]+){{1,3}}|\w+ {TOTAL})[\s:]*", re.IGNORECASE)
FIGURE = re.compile(r"[\W\d_]*(?:(?<=\d)[eE][-+]?\d+|(?<=\d) ?[^\W\d]{1,9})?\s*|#[\w/]+[!?]?|(?i:n/a)")


def without_totals(records: list[Record], prompt_at: int | None) -> tuple[list[Record], list[str]]:
    """The records that are data, and the places of the others. `prompt_at` is the prompt's column, if there is one."""
    labels = [_label(cells, prompt_at) for _, cells in records]
    # In a list of words, 'total' is a word like any other.
    are_words = sum(label.strip().isalpha() and label.isascii() for label in labels) > max(1, 0.9 * len(labels))
    end = len(records)
    while end > 1 and _has_only_figures(records[end - 1][1], label := labels[end - 1]):
        is_plain, is_possible = CLOSING_LABEL.fullmatch(label), POSSIBLE_LABEL.fullmatch(label)
        if not ((is_plain and not are_words) or ((is_plain or is_possible) and _adds_up(records[:end]))):
            break
        end -= 1
    are_totals = [
        index >= end or bool(not are_words and SUBTOTAL_LABEL.fullmatch(label) and _has_only_figures(cells, label))
        for index, (label, (_, cells)) in enumerate(zip(labels, records, strict=True))
    ]
    kept = [record for record, is_total in zip(records, are_totals, strict=True) if not is_total]
    return kept, [place for (place, _), is_total in zip(records, are_totals, strict=True) if is_total]


def _label(cells: list[str], prompt_at: int | None) -> str:
    """What a record is called: its prompt or, if that has no letters, its first cell that has some."""
    prompt = cells[prompt_at : prompt_at + 1] if prompt_at is not None else []
    if prompt and not re.fullmatch(r"\s*(?:\d*|-)\s*", prompt[0]):
        return prompt[0]
    return next((cell for cell in cells if any(map(str.isalpha, cell))), "")


def _has_only_figures(cells: list[str], label: str) -> bool:
    return all(cell == label or isinstance(cell, Uncomputed) or FIGURE.fullmatch(cell[:100]) for cell in cells)


def _adds_up(records: Sequence[Record]) -> bool:
    """Whether some cell of the last record is the sum of two or more above it."""
    for column, cell in enumerate(records[-1][1]):
        if total := _value(cell):
            terms = [value for _, cells in records[:-1] if column < len(cells) and (value := _value(cells[column]))]
            if len(terms) > 1 and abs(sum(terms) - total) < 0.005:
                return True
    return False


def _value(cell: str) -> float:
    try:
        return float(cell.replace(",", "" if "." in cell else "."))
    except ValueError:
        return 0.0
