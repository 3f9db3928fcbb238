"""Checks that vLLM would compute an adapter as peft does."""

import math
from typing import Any

from etude.models.image_text import vision_weights

# vLLM either refuses these or leaves them out, and a new adapter changes nothing that a check could measure.
EXTRAS = ("use_dora", "modules_to_save", "trainable_token_indices", "lora_bias")


def why_unservable(model: Any) -> str | None:
    if not (config := getattr(model, "active_peft_config", None)):
        return None
    if config.peft_type != "LORA":
        return f"vLLM takes only LoRA adapters, and this is a {type(config).__name__}"
    if extras := [name for name in EXTRAS if getattr(config, name)] + ["bias"] * (config.bias != "none"):
        return f"vLLM does not take an adapter with {extras[0]}"
    usual = config.lora_alpha / config.r ** (0.5 if config.use_rslora else 1)
    for name, layer in model.named_modules():
        if hasattr(layer, "lora_A") and not math.isclose(layer.scaling.get(model.active_adapter, usual), usual):
            return f"vLLM scales all of an adapter's layers by {usual:g}, and {name} has a scale of its own"
    return None


def adapts_vision(model: Any) -> bool:
    """Whether an adapter has layers in the vision tower or its projector, which vLLM would leave out."""
    if not getattr(model, "active_peft_config", None):
        return False
    tower = set(vision_weights(model.get_base_model()))
    return any("lora_" in name and weight in tower for name, weight in model.named_parameters())
