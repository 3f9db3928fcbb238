"""Images in a message's text. Inside Etude a message's content is always text, and a mark stands for each image.

A mark holds its image's digest, so whatever compares or caches texts tells two pictures apart. It counts only while
something holds the image: a problem, a `MarkedText` or an `ImageToken`. Any other text that looks like one stays text.
"""

import re
from collections.abc import Callable
from typing import Any, Self

from etude.images.image import Image

MARK = re.compile(r"<image:([0-9a-f]{16})>")
MARK_CHARS = len("<image:>") + 16
CUT_MARK = re.compile(r"<image:[0-9a-f]*$")
Part = dict[str, Any]


class MarkedText(str):
    """A text that holds the images that it marks."""

    images: list[Image]

    def __new__(cls, text: str, images: list[Image] | None = None) -> Self:
        marked = super().__new__(cls, text)
        marked.images = images_in(text) if images is None else images
        return marked

    def __getnewargs__(self) -> tuple[str, list[Image]]:  # type: ignore[override]
        return str.__str__(self), self.images


def pieces_of(text: str) -> list[str | Image]:
    """The text's images and the texts between them, in order."""
    pieces: list[str | Image] = []
    start = 0
    for mark in MARK.finditer(text):
        if image := Image.find(mark[1]):
            pieces += [text[start : mark.start()], image]
            start = mark.end()
    return [piece for piece in (*pieces, text[start:]) if piece]


def images_in(prompt: str | list[dict[str, Any]]) -> list[Image]:
    """The images of a text or of messages, in order."""
    contents = [prompt] if isinstance(prompt, str) else [message.get("content") for message in prompt]
    digests = (digest for text in contents if isinstance(text, str) for digest in MARK.findall(text))
    return list(filter(None, map(Image.find, digests)))


def readable(text: str, stand_in: str = "[image]") -> str:
    """The text with `stand_in` for each mark, for a reader that is not shown the images."""
    return MARK.sub(stand_in, text)


def url_part(image: Image, longest: int | None = None) -> Part:
    """An image as OpenAI's chat API takes it. With `longest`, its sides are at most that long."""
    return {"type": "image_url", "image_url": {"url": image.data_url(longest)}}


def parts_of(text: str, image_part: Callable[[Image], Part]) -> list[Part]:
    pieces = pieces_of(text) or [""]
    return [{"type": "text", "text": piece} if isinstance(piece, str) else image_part(piece) for piece in pieces]


def with_parts(message: dict[str, Any]) -> dict[str, Any]:
    """A message as OpenAI's chat API takes it. If it has images, its content is a list of parts."""
    return message | {"content": parts_of(message["content"], url_part)} if images_in([message]) else message
