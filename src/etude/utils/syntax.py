"""Parsing Python from any thread."""

import ast
import threading
import warnings
from typing import Any

# Before Python 3.11.8, a parse that overlaps another can raise SystemError. Warning filters are shared too.
_PARSING = threading.RLock()


def syntax_tree(source: str, mode: str = "exec") -> Any:
    """What `ast.parse` returns or raises, without its warnings."""
    with _PARSING, warnings.catch_warnings(action="ignore"):
        return ast.parse(source, mode=mode)
