"""Rows from a grid of cells, whether a CSV file or a sheet held it."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from etude.data.cells import Uncomputed
from etude.data.numerals import read_numbers, type_plain_numbers
from etude.data.totals import without_totals
from etude.errors import EtudeError
from etude.types import Row
from etude.utils.console import note
from etude.utils.rows import decoded

Placed = tuple[str, Any]

# How far down a file the header is looked for.
HEADER_LINES = 20
MESSAGES = re.compile(r"""\[\s*\{\s*["'](role|content)["']\s*:""")
SHAREGPT_TURNS = re.compile(r"""\[\s*\{\s*["']from["']\s*:\s*["'](human|user|system)["']""")


@dataclass(frozen=True)
class Layout:
    """What a reader must know of the columns. Names are in lower case."""

    prompts: Collection[str]
    texts: Collection[str]
    """The columns that stay text, though they hold numbers: prompts, answers and demonstrations."""
    decimal: str = "auto"
    may_hold_images: Callable[[str], bool] = lambda name: False
    """Whether a column's images are read by Etude, so that `datasets` must leave them undecoded."""

    def is_prompt(self, name: str) -> bool:
        return name.lower() in self.prompts


@dataclass(frozen=True)
class Grid:
    records: Iterator[tuple[str, list[str]]]
    """The header and the records below it, each with its place."""
    delimiter: str | None
    """The CSV file's delimiter. It is None for a sheet, whose records end at their last value."""


def find_header(records: Iterable[list[str]], layout: Layout) -> int | None:
    """The index of the record that names a prompt's column. A title may hold a column's name, but holds fewer."""
    named = ({cell.strip().lower() for cell in cells} for cells in records)
    found = {i: len(names.intersection(layout.texts)) for i, names in enumerate(named) if names & set(layout.prompts)}
    return max(found, key=found.__getitem__, default=None)


def table_rows(grid: Grid, layout: Layout) -> list[Placed]:
    """The grid's rows. Cells are text, except in columns of numbers that are not among the layout's `texts`."""
    place, header = next(grid.records, ("", []))
    header = [name.strip() for name in header]
    while header and not header[-1]:
        header.pop()
    if twice := [name for name, count in Counter(header).items() if name and count > 1]:
        raise EtudeError(f"{place} has two columns named '{twice[0]}'.")
    records = [
        (place, cells)
        for place, cells in grid.records
        if "".join(cells).strip() and [cell.strip() for cell in cells] != header
    ]
    prompt_at = next((index for index, name in enumerate(header) if layout.is_prompt(name)), None)
    records, totals = without_totals(records, prompt_at)
    if totals:
        note(f"Leaving out the totals in {'; '.join(totals[:3])}{', and more' * (len(totals) > 3)}.")
    rows = [(place, _row(place, header, cells, grid.delimiter)) for place, cells in records]
    names = [name for name in header if name and not layout.is_prompt(name)]
    texts = [name for name in names if name.lower() in layout.texts]
    read_numbers(rows, names, texts, grid.delimiter or ",", layout.decimal)
    type_plain_numbers([row for _, row in rows], [name for name in names if name not in texts])
    for name in filter(layout.is_prompt, header):
        for place, row in rows:
            row[name] = _messages(row[name], place)
    return list(rows)


def _row(place: str, header: list[str], cells: list[str], delimiter: str | None) -> Row:
    if delimiter is None:
        cells = cells + [""] * (len(header) - len(cells))
        for name, cell in zip(header, cells, strict=False):
            if name and isinstance(cell, Uncomputed):
                raise EtudeError(
                    f"{place}: the formula {cell!r:.60} in '{name}' has no saved result. "
                    "Open the file in a spreadsheet program and save it, or store the cell as text."
                )
    if len(cells) < len(header) or "".join(cells[len(header) :]).strip():
        advice = f"A cell that holds {delimiter!r} or a line break needs quotes." if delimiter else "Name each column."
        raise EtudeError(f"{place} has {len(cells)} cells, but the header has {len(header)}. {advice}")
    return {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _messages(cell: str, place: str) -> Any:
    """The conversation that a prompt's cell holds as JSON or as Python prints it, or else the cell's text."""
    opens_as_turns = MESSAGES.match(cell) or SHAREGPT_TURNS.match(cell)
    if not (opens_as_turns and cell.rstrip().endswith("]")):
        return str(cell)
    if isinstance(messages := decoded(cell), str):
        raise EtudeError(f"{place} seems to hold messages, but they cannot be read. Save the data as JSON Lines.")
    return messages
