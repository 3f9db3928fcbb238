"""The two ends of a function's exam. Their imports are relative, since the sandbox has them under another name.

Both start afresh for each program, so they do without `typing`, `re`, `enum` and `json`, which are slow to import.
"""

__all__ = ["Any"]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any
else:
    Any = object
