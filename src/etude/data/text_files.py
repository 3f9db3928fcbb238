"""Rows from JSON Lines, JSON and CSV files.

These do not go through `datasets`, whose readers retype values ('025' becomes 25, and '2024-01-01' a date)
and cannot say on which line a fault is.
"""

import csv
import json
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice, product
from pathlib import Path
from typing import Any

from etude.data.cells import TypedFloat
from etude.data.tables import HEADER_LINES, Grid, Layout, Placed, find_header
from etude.errors import EtudeError
from etude.utils.files import read_text, reading

MAX_ROW_CHARS = 1 << 24
MAX_JSON_BYTES = 1 << 31
DELIMITERS = ",;\t|"
MESSAGE_KEYS = {"role", "content", "from"}


def _lines(path: Path) -> Iterator[str]:
    with reading(path), path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(iter(partial(file.readline, MAX_ROW_CHARS + 1), ""), 1):
            if len(line) > MAX_ROW_CHARS:
                raise EtudeError(f"{path}, line {number} is over the limit of {MAX_ROW_CHARS:,} characters a row.")
            yield line


_DECODER = json.JSONDecoder(parse_float=TypedFloat, strict=False)


def _decode(text: str, path: Path, first_line: int) -> Any:
    try:
        return _DECODER.decode(text.rstrip())
    except json.JSONDecodeError as error:
        place = f"{path}, line {first_line + error.lineno - 1}, column {error.colno}"
        raise EtudeError(f"{place} is not valid JSON: {error.msg}.") from None
    except (RecursionError, ValueError):
        raise EtudeError(f"{path}, line {first_line} is nested too deeply, or has too long a number.") from None


def json_lines(path: Path) -> Iterator[Placed]:
    for number, line in enumerate(_lines(path), 1):
        if line.strip():
            yield f"{path}, line {number}", _decode(line, path, number)


def json_rows(path: Path) -> Iterator[Placed]:
    """The rows of a .json or .jsonl file. Either may hold a row on each line, or one list of rows."""
    with reading(path), path.open(encoding="utf-8-sig") as file:
        opening = file.read(4096).lstrip()
    if not opening.startswith("[") and opening.partition("\n")[0].strip() != "{":
        rows = json_lines(path)
    else:
        whole = _decode(read_text(path, MAX_JSON_BYTES), path, 1)
        rows = ((f"{path}, row {n}", row) for n, row in enumerate(whole if isinstance(whole, list) else [whole], 1))
    first = list(islice(rows, 2))
    if len(first) == 1 and _is_whole_table(first[0][1]):
        raise EtudeError(
            f"{path} is one object, not rows. Save a list of rows, or a row on each line (in pandas, orient='records')."
        )
    yield from chain(first, rows)


def _is_whole_table(row: Any) -> bool:
    """Whether a lone JSON object is a table's columns or a wrapped list of rows, and not one row of messages."""
    values = list(row.values()) if isinstance(row, dict) else []
    first_entries = [value[0] for value in values if isinstance(value, list) and value]
    has_messages = any(isinstance(entry, dict) and not MESSAGE_KEYS.isdisjoint(entry) for entry in first_entries)
    return bool(values) and all(isinstance(value, list | dict) for value in values) and not has_messages


def csv_grid(path: Path, layout: Layout) -> Grid:
    skipped, delimiter, header = csv_start(path, layout)
    is_spaced = 0 < header.count(delimiter) == header.count(f"{delimiter} ")
    return Grid(csv_records(path, skipped, delimiter, is_spaced), delimiter)


def csv_start(path: Path, layout: Layout) -> tuple[int, str, str]:
    """The number of lines above a CSV file's header, its delimiter, and the header's line."""
    csv.field_size_limit(MAX_ROW_CHARS)
    top = list(islice(_lines(path), HEADER_LINES))
    delimiters = "\t" if path.suffix.lower() == ".tsv" else DELIMITERS
    candidates = list(product(range(len(top)), delimiters))
    found = find_header((next(csv.reader([top[line]], delimiter=mark), []) for line, mark in candidates), layout)
    if found is None:
        skipped = next((number for number, line in enumerate(top) if line.strip()), 0)
        delimiter = max(delimiters, key="".join(top[skipped : skipped + 1]).count)
    else:
        skipped, delimiter = candidates[found]
    return skipped, delimiter, "".join(top[skipped : skipped + 1])


def csv_records(path: Path, skipped: int, delimiter: str, is_spaced: bool) -> Iterator[tuple[str, list[str]]]:
    lines = islice(_lines(path), skipped, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    while True:
        place = f"{path}, line {skipped + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            reason = str(error).replace("'\t'", "a tab")
            raise EtudeError(f"{place} is not valid CSV: {reason}. Check its quotes.") from None
        if cells is None:
            return
        yield place, cells
