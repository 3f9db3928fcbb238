"""Fingerprints of data, by which a run knows its own."""

import datetime
import json
from collections.abc import Mapping, Sequence, Set
from decimal import Decimal
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import xxhash

from etude.images import Image
from etude.types import Problem, Row

CHUNK_ROWS = 1000
NUMBERS = (int, float, Decimal)


def digest(problems: Sequence[Problem]) -> str:
    """A hash of what the rows say. Where and how they were saved, and the order of their columns, do not count."""
    total = xxhash.xxh3_128()
    for start in range(0, len(problems), CHUNK_ROWS):
        total.update(encoded(list(map(_portable, problems[start : start + CHUNK_ROWS]))).encode())
    return total.hexdigest()


def _portable(problem: Problem) -> Row:
    """The row as every file format would keep it: without null columns, with a numeric answer as text, and
    with images in place of their paths."""
    return {
        name: problem.answer if isinstance(value, NUMBERS) and _typed(value) == problem.answer else value
        for name, value in problem.row.items()
        if value is not None
    } | problem.column_images


def _typed(number: Any) -> str:
    is_printable = not isinstance(number, int) or number.bit_length() < 1000
    return str(getattr(number, "text", number)) if is_printable else hex(number)


def encoded(value: Any) -> str:
    """A text that differs if the value does, and is the same in any process."""
    try:
        return json.dumps(value, sort_keys=True, default=_plain)
    except (TypeError, ValueError):  # Keys that JSON cannot sort or write, or a value that holds itself.
        return json.dumps(_plain(value), sort_keys=True)


def _plain(value: Any, within: tuple[int, ...] = ()) -> Any:
    """The value in JSON's types. `within` has the ids of the values that hold it."""
    if isinstance(value, str | float | None):
        return value
    if isinstance(value, int):
        return value if value.bit_length() < 1000 else hex(value)
    if id(value) in within:
        return ["itself", within.index(id(value))]
    within = (*within, id(value))
    match value:
        case list() | tuple():
            return [_plain(entry, within) for entry in value]
        case Mapping():
            return {json.dumps(_plain(key, within)): _plain(entry, within) for key, entry in value.items()}
        case Set():
            return {"set": sorted(json.dumps(_plain(entry, within), sort_keys=True) for entry in value)}
        case bytes() | bytearray():
            return {"bytes": xxhash.xxh3_128_hexdigest(value)}
        case Image():
            return {"image": value.digest}
        case datetime.date() | datetime.time() | Decimal():
            return str(value)
        case type() | FunctionType() | BuiltinFunctionType() | ModuleType():
            return {"name": getattr(value, "__qualname__", value.__name__)}
    try:
        # NumPy's and torch's values have `tolist`. Any other object is what `pickle` would save of it.
        if hasattr(value, "tolist"):
            listed = value.tolist()
            return str(value) if type(listed) is type(value) else _plain(listed, within)
        parts = value.__reduce_ex__(4)
        return {type(value).__name__: _plain([list(p) if hasattr(p, "__next__") else p for p in parts], within)}
    except Exception:  # An object's own hooks may raise anything. A lock or a connection holds no data.
        return {type(value).__name__: None}
