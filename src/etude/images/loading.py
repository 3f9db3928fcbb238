"""Images from the forms in which data sets, environments and OpenAI's API hold them."""

import base64
import binascii
import os
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import PIL.Image
import xxhash

from etude.errors import EtudeError, brief
from etude.images.decoding import decode
from etude.images.image import Image, Reader, Spool, encode, in_memory
from etude.images.text import MarkedText

MAX_BYTES = 1 << 28
FETCH_SECONDS = 60
# The `type` of a message's part, in transformers and MCP, OpenAI's two APIs, and vLLM.
IMAGE_PARTS = ("image", "image_url", "input_image", "image_pil")
# The keys under which a part, or a cell that `datasets` or verl wrote, holds its image. The first that is set counts.
SOURCE_KEYS = ("bytes", "image", "image_url", "image_pil", "url", "path", "data", "base64", "source")
BASE64 = re.compile(r"[A-Za-z0-9+/\r\n]{64,}={0,2}")
# How PNG, JPEG, GIF and WebP files begin in base 64.
BASE64_STARTS = ("iVBORw0KGgo", "/9j/", "R0lGOD", "UklGR")


def is_image_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in IMAGE_PARTS


def has_images(content: Any) -> bool:
    """Whether a value that a user's code returned is an image, an image part, or a list that holds either."""
    parts = content if isinstance(content, list | tuple) else [content]
    return any(isinstance(part, PIL.Image.Image | Image) or is_image_part(part) for part in parts)


def source_in(value: Any) -> Any:
    """What a part or a cell holds of its image, or None if it only marks an image's place."""
    while isinstance(value, Mapping):
        value = next((value[key] for key in SOURCE_KEYS if value.get(key) is not None), None)
    return value


class ImageLoader:
    """Reads and checks images. They are held in memory, so one outlives a file that an environment writes again."""

    _takes_over = False
    """A row's image that an environment or an agent sends back must stay on disk."""

    def __init__(self, folder: Path | None = None, fetches: bool = False) -> None:
        """Paths are relative to `folder`. Without one they are refused, as they must be in a request to a server."""
        self._folder, self._fetches = folder, fetches

    def load(self, value: Any, place: str) -> Image:
        """The image in a path, URL, data URL, bytes, array or PIL image, or in a mapping that holds one of those."""
        source, name = source_in(value), f"{place}: the image"
        if isinstance(source, Image):
            return source
        if isinstance(source, str | os.PathLike):
            return self._from_text(str(source).strip(), name)
        if isinstance(source, bytes | bytearray):
            return self._from_bytes(bytes(source), name)
        if getattr(source, "dtype", None) == "uint8" and source.ndim > 1 and source.shape[2:] in ((), (3,), (4,)):
            source = PIL.Image.fromarray(source)
        if not isinstance(source, PIL.Image.Image):
            raise EtudeError(f"{name} must be a path, bytes, a data URL or a PIL image, not {value!r:.60}.")
        return self._from_pixels(source, name)

    def text(self, content: Any, place: str) -> str:
        """A message's content as text with a mark for each image. It may be text, an image, or a list of parts."""
        if isinstance(content, str):
            return content
        pieces: list[str | Image] = []
        for part in content if isinstance(content, list | tuple) else [content]:
            text = part.get("text") if isinstance(part, Mapping) else part
            if has_images([part]):
                pieces.append(self.load(part, place))
            elif isinstance(text, str):
                pieces.append(text)
            else:
                raise EtudeError(f"{place}: a message's parts must be texts or images, not {part!r:.60}.")
        return MarkedText("".join(map(str, pieces)))

    def _from_text(self, text: str, name: str) -> Image:
        if text[:5].lower() == "data:" or (text.startswith(BASE64_STARTS) and BASE64.fullmatch(text)):
            try:
                return self._from_bytes(base64.b64decode(text.rpartition(",")[2]), name)
            except (binascii.Error, ValueError):
                raise EtudeError(f"{name} is not valid base 64. It may have been cut short.") from None
        if re.match(r"https?://", text, re.IGNORECASE):
            return self._from_url(text, f"{name} {text.partition('?')[0]:.200}")
        if self._folder is None:
            raise EtudeError(f"{name} must be a data URL, not {text!r:.60}.")
        typed = os.path.expanduser(unquote(urlsplit(text).path) if text.startswith("file://") else text)
        # `datasets` reads a path from the working folder, and Windows writes its own separator.
        paths = [folder / each for folder in (self._folder, Path.cwd()) for each in (typed, typed.replace("\\", "/"))]
        path = next(filter(os.path.isfile, paths), paths[0])
        return self._from_file(path, f"{name} {text!r:.200}")

    def _from_pixels(self, given: PIL.Image.Image, name: str) -> Image:
        pixels = decode(given, name)
        return Image.of(pixels, name, self._keep(encode(pixels)), self._takes_over)

    def _from_bytes(self, data: bytes, name: str) -> Image:
        return Image.of(decode(data, name), name, self._keep(data), self._takes_over)

    def _from_file(self, path: Path, name: str) -> Image:
        return self._from_bytes(_read(path, name), name)

    def _from_url(self, url: str, name: str) -> Image:
        if not self._fetches:
            raise EtudeError(f"{name} is on another machine. To have Etude fetch it, set data.fetch_images=true.")
        return self._from_bytes(_fetched(url, name), name)

    def _keep(self, data: bytes) -> Reader:
        return in_memory(data)


class DataImageLoader(ImageLoader):
    """Loads a data set's images, which stay on disk. One that many rows share is checked once."""

    _takes_over = True

    def __init__(self, folder: Path, fetches: bool) -> None:
        super().__init__(folder.absolute(), fetches)
        self._spool = Spool()
        self._known: dict[Path | str | int, Image] = {}

    def _from_bytes(self, data: bytes, name: str) -> Image:
        if (key := xxhash.xxh3_128_intdigest(data)) not in self._known:
            self._known[key] = super()._from_bytes(data, name)
        return self._known[key]

    def _from_file(self, path: Path, name: str) -> Image:
        if path not in self._known:
            self._known[path] = Image.of(decode(_read(path, name), name), name, partial(_read, path, name))
        return self._known[path]

    def _from_url(self, url: str, name: str) -> Image:
        if url not in self._known:
            self._known[url] = super()._from_url(url, name)
        return self._known[url]

    def _keep(self, data: bytes) -> Reader:
        return self._spool.add(data)


def _too_long(name: str) -> EtudeError:
    return EtudeError(f"{name} is over the limit of {MAX_BYTES >> 20} MiB a file.")


def _read(path: Path, name: str) -> bytes:
    if not os.path.isfile(path):
        raise EtudeError(f"{name} is missing: there is no file {path!s:.300}.")
    if path.stat().st_size > MAX_BYTES:
        raise _too_long(name)
    try:
        return path.read_bytes()
    except OSError as error:
        raise EtudeError(f"{name} cannot be read: {error.strerror}.") from error


def _fetched(url: str, name: str) -> bytes:
    import httpx2

    data = bytearray()
    try:
        with httpx2.stream("GET", url, follow_redirects=True, timeout=FETCH_SECONDS) as reply:
            if not reply.is_success:
                raise EtudeError(f"{name} cannot be fetched: the server answered {reply.status_code}.")
            for chunk in reply.iter_bytes():
                data += chunk
                if len(data) > MAX_BYTES:
                    raise _too_long(name)
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        raise EtudeError(f"{name} cannot be fetched ({brief(error)}).") from error
    return bytes(data)
