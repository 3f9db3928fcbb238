"""Numbers in a table's cells, which may have a decimal comma, marks between thousands, or an accountant's minus."""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from decimal import Decimal

from etude.data.cells import StoredNumber, TypedFloat
from etude.errors import EtudeError
from etude.types import Row

POINT, COMMA = ".", ","
PLAIN = re.compile(r"-?(0|[1-9]\d{0,15})(\.\d+)?", re.ASCII)
SCIENTIFIC = re.compile(r"-?\d(\.\d+)?[eE][-+]\d\d?", re.ASCII)
SIGNS = {0x2212: "-", 0xA0: " ", 0x202F: " ", 0x2009: " ", 0x2019: "'"} | {0xFF10 + n: str(n) for n in range(10)}
NUMERAL = re.compile(
    r"(?P<before>[-+]?(?:[$€£] ?)?-?)(?P<digits>\d(?:[\d.,' ]{0,40}\d)?)"
    r"(?P<after>(?:[eE][-+]?\d+)?(?: ?(?:[%$€£]|°[CF]?)| [^\W\d][\w/]{0,11})?)"
)
# How digits are written, for each decimal mark.
FORMS = {
    mark: re.compile(rf"(?:\d+|[1-9]\d{{0,2}}([{other}' ])\d{{3}}(?:\1\d{{3}})*)(?:[{mark}]\d+)?", re.ASCII)
    for mark, other in ((POINT, COMMA), (COMMA, POINT))
}
# '1,3' may be a list of two numbers. '1,05', '2,50' and '1.234,5' are not.
PAIR = re.compile(r"[1-9]?\d+,(?!0\d|\d0$)\d+")
LIST = re.compile(r"\s*-?\d+(?:, ?-?\d+)+\s*")
ACCOUNTANTS_MINUS = re.compile(r"\((\d[\d.,' ]*)\)|(\d[\d.,' ]*)-")


@dataclass(frozen=True, slots=True)
class Numeral:
    """A number as a cell writes it: its digits, with any sign or currency before them and any unit after."""

    before: str
    digits: str
    after: str
    marks: tuple[str, ...]
    """The decimal marks with which the digits can be read."""

    def written(self, mark: str) -> str:
        """The numeral as Python writes it, given that `mark` is its decimal mark."""
        return self.before + re.sub(rf"[^\d{mark}]", "", self.digits).replace(COMMA, POINT) + self.after


Column = dict[str, Numeral | None]
"""Each distinct text of a column, with the numeral that it is."""


def read_numbers(
    rows: Sequence[tuple[str, Row]], names: Sequence[str], answers: Collection[str], delimiter: str, decimal: str
) -> None:
    """Rewrites the named columns' numbers as Python writes them. `answers` may have units, and text among them."""
    columns = {name: _column([row[name] for _, row in rows]) for name in names}
    shown = {name: _marks_shown(column, delimiter) for name, column in columns.items()}
    in_file = set().union(*shown.values())
    for name, column in columns.items():
        marks = {decimal} if decimal in FORMS else shown[name] or in_file
        mark = next(iter(marks)) if len(marks) == 1 else None
        if mark is None and name in answers:
            _refuse_ambiguous(rows, name, column, delimiter, bool(marks))
        if _has_lists(column) and decimal not in FORMS:
            continue
        rewritten = _as_answers(column, mark) if name in answers else _as_numbers(column, mark, delimiter)
        for _, row in rows:
            row[name] = str(row[name]) if isinstance(row[name], StoredNumber) else rewritten.get(row[name], row[name])


def type_plain_numbers(rows: Sequence[Row], names: Sequence[str]) -> None:
    """Turns into numbers the named columns that hold nothing else. An empty cell there is None."""
    decoder = json.JSONDecoder(parse_float=TypedFloat)
    for name in names:
        if all(PLAIN.fullmatch(row[name] or "0") for row in rows):
            for row in rows:
                row[name] = decoder.decode(row[name] or "null")


def _column(cells: list[str]) -> Column:
    texts = {cell for cell in cells if cell.strip() and not isinstance(cell, StoredNumber)}
    column = {text: _numeral(text) for text in texts}
    # '(3)' and '3-' are negative only in a column of numbers that has no other way to say so.
    others = {text: ACCOUNTANTS_MINUS.fullmatch(text.strip()) for text, found in column.items() if not found}
    numbers = [cell for cell in cells if cell.strip() and cell not in others]
    if numbers and all(others.values()) and not any(cell.lstrip().startswith("-") for cell in numbers):
        column |= {text: _numeral(f"-{minus[1] or minus[2]}") for text, minus in others.items() if minus}
    return column


def _numeral(text: str) -> Numeral | None:
    parts = NUMERAL.fullmatch(text.translate(SIGNS).strip()) if len(text) < 80 else None
    marks = tuple(mark for mark, form in FORMS.items() if parts and form.fullmatch(parts["digits"]))
    return Numeral(parts["before"], parts["digits"], parts["after"], marks) if parts and marks else None


def _has_lists(column: Column) -> bool:
    return any(LIST.fullmatch(text) for text, found in column.items() if not found)


def _may_be_a_pair(numeral: Numeral) -> bool:
    return numeral.marks == (COMMA,) and not numeral.after and bool(PAIR.fullmatch(numeral.digits))


def _marks_shown(column: Column, delimiter: str) -> set[str]:
    """The decimal marks that the column leaves no doubt of. A file with decimal commas usually has semicolons."""
    sure = (found for found in column.values() if found and len(found.marks) == 1)
    trusts_pairs = delimiter == ";" and not _has_lists(column)
    return {found.marks[0] for found in sure if trusts_pairs or not _may_be_a_pair(found)}


def _refuse_ambiguous(
    rows: Sequence[tuple[str, Row]], name: str, column: Column, delimiter: str, has_both_marks: bool
) -> None:
    """Where the file does not show one decimal mark, a cell that each would read differently is an error."""
    doubtful = {",": "", ";": ",."}.get(delimiter, ",")
    all_numbers = all(column.values())
    for place, row in rows:
        if isinstance(row[name], StoredNumber) or not (found := column.get(row[name])):
            continue
        if len(found.marks) == 2 and any(mark in found.digits for mark in doubtful):
            readings = f"{found.written(COMMA)} or {found.written(POINT)}"
        elif _may_be_a_pair(found) and all_numbers and not has_both_marks:
            readings = f"{found.written(COMMA)} or a list"
        else:
            continue
        raise EtudeError(
            f"{place}: the '{row[name]}' in '{name}' may be {readings}, and the other cells do not tell which. "
            "Set data.decimal=, if the file has decimal commas, and data.decimal=. if not."
        )


def _as_answers(column: Column, mark: str | None) -> dict[str, str]:
    """The new text of each answer that has a decimal comma or an accountant's minus. Others stay as typed."""
    mark = mark or POINT
    return {
        text: found.written(mark)
        for text, found in column.items()
        if found and mark in found.marks and (mark == COMMA or ACCOUNTANTS_MINUS.fullmatch(text.strip()))
    }


def _as_numbers(column: Column, mark: str | None, delimiter: str) -> dict[str, str]:
    """Each cell as a plain number, or nothing unless all are. With no known mark, '1,200' needs a comma delimiter."""
    numbers = {}
    for text, found in column.items():
        if not found or (mark or POINT) not in found.marks or (not mark and delimiter != "," and COMMA in text):
            return {}
        written = found.written(mark or POINT)
        numbers[text] = f"{Decimal(written):f}" if SCIENTIFIC.fullmatch(written) else written
    return numbers if all(map(PLAIN.fullmatch, numbers.values())) else {}
