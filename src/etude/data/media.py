"""A row's images: the columns and parts that hold them, and their places in its messages."""

import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from itertools import count, islice
from pathlib import Path
from typing import Any

import PIL.Image

from etude.config.data import Data
from etude.config.section import AUTO
from etude.data.tables import Placed
from etude.errors import EtudeError
from etude.images import Image
from etude.images.loading import BASE64_STARTS, DataImageLoader, has_images, is_image_part, source_in
from etude.types import Messages, Problem, Row
from etude.utils.console import note
from etude.utils.rows import decoded

Images = dict[str, list[Image]]
"""A row's images, by column."""

SUFFIX = r"s?([_ ]?(\d+|paths?|urls?|files?|data))?"
# A column with one of these names is shown to the model. The last is that of `datasets`' image folders.
SHOWN = re.compile(rf"(image|img|picture|photo|screenshot){SUFFIX}|file_name")
# A column with one of these names may also give the answer away, so only the user can say whether to show it.
MEDIA = re.compile(rf"(.*[_ ])?(image|img|picture|figure|diagram|video|audio){SUFFIX}")
PICTURE_FILE = re.compile(r"\.(png|jpe?g|gif|webp|bmp|tiff?|avif|heic)$", re.IGNORECASE)
FILE = rf"{PICTURE_FILE.pattern}|\.(svg|mp[34]|wav|flac)$"
MEDIA_TEXT = re.compile(rf"^data:|^https?:|{FILE}|^\S{{200}}", re.IGNORECASE)
# Where a column's image goes: verl and LLaVA type <image>, and MMMU types <image 1>.
TYPED_PLACES = re.compile(r"<image(?:[ _]?(\d{1,4}))?>")
# This stands for a part that waits for a column's image. Beside such parts, what is typed is only text.
PLACE = "<image:place>"
PART_PLACES = re.compile(f"{PLACE}()")
CONVERSATIONS = ("messages", "conversations", "completion")
MAX_IMAGES = 1024
# A longer text is the image itself, in base 64.
MAX_PATH = 4096
# Each thread holds a decoded image, so there are few.
THREADS, CHUNK_ROWS = min(4, os.cpu_count() or 1), 32


def may_hold_images(column: str, settings: Data, prompts: Collection[str]) -> bool:
    return _may_show(column, settings) or _lowered(column) in (*prompts, *CONVERSATIONS)


def _may_show(column: str, settings: Data) -> bool:
    name = _lowered(column)
    if name in map(str.lower, settings.ignore):
        return False
    return name in map(str.lower, settings.images) or (AUTO in settings.images and bool(SHOWN.fullmatch(name)))


class RowImages:
    """Checks the images of one source's rows. A row then holds an `Image` wherever it held pixels."""

    def __init__(self, settings: Data, prompts: Collection[str], folder: Path) -> None:
        """`prompts` are the columns that may hold messages, and paths are relative to `folder`."""
        self._settings, self._conversations = settings, {*prompts, *CONVERSATIONS}
        self._listed = [name.lower() for name in settings.images]
        self._folder, self._loader = folder, DataImageLoader(folder, settings.fetch_images)
        self._candidates = lru_cache(maxsize=64)(self._find_candidates)
        self._shown: set[str] = set()
        """The columns in which a row has had an image."""
        self._has_images = False

    def read(self, rows: Iterator[Placed]) -> Iterator[tuple[str, Any, Images]]:
        """Each row with its place and its columns' images. From the first image on, several are decoded at once."""
        for place, row in rows:
            yield place, *self.of_row(place, row)
            if self._has_images:
                break
        with ThreadPoolExecutor(THREADS) as pool:
            while chunk := list(islice(rows, CHUNK_ROWS)):
                yield from pool.map(lambda placed: (placed[0], *self.of_row(*placed)), chunk)
        if self._listed != [AUTO] and (missing := set(self._listed) - {AUTO, *map(_lowered, self._shown)}):
            note(f"data.images names '{min(missing)}', but no row here has an image in such a column.")

    def has_missed(self, problem: Problem) -> bool:
        """Whether a cell was taken for text, in a column where other rows have since had images."""
        return any(_values(problem.row.get(name)) for name in self._shown if name not in problem.column_images)

    def of_row(self, place: str, row: Any) -> tuple[Any, Images]:
        if not isinstance(row, Mapping):
            return row, {}
        columns, conversations = self._candidates(tuple(row))
        changed, images = {}, {}
        for column in columns:
            if (values := _values(row[column])) and self._holds_images(column, values):
                if len(values) > MAX_IMAGES:
                    raise EtudeError(f"{place} is over the limit of {MAX_IMAGES} images a row.")
                images[column] = found = [self._load(value, place) for value in values]
                self._shown.add(column)
                if not all(
                    isinstance(value, str) and len(value) < MAX_PATH and value[:5] != "data:" for value in values
                ):
                    changed[column] = found if isinstance(row[column], list | tuple) else found[0]
        for column in conversations:
            if isinstance(messages := row[column], list) and any(map(_has_parts, messages)):
                changed[column] = [self._with_images(message, place) for message in messages]
        return {**row, **changed} if changed else row, images

    def _load(self, value: Any, place: str) -> Image:
        self._has_images = True
        return self._loader.load(value, place)

    def _find_candidates(self, names: tuple[Any, ...]) -> tuple[list[str], list[str]]:
        """The columns that may be shown, in the order of data.images and of their numbers, and those of messages."""

        def order(column: str) -> tuple[int, int, str]:
            name = _lowered(column)
            return self._listed.index(name if name in self._listed else AUTO), len(name), name

        texts = [name for name in names if isinstance(name, str)]
        shown = sorted((name for name in texts if _may_show(name, self._settings)), key=order)
        return shown, [name for name in texts if _lowered(name) in self._conversations]

    def _holds_images(self, column: str, values: list[Any]) -> bool:
        """A column named `image` may also name a container, and `file_name` any file."""
        if column in self._shown or _lowered(column) in self._listed:
            return True
        if _lowered(column) == "file_name":
            return bool(re.search(FILE, str(values[0])[-9:], re.IGNORECASE))
        return _is_media(values) or (isinstance(values[0], str) and os.path.isfile(self._folder / values[0]))

    def _with_images(self, message: Any, place: str) -> Any:
        def loaded(part: Any) -> Any:
            holds_image = has_images([part]) and source_in(part) is not None
            return {"type": "image", "image": self._load(part, place)} if holds_image else part

        return {**message, "content": list(map(loaded, message["content"]))} if _has_parts(message) else message


