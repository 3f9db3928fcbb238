"""Prompts with images, as vLLM's /inference/v1/generate takes them.

That route takes token ids with one token in each image's place, and the images beside them. The server's own processor
then writes each image's tokens, so its answer's `prompt_token_ids` must be checked against the trainer's.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass

from etude.images import Image
from etude.images.tokens import ImageToken, images_of, token_ids
from etude.models.prompts import Prompter
from etude.types import Row


def image_flags(prompter: Prompter) -> list[str]:
    """The `vllm serve` flags that images need. The server sizes its memory for images by its own settings."""
    args = prompter.processor_args
    given = ["--trust-request-mm-kwargs", "--mm-processor-kwargs", json.dumps(args)] if args else []
    return ["--enable-scale-out", *given] if prompter.sees else []


@dataclass(frozen=True)
class ImagePrompt:
    """A prompt that has images, in the form in which it is sent, and in the form that the server must make of it."""

    collapsed: list[int]
    expanded: list[int]
    fields: Row
    """The request's fields that hold the images and the processor's settings."""

    @staticmethod
    def of(prompt: list[int], prompter: Prompter, data_url: Callable[[Image], str] = Image.data_url) -> "ImagePrompt":
        fields: Row = {"content_parts": [{"type": "image_url", "url": data_url(image)} for image in images_of(prompt)]}
        fields |= {"mm_processor_kwargs": prompter.processor_args} if prompter.processor_args else {}
        return ImagePrompt(_collapsed(prompt, prompter), token_ids(prompt), fields)


@dataclass
class _Span:
    """The tokens that a processor wrote for some images, from `start` up to `end`."""

    start: int
    end: int
    written: list[list[int]]
    """What it writes for each of those images alone."""


def _collapsed(prompt: list[int], prompter: Prompter) -> list[int]:
    """The prompt as it was before the processor wrote out its images. No token outside an image's span changes."""
    ids: list[int] = []
    done = 0
    for span in _spans(prompt, prompter):
        # As text, since the token at either end may also hold text from beside the image, as Gemma's newlines do.
        text = prompter.verbatim(prompt[span.start : span.end])
        for written in span.written:
            text = text.replace(prompter.verbatim(written), prompter.processor().token, 1)
        ids += prompt[done : span.start] + prompter.encode_text(text)
        done = span.end
    return ids + prompt[done:]


def _spans(prompt: list[int], prompter: Prompter) -> list[_Span]:
    """Each image's span. Two images that share a token have one."""
    spans: list[_Span] = []
    for place, token in enumerate(prompt):
        if isinstance(token, ImageToken) and not token.index:
            written = prompter.encode_text(str(token.image))
            start = max(0, place - written.index(token))
            if spans and start < spans[-1].end:
                spans[-1].end = start + len(written)
                spans[-1].written.append(written)
            else:
                spans.append(_Span(start, start + len(written), [written]))
    return spans
