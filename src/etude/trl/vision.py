"""Images as TRL treats them: which columns the model is shown, and whether its vision tower is trained."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from etude.data.media import MEDIA, SHOWN
from etude.images.loading import has_images
from etude.models.adapters import network_of
from etude.models.image_text import vision_weights
from etude.trl.config import BadConfig

COLUMNS = ("images", "image")
"""TRL shows the model the first of these that the data has."""


def _columns(rows: Any) -> list[str]:
    if isinstance(rows, list | tuple):
        return list(dict.fromkeys(name for row in rows if isinstance(row, Mapping) for name in row))
    return list(getattr(rows, "column_names", None) or ())


def _shown_column(columns: list[str]) -> str | None:
    return next((name for name in COLUMNS if name in columns), None)


def unshown_columns(data_sets: Iterable[Any]) -> list[str]:
    """The columns that TRL gives to the rewards alone, and whose images Etude would show or refuse."""
    tables = list(map(_columns, data_sets))
    others = {name for columns in tables for name in columns} - set(map(_shown_column, tables))
    return sorted(name for name in others if any(form.fullmatch(name.lower()) for form in (SHOWN, MEDIA)))


def shows_images(rows: Any) -> bool:
    """Whether any row has an image for the model. As in TRL, the first such row's prompt must be messages."""
    column = _shown_column(_columns(rows))
    for row in rows if isinstance(rows, Iterable) and not isinstance(rows, str) else ():
        prompt, cell = (row.get("prompt"), row.get(column)) if isinstance(row, Mapping) else (None, None)
        has_cell = cell is not None and not (isinstance(cell, str | list) and not cell)
        if has_cell and isinstance(prompt, str):
            raise BadConfig(
                f"A row with an image in '{column}' needs messages as its prompt, and this one has text. Give the "
                "messages before any chat template is applied, since the trainer applies it."
            )
        messages = prompt if isinstance(prompt, list) else ()
        if has_cell or any(isinstance(message, Mapping) and has_images(message.get("content")) for message in messages):
            return True
    return False


def trains_tower(model: Any) -> bool:
    """Whether the script has left any weight of the vision tower, or of an adapter on it, to be trained."""
    return any(weight.requires_grad for weight in vision_weights(network_of(model)))


@contextmanager
def restoring_tower(model: Any) -> Iterator[None]:
    """Undo a job's freezing of the vision tower, since a later job on the same model may have images."""
    trained = [weight for weight in vision_weights(network_of(model)) if weight.requires_grad]
    try:
        yield
    finally:
        for weight in trained:
            weight.requires_grad_(True)
