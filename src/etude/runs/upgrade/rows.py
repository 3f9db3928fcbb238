"""Data as revision 1 read it, with rows of totals, number formats and Arrow's nulls left as they were saved."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from etude.data.numerals import type_plain_numbers
from etude.data.problems import layout_of, load_demonstrations, read_problems
from etude.data.sources import CSV_SUFFIXES, JSON_SUFFIXES, as_python, choose_split, load_dataset, parquet_rows
from etude.data.tables import MESSAGES, Layout
from etude.data.text_files import csv_records, csv_start
from etude.errors import EtudeError
from etude.tasks import TASKS, Split
from etude.types import Problem, Row
from etude.utils.rows import decoded

if TYPE_CHECKING:
    from etude.jobs.inputs import Inputs

PLACEHOLDERS = ("proof", "notfound", "not found", "n/a", "tbd", "todo")


def row_digest(problems: Sequence[Problem]) -> str:
    total, encoder = hashlib.sha256(), json.JSONEncoder(default=lambda value: type(value).__name__)
    for problem in problems:
        total.update(encoder.encode(problem.row).encode())
    return total.hexdigest()


def without_placeholders(problems: Sequence[Problem], inputs: "Inputs") -> list[Problem]:
    """The problems less those whose answer is any placeholder, whatever the reward."""
    listed = {text.casefold() for text in inputs.config.data.placeholders}
    skipped = {*listed, *PLACEHOLDERS} if "auto" in listed else listed
    return [problem for problem in problems if (problem.answer or "").casefold() not in skipped]


def problems_as_then(inputs: "Inputs", key: str) -> list[Problem]:
    """A setting's rows as revision 1 read them. A list of dicts is never tidied, so each source is made one."""
    settings, sources = inputs.config.data, [table["use"] for table in inputs.tables(key)] or [inputs.source(key)]
    split: Split = "eval" if key == "data.eval" else "train"
    try:
        if key == "warm_start.data":
            column = inputs.config.warm_start.completion
            rows = _as_saved(sources[0], "demonstrations", layout_of(settings, column))
            return [problem for problem, _ in load_demonstrations(rows, settings, column)]
        saved = (_as_saved(source, split, layout_of(settings)) for source in sources)
        problems = [problem for rows in saved for problem in read_problems(rows, split, settings, needs_prompt=False)]
    except EtudeError:  # The rows came from an environment, or from a generator that gives them only once.
        problems = inputs.as_read(key)
    return problems if key == "warm_start.data" else without_placeholders(problems, inputs)


def _as_saved(source: Any, split: Split, layout: Layout) -> Any:
    if not isinstance(source, str):
        return source and list(as_python(choose_split(source, split, "The data")))
    if source in TASKS or source.lower().endswith(JSON_SUFFIXES):
        return source
    if source.lower().endswith(CSV_SUFFIXES):
        return _table(Path(source), layout)
    if source.lower().endswith(".parquet") and Path(source).is_file():
        return list(parquet_rows(Path(source), layout)[0])
    return list(as_python(load_dataset(source, split)))


def _table(path: Path, layout: Layout) -> list[Row]:
    skipped, delimiter, _ = csv_start(path, layout)
    header, *lines = (cells for _, cells in csv_records(path, skipped, delimiter, is_spaced=False))
    header = [name.strip() for name in header]
    lines = [cells for cells in lines if "".join(cells).strip() and [cell.strip() for cell in cells] != header]
    rows: list[Row] = [{name: cell for name, cell in zip(header, cells, strict=False) if name} for cells in lines]
    type_plain_numbers(rows, [name for name in header if name and name.lower() not in layout.texts])
    for row in rows:
        row |= {name: decoded(cell) for name, cell in row.items() if layout.is_prompt(name) and MESSAGES.match(cell)}
    return rows
