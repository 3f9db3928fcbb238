"""PIL images for users' code, which are decoded only if that code reads their pixels."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import PIL.Image

from etude.images.image import Image

# A group's replies come one after another, so a few decoded images are enough to decode each once.
KEPT_DECODED = 16


class LazyImage(PIL.Image.Image):
    """A PIL image that gets its own copy of the pixels at first use, as one from `PIL.Image.open` does."""

    unread: Image | None = None
    """The image that it stands for, until its pixels are read and so may be changed."""

    def __init__(self, image: Image, decode: Callable[[Image], PIL.Image.Image] = Image.open) -> None:
        super().__init__()
        self._mode, self._size, self.unread, self._decode = "RGB", image.size, image, decode

    def load(self) -> Any:
        if self.unread:
            self.im, self.unread = self._decode(self.unread).copy().im, None
        return super().load()

    def __deepcopy__(self, memo: Any) -> PIL.Image.Image:
        return LazyImage(self.unread, self._decode) if self.unread else self.copy()

    def __repr__(self) -> str:
        """The text has no address in it, since an episode's seed may be derived from its row's text."""
        return f"<PIL image {self.unread.digest}>" if self.unread else super().__repr__()


def sharing_decodes() -> Callable[[Image], LazyImage]:
    """A maker of lazy images, among which an image is decoded once."""
    return partial(LazyImage, decode=lru_cache(KEPT_DECODED)(Image.open))


def map_images(value: Any, convert: Callable[[Image], Any]) -> Any:
    """The value with `convert(image)` in place of each image in its lists and dicts."""
    if isinstance(image := value.unread if isinstance(value, LazyImage) else value, Image):
        return convert(image)
    if type(value) is list:
        return [map_images(inner, convert) for inner in value]
    if type(value) is dict:
        return {key: map_images(inner, convert) for key, inner in value.items()}
    return value
