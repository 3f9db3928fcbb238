"""Images on their way into and out of an environment or a tool."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from etude.config import Config
from etude.images import ImageLoader
from etude.images.lazy import LazyImage
from etude.images.loading import has_images, source_in
from etude.images.text import MARK, MARK_CHARS, MarkedText
from etude.protocols import Step


def loader_for(config: Config) -> ImageLoader:
    """The loader for what a user's own code returns, whose paths are relative to the working folder."""
    return ImageLoader(Path(), config.data.fetch_images)


def marked(given: Any, loader: ImageLoader, place: str) -> Any:
    """A prompt, an observation or a `Step`, with marked text for its images. Anything else is left for the checks."""
    if isinstance(given, Step):
        name = "observation" if given.prompt is None else "prompt"
        shown = getattr(given, name)
        is_kept = given.done or isinstance(shown, str | None)
        return given if is_kept else replace(given, **{name: marked(shown, loader, place)})
    if isinstance(given, list) and all(isinstance(message, dict) and "role" in message for message in given):
        return [m | {"content": marked_content(m.get("content"), loader, place)} for m in given]
    return marked_content(given, loader, place)


def marked_content(content: Any, loader: ImageLoader, place: str) -> Any:
    """An image, or a list of texts and images, as marked text. Any other value is returned as it is."""
    is_list = isinstance(content, list | tuple)
    parts = list(map(_as_part, content if is_list else [content]))
    is_text = isinstance(content, list) and parts and all(map(_is_text, parts))
    return loader.text(parts, place) if is_text or has_images(parts) else content


def _as_part(value: Any) -> Any:
    """An array of colours, as Gymnasium renders, counts as an image. A row's own image need not be decoded."""
    if isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.shape[2:] in ((3,), (4,)):
        return {"type": "image", "image": value}
    source = source_in(value)
    return source.unread if isinstance(source, LazyImage) and source.unread else value


def _is_text(part: Any) -> bool:
    return isinstance(part.get("text") if isinstance(part, Mapping) else part, str)


def shortened(text: str, most: int) -> str:
    """The text's first `most` characters, or fewer where the cut would fall inside an image's mark."""
    if len(text) <= most:
        return text
    straddling = MARK.search(text, max(0, most - MARK_CHARS + 1), most + MARK_CHARS - 1)
    return MarkedText(text[: straddling.start() if straddling else most])
