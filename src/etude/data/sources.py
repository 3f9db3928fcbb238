"""Rows from wherever a setting points, each with its place."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from etude import tasks
from etude.data.padding import unpadded_rows
from etude.data.tables import Layout, Placed, table_rows
from etude.data.text_files import csv_grid, json_rows
from etude.data.workbooks import workbook_grid
from etude.errors import EtudeError, brief, suggestion
from etude.types import Row

JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
CSV_SUFFIXES = (".csv", ".tsv")
SUFFIXES = (*JSON_SUFFIXES, *CSV_SUFFIXES, ".xlsx", ".parquet")
WORKBOOK = re.compile(r"(?P<file>.+\.xlsx)(@(?P<sheet>[^/]+))?", re.IGNORECASE)
HUB_NAME = re.compile(r"(?P<name>.+?)(:(?P<subset>[\w.-]+))?(@(?P<split>[^@/]+))?")
PARQUET_ROWS = 64
USUAL_SPLITS = {"train": ("train",), "demonstrations": ("train",), "eval": ("test", "validation")}


def read_rows(source: Any, split: tasks.Split, layout: Layout) -> Iterable[Placed]:
    if not isinstance(source, str):
        return _numbered(f"the {split} data", choose_split(source, split, f"The {split} data"), layout)
    if source in tasks.TASKS:
        return _numbered(source, tasks.TASKS[source].rows(split), layout)
    workbook = WORKBOOK.fullmatch(source)
    path = Path(workbook["file"] if workbook else source)
    suffix = path.suffix.lower()
    if os.path.isfile(path):
        if workbook:
            return table_rows(workbook_grid(path, workbook["sheet"], USUAL_SPLITS[split], layout), layout)
        if suffix in JSON_SUFFIXES:
            return json_rows(path)
        if suffix in CSV_SUFFIXES:
            return table_rows(csv_grid(path, layout), layout)
        if suffix == ".parquet":
            return _placed(source, unpadded_rows(*parquet_rows(path, layout), layout.is_prompt))
        raise EtudeError(f"Cannot tell the format of {path}. Its name must end in one of {', '.join(SUFFIXES)}.")
    if suffix in SUFFIXES and not os.path.isdir(path):
        nearby = map(str, path.parent.iterdir()) if os.path.isdir(path.parent) else []
        raise EtudeError(f"There is no file {path}.{suggestion(source, nearby)}")
    return _numbered(source, load_dataset(source, split), layout)


def folder_of(source: Any) -> Path:
    """The folder that the paths in a source's rows are relative to."""
    if not isinstance(source, str):
        return Path()
    named = WORKBOOK.fullmatch(source) or HUB_NAME.fullmatch(source)
    path = Path(source if os.path.exists(source) or not named else named[1])
    return path if os.path.isdir(path) else path.parent if os.path.isfile(path) else Path()


def parquet_rows(path: Path, layout: Layout) -> tuple[Iterator[Row], Any]:
    """A Parquet file's rows as `datasets` gives them, and its features. Only a few rows are in memory at a time."""
    import datasets
    import pyarrow.parquet

    with _reading_arrow(path):
        file = pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
        features = datasets.Features.from_arrow_schema(file.schema_arrow)
    _leave_images_undecoded(features, layout)

    def rows() -> Iterator[Row]:
        with file, _reading_arrow(path):
            for batch in file.iter_batches(PARQUET_ROWS, use_threads=False):
                yield from map(features.decode_example, batch.to_pylist())

    return rows(), features


@contextmanager
def _reading_arrow(name: object) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Arrow, and each kind of column's decoder, raise many kinds.
        raise EtudeError(f"Cannot read {name} ({brief(error)})") from error


def _leave_images_undecoded(features: Any, layout: Layout) -> None:
    """Have `datasets` give the bytes of the images that Etude reads, so that a damaged one is named by its row."""
    import datasets

    pending = [feature for name, feature in features.items() if layout.may_hold_images(name)]
    while pending:
        if isinstance(feature := pending.pop(), datasets.Image):
            feature.decode = False
        pending += feature.values() if isinstance(feature, Mapping) else filter(None, [getattr(feature, "feature", 0)])


def as_python(rows: Any) -> Any:
    """A data set whose rows are plain Python. `with_transform` is a format too, but must be kept."""
    is_formatted = hasattr(rows, "with_format") and getattr(rows, "format", {}).get("type") != "custom"
    return rows.with_format(None) if is_formatted else rows


def _numbered(name: str, rows: Any, layout: Layout) -> Iterable[Placed]:
    if not isinstance(rows, Iterable) or hasattr(rows, "iloc"):
        raise EtudeError(f"{name} must be a file, a `datasets.Dataset` or a list of dicts, not {type(rows).__name__}.")
    if hasattr(rows, "with_format"):
        if (plain := as_python(rows)) is not rows:  # It is a copy, with features of its own.
            _leave_images_undecoded(plain.info.features or {}, layout)
        rows = unpadded_rows(plain, plain.features or {}, layout.is_prompt)
    return _placed(name, rows)


def _placed(name: str, rows: Iterable[Any]) -> Iterable[Placed]:
    return ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))


def choose_split(data: Any, split: tasks.Split, name: str) -> Any:
    if not isinstance(data, Mapping):
        return data
    for usual in USUAL_SPLITS[split]:
        if usual in data:
            return data[usual]
    raise EtudeError(
        f"{name} has no split '{USUAL_SPLITS[split][0]}'; it has {', '.join(data)}. Choose one, as in 'name@split'."
    )


def load_dataset(source: str, split: tasks.Split) -> Any:
    import datasets

    datasets.disable_progress_bars()
    parts = HUB_NAME.fullmatch(source)
    if parts is None:
        raise EtudeError(f"'{source}' does not name any data.")
    try:
        if any(Path(parts["name"], name).is_file() for name in ("state.json", "dataset_dict.json")):
            data = datasets.load_from_disk(parts["name"])
            data = data[parts["split"]] if parts["split"] else data
        else:
            data = datasets.load_dataset(parts["name"], parts["subset"], split=parts["split"])
    except Exception as error:  # The library and the hub's client raise many kinds.
        if os.path.exists(parts["name"]):
            raise EtudeError(f"Cannot read {source} ({brief(error)})") from error
        raise EtudeError(
            f"'{source}' is not a file, a built-in task or a hub data set that can be reached."
            f"{suggestion(source, tasks.TASKS)} ({brief(error)})"
        ) from error
    return choose_split(data, split, source)
