"""A sheet of an Excel workbook as a grid of text, as if it had been saved as CSV."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any

from etude.data.cells import Merged, StoredNumber, Uncomputed
from etude.data.tables import HEADER_LINES, Grid, Layout, find_header
from etude.errors import EtudeError, brief, suggestion

MAX_UNPACKED_BYTES = 1 << 30
# A sheet packs to about a tenth of its size. Past this size, one that packs to under a hundredth is no real one.
SMALL_BYTES, MAX_PACKING = 1 << 25, 100
MAX_SHEET_ROWS = 1 << 20  # Excel's own limit.
MAX_CELLS = 50_000_000

Merges = dict[int, dict[int, int]]
"""The last row of each merged range, by its first row's number and its first column's index."""


def workbook_grid(path: Path, sheet_name: str | None, usual_names: Sequence[str], layout: Layout) -> Grid:
    """The grid of the named sheet, or else of the only one with a prompt's column, or else of one with a usual name."""
    import openpyxl

    try:
        _check_size(path)
        # A workbook gives either formulas or their results, and only both together show that a result is missing.
        with (
            warnings.catch_warnings(action="ignore"),  # They are about styles and extensions, which are not read.
            closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as results,
            closing(openpyxl.load_workbook(path, read_only=True)) as formulas,
        ):
            name = _choose_sheet(path, results, sheet_name, usual_names, layout)
            place = f"{path}, sheet '{name}'" if len(results.worksheets) > 1 else str(path)
            rows = list(_rows(place, results[name], formulas[name], _merges(results[name])))
    except EtudeError:
        raise
    except Exception as error:  # The zip, XML and workbook readers raise many kinds.
        raise EtudeError(
            f"Cannot read {path} as an Excel workbook. It may be damaged, or have a password. ({brief(error)})"
        ) from error
    header = find_header(rows[:HEADER_LINES], layout)
    if header is None:
        widths = [sum(map(bool, cells)) for cells in rows[:HEADER_LINES]]
        header = widths.index(max(widths)) if widths else 0
    return Grid(((f"{place}, row {n}", cells) for n, cells in enumerate(rows[header:], header + 1)), None)


def _check_size(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        unpacked = sum(part.file_size for part in archive.infolist())
    limit = min(MAX_UNPACKED_BYTES, max(SMALL_BYTES, MAX_PACKING * path.stat().st_size))
    if unpacked > limit:
        raise EtudeError(f"{path} unpacks to {unpacked >> 20} MiB, over the limit of {limit >> 20}. Save it as CSV.")


def _choose_sheet(path: Path, workbook: Any, wanted: str | None, usual_names: Sequence[str], layout: Layout) -> str:
    names = [sheet.title for sheet in workbook.worksheets]
    if wanted:
        if same := [name for name in names if name.casefold() == wanted.casefold()]:
            return str(same[0])
        raise EtudeError(f"{path} has no sheet '{wanted}'; it has {', '.join(names)}.{suggestion(wanted, names)}")
    tops = {
        sheet.title: [[str(cell.value or "") for cell in row] for row in islice(_cells(sheet), HEADER_LINES)]
        for sheet in workbook.worksheets
        if sheet.sheet_state == "visible"
    }
    filled = [name for name, top in tops.items() if any(map(any, top))]
    tables = [name for name in filled if find_header(tops[name], layout) is not None] or filled or names[:1]
    usual = [name for wanted in usual_names for name in tables if name.strip().lower() == wanted]
    if len(tables) > 1 and not usual:
        raise EtudeError(
            f"{path} has rows on several sheets: {', '.join(tables)}. Choose one, as in '{path.name}@{tables[0]}', "
            "or list them as several sources."
        )
    return str((usual or tables)[0])


def _cells(sheet: Any) -> Iterator[Sequence[Any]]:
    sheet.reset_dimensions()  # Some programs record a wrong size, and rows past it would be lost.
    yield from sheet.iter_rows()


def _merges(sheet: Any) -> Merges:
    """The sheet's merged ranges, read from its XML, since a sheet that openpyxl streams has no `merged_cells`."""
    from openpyxl.utils import range_boundaries

    merges: Merges = {}
    with sheet._get_source() as source:
        for reference in re.findall(rb"""<(?:\w+:)?mergeCell\s+ref=["']([A-Z]+\d+:[A-Z]+\d+)""", source.read()):
            left, top, _, bottom = range_boundaries(reference.decode())
            merges.setdefault(top, {})[left - 1] = bottom
    return merges


def _rows(place: str, results: Any, formulas: Any, merges: Merges) -> Iterator[list[str]]:
    """The sheet's rows as text. A cell that is merged down several rows is repeated in each that is not empty."""
    cells = characters = 0
    above: dict[int, tuple[int, str]] = {}
    for number, (row, written) in enumerate(zip(_cells(results), _cells(formulas), strict=True), 1):
        texts = list(map(_text, row, written))
        if any(texts):
            above = {column: (last, text) for column, (last, text) in above.items() if last >= number}
            for column, (_, text) in above.items():
                texts += [""] * (column + 1 - len(texts))
                texts[column] = texts[column] or (Merged(text) if type(text) is str else text)
            above |= {at: (last, texts[at]) for at, last in merges.get(number, {}).items() if at < len(texts)}
        cells, characters = cells + len(texts), characters + sum(map(len, texts))
        if number > MAX_SHEET_ROWS or cells > MAX_CELLS or characters > MAX_UNPACKED_BYTES:
            raise EtudeError(
                f"{place} is over the limit of {MAX_SHEET_ROWS:,} rows, {MAX_CELLS:,} cells or "
                f"{MAX_UNPACKED_BYTES:,} characters. Save it as CSV."
            )
        while texts and not texts[-1]:
            texts.pop()
        yield texts


def _text(cell: Any, written: Any) -> str:
    match value := cell.value:
        case None:
            # A formula whose result is an empty text has the type 'str'.
            is_missing = written.data_type == "f" and cell.data_type != "str"
            return Uncomputed(getattr(written.value, "text", written.value)) if is_missing else ""
        case bool():
            return str(value).upper()
        case int() | float():
            return StoredNumber(_number(value, cell.number_format))
        case datetime.datetime() if value.time() == datetime.time():
            return value.date().isoformat()
        case datetime.datetime() | datetime.time():
            text = str(value.replace(microsecond=0))
            return text if value.second or "s" in cell.number_format.lower() else text.removesuffix(":00")
        case datetime.timedelta():
            minutes, seconds = divmod(round(value.total_seconds()), 60)
            return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    from openpyxl.utils.escape import unescape

    return re.sub(r"\r\n?", "\n", unescape(str(value)))


def _number(value: float, number_format: str) -> str:
    """A number as text, with its format's percent sign and zeros. It is rounded only to Excel's own 15 digits."""
    pattern = re.sub(r'"[^"]*"|\[[^]]*\]|[\\_*].', "", number_format).partition(";")[0]
    number = Decimal(value if isinstance(value, int) else f"{value:.15g}") * (100 if "%" in pattern else 1)
    whole, _, fraction = f"{abs(number):f}".partition(".")
    zeros = re.search(r"(0*)(?:\.(0*)#*)?[^0#]*$", pattern) if "E" not in pattern.upper() else None
    before, after = (len(zeros[1]), len(zeros[2] or "")) if zeros else (0, 0)
    fraction = fraction.rstrip("0").ljust(after, "0")
    return "-" * (number < 0) + whole.zfill(before) + f".{fraction}" * bool(fraction) + "%" * ("%" in pattern)
