"""The tokens that an image fills.

A model has one placeholder id for every image. In Etude's sequences each such token is instead a number made from the
image's digest. So the prefix tree and the update's packing share an image's tokens only with the same image.
"""

from collections.abc import Iterable, Sequence
from typing import Any, Self

from etude.images.image import Image

IMAGE_KEYS = 1 << 62
"""Every image token is at least this, and no token id is."""


class ImageToken(int):
    """The `index`-th of an image's `count` tokens, for which the model's own processor writes the id `placeholder`."""

    image: Image
    index: int
    count: int
    placeholder: int

    def __new__(cls, image: Image, index: int, count: int, placeholder: int) -> Self:
        token = super().__new__(cls, IMAGE_KEYS + (int(image.digest, 16) + index) % IMAGE_KEYS)
        token.image, token.index, token.count, token.placeholder = image, index, count, placeholder
        return token

    def __reduce__(self) -> tuple[Any, ...]:
        return ImageToken, (self.image, self.index, self.count, self.placeholder)


def token_ids(tokens: Iterable[int]) -> list[int]:
    """The tokens as a tokenizer, a model or a user's code knows them."""
    return [token.placeholder if isinstance(token, ImageToken) else token for token in tokens]


def images_of(tokens: Sequence[int]) -> list[Image]:
    """A sequence's images, in order."""
    if max(tokens, default=0) < IMAGE_KEYS:
        return []
    return [token.image for token in tokens if isinstance(token, ImageToken) and not token.index]
