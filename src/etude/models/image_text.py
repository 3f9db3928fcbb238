"""The parts of a checkpoint that reads images too: its language model, and its vision tower with the projector."""

import re
from typing import Any

from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)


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


def vision_weights(model: Any) -> list[nn.Parameter]:
    text = text_weights(model)
    return [weight for weight in model.parameters() if weight not in text]


def attends_within_images(config: Any) -> bool:
    """Whether an image's tokens attend to all of that image, and not only to those before them."""
    return bool(config.model_type == "gemma3")


def freeze_vision(model: Any) -> None:
    for weight in vision_weights(model):
        weight.requires_grad_(False)


def vision_pattern(model: Any) -> str | None:
    """A regular expression for the names of all modules outside the language model."""
    if not is_image_text(model.config):
        return None
    text = (decoder_of(model), model.get_output_embeddings())
    return f"(?!{'|'.join(re.escape(name) for name, module in model.named_modules() if module in text)}).*"
