"""Columns that hold images or recordings, which a text model cannot be shown."""

import re
from collections.abc import Mapping
from typing import Any

from etude.errors import EtudeError
from etude.types import Row

MEDIA = re.compile(r"(.*[_ ])?(image|img|picture|figure|diagram|video|audio)s?([_ ]?(\d+|paths?|urls?|files?|data))?")
MEDIA_FILE = re.compile(r"^data:|^https?:|\.(png|jpe?g|gif|webp|bmp|tiff?|svg|mp[34]|wav|flac)$|^\S{200}", re.I)


def refuse_media(row: Row, place: str) -> None:
    """Raise if a column holds an image or a recording. The row's names must be in lower case."""
    for name, value in row.items():
        is_imagefolder = name == "file_name" and isinstance(value, str) and MEDIA_FILE.search(value[-9:])
        if is_imagefolder or (MEDIA.fullmatch(name) and _is_media(value)):
            raise EtudeError(
                f"{place} has an image or a recording in '{name}', and Etude trains on text alone. Remove such rows, "
                f"or if they can be solved without it, set data.ignore={name}."
            )


def _is_media(value: Any) -> bool:
    if isinstance(value, list | Mapping):
        return any(map(_is_media, value.values() if isinstance(value, Mapping) else value))
    if isinstance(value, str):
        return bool(MEDIA_FILE.search(value.strip("[]'\" ")))
    return not isinstance(value, int | float | None)
