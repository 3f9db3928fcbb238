"""Messages as an image-text model's chat template takes them: with a list of text and image parts for content."""

from collections.abc import Callable
from itertools import chain
from typing import Any

from etude.errors import EtudeError
from etude.images import images_in
from etude.images.text import parts_of
from etude.models.processor import ImageProcessor
from etude.types import MARK, Messages, Row

IMAGE = {"type": "image"}


def in_parts(messages: Messages) -> Messages:
    return list(map(_in_parts, messages))


def _in_parts(message: Row) -> Row:
    content = message.get("content")
    return message | {"content": parts_of(content, lambda image: IMAGE)} if isinstance(content, str) else message


def _written(tokenizer: Any, content: Any) -> str:
    """What the template writes for a user's turn, or nothing if it refuses."""
    try:
        return str(tokenizer.apply_chat_template([{"role": "user", "content": content}], tokenize=False))
    except Exception:  # A template may raise anything.
        return ""


def needs_parts(tokenizer: Any) -> bool:
    """Whether the template drops or refuses a content that is plain text, as LLaVA's and SmolVLM's do."""
    return MARK not in _written(tokenizer, MARK) and MARK in _written(tokenizer, [{"type": "text", "text": MARK}])


def writes_images(tokenizer: Any) -> bool:
    text = {"type": "text", "text": MARK}
    with_image = _written(tokenizer, [IMAGE, text])
    return with_image != _written(tokenizer, [text]) and str(IMAGE) not in with_image


def write_with_images(
    write: Callable[[Messages], str], messages: Messages, processor: ImageProcessor, all_in_parts: bool
) -> str:
    """The text that `write` gives, with each image's mark where the template put the processor's token for it."""
    images = images_in(messages)
    defused = [m | {"content": processor.defused(m["content"])} if m.get("content") else m for m in messages]
    texts = write([_in_parts(m) if all_in_parts or images_in([m]) else m for m in defused]).split(processor.token)
    if len(texts) != len(images) + 1:
        roles = " or ".join(dict.fromkeys(message["role"] for message in messages if images_in([message])))
        raise EtudeError(
            f"The chat template of '{processor.name}' wrote {len(texts) - 1} of the {len(images)} images in these "
            f"messages. It may not show an image in a {roles} message."
        )
    return "".join(chain(*zip(texts, [*map(str, images), ""], strict=True)))
