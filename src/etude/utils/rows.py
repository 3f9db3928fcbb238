"""Reading a row's columns, however a file spelled their names and stored their values."""

import ast
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from etude.utils.syntax import syntax_tree


def lowered(row: Mapping[Any, Any]) -> dict[str, Any]:
    """The row with its columns' names stripped and in lower case."""
    return {str(name).strip().lower(): value for name, value in row.items()}


def literal(text: str) -> Any:
    """The value that a text holds as JSON, or as Python prints it. Raises ValueError if it holds neither."""
    for parse in (json.loads, lambda text: ast.literal_eval(syntax_tree(text, "eval"))):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text.strip())
    raise ValueError(text)


def decoded(cell: Any) -> Any:
    """The list or mapping that a table's cell holds as text, or else the cell itself."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        with suppress(ValueError):
            return literal(cell)
    return cell
