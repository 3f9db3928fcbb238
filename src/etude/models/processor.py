"""An image-text model's own processor, which makes an image into pixel values and says how many tokens it fills."""

import copy
import inspect
import json
import shutil
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from cachetools import LRUCache
from torch import Tensor
from transformers import PROCESSOR_MAPPING, AutoImageProcessor, AutoProcessor, ProcessorMixin
from transformers.utils import cached_file

from etude.errors import EtudeError, brief, is_out_of_memory, suggestion
from etude.images import Image
from etude.images.text import pieces_of
from etude.images.tokens import ImageToken, images_of, token_ids

NESTED, SEPARATE = "processor_config.json", "preprocessor_config.json"
FILES = (NESTED, SEPARATE, "video_preprocessor_config.json")
# These inputs say which tokens are an image's.
TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
# Pixel values wait here between the tokenising of a prompt and its first pass.
WAITING_BYTES = 1 << 28
# A processor's estimate leaves out the tokens around an image's tiles and rows.
ESTIMATE_FACTOR, ESTIMATE_TOKENS = 1.25, 32

Inputs = dict[str, Tensor]
# A server tokenises prompts in other threads than the engine's, and an LRUCache is not safe to share.
_caches_lock = threading.RLock()


class ImageProcessor:
    """It loads the model's processor at the first image, so a job on text alone never needs one."""

    def __init__(self, name: str, source: Any, config: Any, tokenizer: Any, args: dict[str, Any], trust: bool) -> None:
        """`source` is a processor, or the name or folder of one. `name` is the model's, and `args` change settings."""
        self.name, self.args = name, args
        self._source, self._config, self._tokenizer, self._trust = source, config, tokenizer, trust
        self._expansions: LRUCache[tuple[int, int], list[int]] = LRUCache(4096)
        self._waiting: LRUCache[str, Inputs] = LRUCache(WAITING_BYTES, _size)

    def chat_template(self) -> Any:
        """The processor's template, or None. An older checkpoint's tokenizer has another, for text alone."""
        if not isinstance(self._source, str):
            return self._source.chat_template
        with suppress(OSError):
            return ProcessorMixin.get_processor_dict(self._source)[0].get("chat_template")
        return None

    @cached_property
    def _processor(self) -> Any:
        try:
            processor = self._load() if isinstance(self._source, str) else copy.copy(self._source)
            own = processor.image_processor
            known = {*vars(own), *own.valid_kwargs.__annotations__}
            if unknown := sorted(set(self.args) - known):
                raise EtudeError(
                    f"data.processor_args has '{unknown[0]}', which {type(own).__name__} does not take."
                    + suggestion(unknown[0], known)
                )
            if self.args:
                processor.image_processor = type(own).from_dict(own.to_dict(), **self.args)
        except EtudeError:
            raise
        except Exception as error:  # transformers and the hub's client raise many kinds.
            raise EtudeError(f"Cannot load the image processor of '{self.name}' ({brief(error)})") from error
        return processor

    def _load(self) -> Any:
        """The processor without its parts for video and sound, which need libraries that images do not."""
        if type(self._config) not in PROCESSOR_MAPPING:
            return AutoProcessor.from_pretrained(self._source, trust_remote_code=self._trust)
        kind = PROCESSOR_MAPPING[type(self._config)]
        takes = inspect.signature(kind).parameters
        stored = {key: value for key, value in kind.get_processor_dict(self._source)[0].items() if key in takes}
        parts = dict.fromkeys(kind.get_attributes()) | {
            "image_processor": AutoImageProcessor.from_pretrained(self._source),
            "tokenizer": copy.deepcopy(self._tokenizer),  # Some processors add tokens to theirs.
        }
        return type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})(**stored | parts)

    @cached_property
    def token(self) -> str:
        """The text that a chat template writes for an image."""
        return str(self._processor.image_token)

    @cached_property
    def placeholder(self) -> int:
        """The id of the tokens whose embeddings the vision tower gives."""
        if (placeholder := getattr(self._config, "image_token_id", None)) is None:
            raise EtudeError(f"Etude cannot show images to '{self.name}', whose configuration has no image_token_id.")
        return int(placeholder)

    def defused(self, text: str) -> str:
        """A user's text, changed so that no part of it is taken for an image's place."""
        for token in (self.token, self._tokenizer.convert_ids_to_tokens(self.placeholder)):
            text = text.replace(token, f"{token[0]} {token[1:]}")
        return text

    def expanded(self, text: str) -> str:
        """A text with marks, as the processor would give it to the tokenizer."""
        return "".join(
            self.defused(piece)
            if isinstance(piece, str)
            else self._tokenizer.decode(self._expansion(piece), clean_up_tokenization_spaces=False)
            for piece in pieces_of(text)
        )

    def keyed(self, ids: list[int], images: Sequence[Image]) -> list[int]:
        """The ids of an `expanded` text, with these images' tokens in place of the placeholders."""
        counts = [self._expansion(image).count(self.placeholder) for image in images]
        if ids.count(self.placeholder) != sum(counts) or not all(counts):
            raise EtudeError(f"The tokenizer of '{self.name}' does not write an image as its processor does.")
        tokens = (
            ImageToken(image, index, count, self.placeholder)
            for image, count in zip(images, counts, strict=True)
            for index in range(count)
        )
        return [next(tokens) if token == self.placeholder else token for token in ids]

    def _expansion(self, image: Image) -> list[int]:
        """The ids that stand for an image, which depend only on its size."""
        with _caches_lock:
            if image.size not in self._expansions:
                inputs = self.inputs([image])
                self._expansions[image.size] = inputs["input_ids"][0].tolist()
                with suppress(ValueError):  # They are too large to wait.
                    self._waiting[image.digest] = inputs
            return self._expansions[image.size]

    def tokens(self, image: Image) -> int:
        """The number of tokens that an image adds to a prompt."""
        return len(self._expansion(image))

    def most_tokens(self, image: Image) -> int:
        """An upper bound on `tokens` that seldom needs the image's pixels."""
        if image.size in self._expansions or not self._can_estimate:
            return self.tokens(image)
        return self._estimate(*image.size) or self.tokens(image)

    def _estimate(self, width: int, height: int) -> int | None:
        try:
            [count] = self._processor._get_num_multimodal_tokens(image_sizes=[(height, width)])["num_image_tokens"]
        except Exception:  # The processor has no estimate, or refuses this size.
            return None
        return int(ESTIMATE_FACTOR * count + ESTIMATE_TOKENS)

    @cached_property
    def _can_estimate(self) -> bool:
        """Gemma's estimate knows nothing of its crops."""
        return not getattr(self._processor.image_processor, "do_pan_and_scan", False)

    def inputs(self, images: Sequence[Image]) -> Inputs:
        """The model's inputs for a prompt that holds these images and no text."""
        with _caches_lock:
            if len(images) == 1 and images[0].digest in self._waiting:
                return self._waiting.pop(images[0].digest)
        text, pixels = "\n".join([self.token] * len(images)), [image.open() for image in images]
        # Otherwise an image that is 1 or 3 pixels high is taken to have its channels first.
        options = {"input_data_format": "channels_last"} if any(image.size[1] in (1, 3) for image in images) else {}
        try:
            return dict(
                self._processor(text=[text], images=[pixels], add_special_tokens=False, return_tensors="pt", **options)
            )
        except Exception as error:  # A processor may raise anything.
            if is_out_of_memory(error):
                raise
            size = "{} × {}".format(*images[0].size)
            raise EtudeError(f"The processor of '{self.name}' refuses an image of {size} ({brief(error)})") from error

    def plain_inputs(self, rows: Sequence[list[int]], pixels: Inputs | None = None) -> Inputs:
        """The inputs of the model's own forward pass for these sequences, which are equally long and hold images.

        `pixels` take the place of what the processor would make of those images.
        """
        inputs = pixels or self.inputs([image for row in rows for image in images_of(row)])
        is_image = torch.tensor([[isinstance(token, ImageToken) for token in row] for row in rows])
        ids = torch.tensor(list(map(token_ids, rows)))
        inputs.pop("attention_mask", None)
        types = {name: is_image.long() for name in TOKEN_TYPES if name in inputs}
        return inputs | types | {"input_ids": torch.where(is_image, ids, self.without_placeholders(ids))}

    def without_placeholders(self, ids: Tensor) -> Tensor:
        """The model's own forward pass wants an image for each placeholder, so one that it sampled is read as id 0."""
        return ids.masked_fill(ids == self.placeholder, 0)

    def save(self, folder: Path) -> None:
        """Write the processor's files, with the settings that it had here."""
        if isinstance(self._source, str):
            copy_processor(self._source, folder)
        else:
            self._source.save_pretrained(folder)
        if self.args:
            self._processor.image_processor.save_pretrained(folder)
            if (nested := folder / NESTED).exists() and "image_processor" in (saved := json.loads(nested.read_bytes())):
                saved["image_processor"] = json.loads((folder / SEPARATE).read_bytes())
                nested.write_text(json.dumps(saved, indent=2))


def copy_processor(home: str, folder: Path) -> None:
    """Copy a checkpoint's processor, without which vLLM does not load an image-text model."""
    for name in FILES:
        with suppress(OSError):
            shutil.copyfile(cached_file(home, name) or name, folder / name)


def has_processor(folder: str) -> bool:
    return any(Path(folder, name).is_file() for name in FILES)


def _size(inputs: Inputs) -> int:
    return sum(value.nbytes for value in inputs.values() if isinstance(value, Tensor))
