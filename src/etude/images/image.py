"""An image that is known by its pixels, and read only when they are needed."""

import base64
import hashlib
import io
import tempfile
import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import PIL.Image

from etude.errors import EtudeError
from etude.images.decoding import decode
from etude.utils.files import cache_folder

SKETCH_SIDE = 4
Reader = Callable[[], bytes]
"""Gives the bytes of an image's file."""

_alive: "weakref.WeakValueDictionary[str, Image]" = weakref.WeakValueDictionary()
_lock = threading.Lock()


class Image:
    """An image. A process has one for each distinct set of pixels, so `is` and `==` compare content."""

    __slots__ = ("__weakref__", "_name", "_read", "digest", "size", "sketch")

    def __init__(self, digest: str, size: tuple[int, int], sketch: bytes, name: str, read: Reader) -> None:
        self.digest, self.size = digest, size
        self.sketch = sketch
        """Its colours at `SKETCH_SIDE` pixels a side, for the curricula."""
        self._name, self._read = name, read

    @staticmethod
    def of(pixels: PIL.Image.Image, name: str, read: Reader, takes_over: bool = True) -> "Image":
        """The image with these decoded pixels. If it is new, or this `takes_over`, it is read with `read`."""
        sketch = pixels.resize((SKETCH_SIDE, SKETCH_SIDE), PIL.Image.Resampling.BOX).tobytes()
        image = _interned(Image(_digest(pixels), pixels.size, sketch, name, read))
        if takes_over:  # An earlier job's file may be gone.
            image._name, image._read = name, read
        return image

    @staticmethod
    def find(digest: str) -> "Image | None":
        """The image with this digest, if anything in the process still holds it."""
        return _alive.get(digest)

    def open(self) -> PIL.Image.Image:
        """Its pixels in RGB, as a viewer shows them. The caller may change them."""
        pixels = decode(self._read(), self._name)
        if _digest(pixels) != self.digest:
            raise EtudeError(f"{self._name} has changed since the job began. Put it back, or start a new run.")
        return pixels

    def data_url(self, longest: int | None = None) -> str:
        """Its exact pixels as a PNG. With `longest`, it is a JPEG whose sides are at most that long."""
        pixels = self.open()
        if longest:
            pixels.thumbnail((longest, longest))
        kind = "jpeg" if longest else "png"
        return f"data:image/{kind};base64,{base64.b64encode(encode(pixels, kind)).decode()}"

    def __repr__(self) -> str:
        """The mark that stands for it in a message's text."""
        return f"<image:{self.digest}>"

    def __deepcopy__(self, memo: Any) -> "Image":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (self.digest, self.size, self.sketch, self._name, self._read())


def _digest(pixels: PIL.Image.Image) -> str:
    total = hashlib.sha256(repr(pixels.size).encode())
    total.update(pixels.tobytes())
    return total.hexdigest()[:16]


def _interned(image: Image) -> Image:
    with _lock:
        return _alive.setdefault(image.digest, image)


def _received(digest: str, size: tuple[int, int], sketch: bytes, name: str, data: bytes) -> Image:
    return _interned(Image(digest, size, sketch, name, in_memory(data)))


def encode(pixels: PIL.Image.Image, kind: str = "png") -> bytes:
    pixels.save(file := io.BytesIO(), kind, compress_level=1, quality=80)
    return file.getvalue()


def in_memory(data: bytes) -> Reader:
    return lambda: data


class Spool:
    """A nameless file that holds the images that have no file of their own. It goes with the last of them."""

    def __init__(self) -> None:
        self._file: Any = None
        self._lock = threading.Lock()

    def add(self, data: bytes) -> Reader:
        with self._lock:
            if self._file is None:  # Not in the system's temporary folder, which is often in memory.
                cache_folder().mkdir(parents=True, exist_ok=True)
                self._file = tempfile.TemporaryFile(dir=cache_folder())  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            start = self._file.seek(0, io.SEEK_END)
            self._file.write(data)
            self._file.flush()
        return partial(self._read, start, len(data))

    def _read(self, start: int, size: int) -> bytes:
        with self._lock:
            self._file.seek(start)
            return bytes(self._file.read(size))
