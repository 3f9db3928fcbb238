"""Arrow gives every mapping in a column every key that any of them has, with null for a value. This takes those off."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from etude.data.cells import ClassIndex

# A chat template reads these, and would take a key that gives None for one that is set.
TEMPLATE_COLUMNS = ("messages", "conversations", "tools", "chat_template_kwargs")


class Sparse(dict[str, Any]):
    """A mapping without its nulls. Arrow cannot tell padding from a real null, so a removed key still reads as None."""

    nulls: frozenset[str] = frozenset()

    def __missing__(self, key: str) -> None:
        if key not in self.nulls:
            raise KeyError(key)


def unpadded_rows(rows: Iterable[Any], features: Mapping[str, Any], is_prompt: Callable[[str], bool]) -> Iterator[Any]:
    """The rows of a `datasets` data set. Columns stay, null or not, as a reward may take one as a parameter."""
    has_images = any(type(getattr(each, "feature", each)).__name__ == "Image" for each in features.values())
    classes = {name: each.names for name, each in features.items() if has_images and hasattr(each, "int2str")}
    for row in rows:
        for name, value in row.items() if isinstance(row, dict) else ():
            if isinstance(value, dict | list):
                is_plain = is_prompt(name) or name.lower() in TEMPLATE_COLUMNS
                row[name] = _unpadded(value, features.get(name), is_plain)
            elif name in classes and value in range(len(classes[name])):
                row[name] = ClassIndex(value)
                row[name].name = classes[name][value]
        yield row


def _unpadded(value: Any, feature: Any, is_plain: bool) -> Any:
    """The value without Arrow's padding, which only structs have. A null in a JSON feature was written, and stays."""
    if isinstance(value, list) and hasattr(feature, "feature"):
        return [_unpadded(entry, feature.feature, is_plain) for entry in value]
    if not (isinstance(value, dict) and isinstance(feature, Mapping)):
        return value
    kept = {key: _unpadded(inner, feature.get(key), is_plain) for key, inner in value.items() if inner is not None}
    if is_plain or len(kept) == len(value):
        return kept
    sparse = Sparse(kept)
    sparse.nulls = frozenset(value.keys() - kept.keys())
    return sparse