def part_text(part: Any) -> Any:
    """A part's text. An image gives its mark, and a part that only says where a column's image goes gives `PLACE`."""
    return str(source_in(part) or PLACE) if is_image_part(part) else part["text"]


def showing(messages: Messages, columns: Images, place: str) -> Messages:
    """The messages with the columns' images at their places or, if they mark none, before the first user's text."""
    if not (images := [image for column in columns.values() for image in column]):
        return messages
    pattern = PART_PLACES if any(PLACE in message["content"] for message in messages) else TYPED_PLACES
    asks = [message["role"] != "assistant" for message in messages]
    places = [
        n for m, is_asking in zip(messages, asks, strict=True) if is_asking for n in pattern.findall(m["content"])
    ]
    numbers, unnumbered = {int(number) for number in places if number}, places.count("")
    if (unnumbered and unnumbered != len(images)) or not numbers <= set(range(1, len(images) + 1)):
        raise EtudeError(
            f"{place} has {len(images)} image{'s' * (len(images) > 1)}, but its prompt has places for "
            f"{max(unnumbered, *numbers, 0)}. Give each image a place, such as <image>, or none."
        )
    turns = count(1)

    def fill(found: re.Match[str]) -> str:
        return str(images[int(found[1] or next(turns)) - 1])

    shown = [m | {"content": pattern.sub(fill, m["content"])} if a else m for m, a in zip(messages, asks, strict=True)]
    unplaced = [] if unnumbered else [image for number, image in enumerate(images, 1) if number not in numbers]
    first = next((index for index, message in enumerate(shown) if message["role"] == "user"), None)
    if first is None:
        return [*shown, {"role": "user", "content": "".join(map(str, unplaced))}] if unplaced else shown
    shown[first] = shown[first] | {"content": "".join(map(str, unplaced)) + shown[first]["content"]}
    return shown


def refuse_empty_places(messages: Sequence[Any], place: str) -> None:
    """Raise if the messages of a row with no image in its columns have a part that waits for one."""
    parts = (part for message in messages if _has_parts(message) for part in message["content"])
    if any(is_image_part(part) and source_in(part) is None for part in parts):
        raise EtudeError(
            f"{place} has an image's place in its messages, but no image. Name their column with data.images=NAME."
        )


def refuse_unshown(row: Row, shown: Collection[str], place: str) -> None:
    """Raise if a column that is not `shown` holds an image or a recording. The row's names must be in lower case."""
    for name, value in row.items():
        if MEDIA.fullmatch(name) and name not in map(_lowered, shown) and _is_media(value):
            if re.search("video|audio", name):
                raise EtudeError(
                    f"{place} has a recording in '{name}', and Etude reads only text and images. Remove such rows, "
                    f"or if they can be solved without it, set data.ignore={name}."
                )
            raise _undecided(place, name)


def refuse_overlooked(problems: Sequence[Problem], settings: Data, used: Callable[[], Collection[str]]) -> None:
    """For a model that sees: raise if a row shows it no image, but has one in a column that no reward has `used`."""
    for problem in problems if AUTO in settings.images else ():
        for column, value in () if problem.images else problem.row.items():
            name, sources = _lowered(str(column)), map(source_in, value if isinstance(value, list) else [value])
            is_candidate = any(map(_is_picture, sources)) and value not in (problem.prompt, problem.answer)
            if is_candidate and name not in (*map(str.lower, settings.ignore), *used()):
                raise _undecided(problem.place, name)


def _is_picture(source: Any) -> bool:
    if isinstance(source, str):
        return "\n" not in source and bool(PICTURE_FILE.search(source[-9:].strip()))
    return isinstance(source, bytes | PIL.Image.Image)


def _undecided(place: str, column: str) -> EtudeError:
    return EtudeError(
        f"{place} has an image in '{column}'. To show it to the model, set data.images=[auto,{column}]. To keep it "
        f"from the model, set data.ignore={column}."
    )


def _has_parts(message: Any) -> bool:
    return isinstance(message, Mapping) and isinstance(message.get("content"), list)


def _lowered(column: str) -> str:
    return column.strip().lower()


def _values(cell: Any) -> list[Any]:
    """What a cell lists, or the cell alone, less what is empty. pandas writes NaN for that."""
    cell = decoded(cell)
    values = map(source_in, cell if isinstance(cell, list | tuple) else [cell])
    return [v for v in values if not (isinstance(v, float | None) or (isinstance(v, str) and not v.strip()))]


def _is_media(value: Any) -> bool:
    if isinstance(value, list | tuple | Mapping):
        return any(map(_is_media, value.values() if isinstance(value, Mapping) else value))
    if isinstance(value, str):
        return value.startswith(BASE64_STARTS) or bool(MEDIA_TEXT.search(value.strip("[]'\" ")))
    return not isinstance(value, int | float | None)
