"""Checkpoints that read images too. They load whole, and only their language model trains."""

import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)
from transformers.utils import cached_file

PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def is_image_text(config: Any) -> bool:
    return config.get_text_config() is not config and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def model_class(config: Any, whole: bool = True) -> Any:
    """The class that loads this config. Unless `whole`, it prefers a causal class, which may have no vision tower."""
    takes_whole = is_image_text(config) and (whole or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING)
    return AutoModelForImageTextToText if takes_whole else AutoModelForCausalLM


def decoder_of(model: Any) -> Any:
    """The language model, without its output layer."""
    return model.get_decoder() if is_image_text(model.config) else model.base_model


def text_weights(model: Any) -> set[nn.Parameter]:
    if not is_image_text(model.config):
        return set(model.parameters())
    return {*decoder_of(model).parameters(), *model.get_output_embeddings().parameters()}


def freeze_vision(model: Any) -> None:
    for weight in set(model.parameters()) - text_weights(model):
        weight.requires_grad_(False)


def vision_pattern(model: Any) -> str | None:
    """A regular expression for the names of all modules outside the language model."""
    if not is_image_text(model.config):
        return None
    text = (decoder_of(model), model.get_output_embeddings())
    return f"(?!{'|'.join(re.escape(name) for name, module in model.named_modules() if module in text)}).*"


def copy_processor(home: str, folder: Path) -> None:
    """Copy the image processor's files, without which vLLM does not load an image-text model."""
    for name in PROCESSOR_FILES:
        with suppress(OSError):
            shutil.copyfile(cached_file(home, name) or name, folder / name)
