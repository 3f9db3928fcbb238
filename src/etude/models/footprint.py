"""How much memory a model takes for its weights and for each token. The model may be on the meta device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from etude.models.image_text import decoder_of, text_weights


@dataclass(frozen=True)
class Weights:
    """Counts of weights."""

    total: int
    trained: int
    linear: int
    """The weights that quantisation shrinks: not embeddings, the output layer or fused experts."""


@dataclass(frozen=True)
class Footprint:
    """A model's sizes, as counts of values of whatever type."""

    vocabulary: int
    width: int
    layers: int
    cached: int
    """A token's keys and values, in all layers."""
    state: int
    """A sequence's recurrent state, in all layers."""
    saved: int
    """The activations that autograd saves for a token, in all layers."""
    heads_per_key: int
    saved_compiled: int = 0
    """The activations that the compiled kernels save instead, if the model is shaped as Llama or Gemma 3 is."""


@dataclass(frozen=True)
class ImageSizes:
    """The sizes of a job's images, as far as its rows show them."""

    tokens: int = 0
    """The tokens of all the distinct images."""
    pixel_values: int = 0
    """The values that the processor makes of the largest."""


def tower_values(model: Any, sizes: ImageSizes, trains: bool) -> int:
    """The values that a vision tower holds for one image: a layer's activations, or all layers' if it `trains`."""
    if not sizes.pixel_values:
        return 0
    config = model.config.vision_config
    width = _size(config, "embed_dim") or _size(config, "hidden_size")
    patch = 3 * _size(config, "patch_size") ** 2 * (_size(config, "temporal_patch_size") or 1)
    layers = (_size(config, "num_hidden_layers") or _size(config, "depth")) if trains else 1
    per_layer = 8 * width + 2 * (_size(config, "intermediate_size") or 4 * width)
    return sizes.pixel_values // max(1, patch) * per_layer * layers + 4 * sizes.pixel_values


def feature_values(model: Any, sizes: ImageSizes) -> int:
    """The values that the vision tower gives for all the images."""
    deep = getattr(getattr(model.config, "vision_config", None), "deepstack_visual_indexes", None) or ()
    return int(sizes.tokens * model.get_input_embeddings().weight.shape[1] * (1 + len(deep)))


def count_weights(
    model: Any, lora_rank: int = 0, lora_targets: Sequence[str] = (), with_tower: bool = False
) -> Weights:
    """Count the model's weights. With `lora_rank`, count as if it had been given such an adapter.

    A vision tower's count as trained only `with_tower`.
    """
    text, head = set(model.parameters()) if with_tower else text_weights(model), model.get_output_embeddings()
    linears = [m.weight for m in model.modules() if isinstance(m, nn.Linear) and m is not head]
    total, linear = sum(map(_count, model.parameters())), sum(map(_count, linears))
    if not lora_rank:
        return Weights(total, sum(weight.numel() for weight in text if weight.requires_grad), linear)
    adapted = 0
    for name, weight in model.named_parameters():
        owner = name.removesuffix(".weight")
        is_named = any(f".{owner}".endswith(f".{target}") for target in lora_targets)
        is_layer = weight.ndim in (2, 3) and not any(
            part in name for part in ("embed", "lm_head", "conv1d", "wte", "wpe")
        )
        if weight in text and (is_named if lora_targets else is_layer):
            *experts, rows, columns = getattr(getattr(weight, "quant_state", None), "shape", weight.shape)
            fused = 2 if experts and "gate_up" in name else 1
            adapted += lora_rank * fused * (rows + columns) * (experts[0] if experts else 1)
    return Weights(total + adapted, adapted, linear)


def _count(weight: Any) -> int:
    """The number of values in a weight. bitsandbytes packs two in a byte, and keeps their shape beside them."""
    return int(getattr(getattr(weight, "quant_state", None), "shape", weight.shape).numel())


def footprint(model: Any) -> Footprint:
    config = model.config.get_text_config()
    vocabulary, width = model.get_input_embeddings().weight.shape
    layers = _size(config, "num_hidden_layers") or 1
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * layers
    per_layer = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config] * len(kinds)
    cached = state = saved = saved_compiled = 0
    heads_per_key = 1
    for kind, layer in zip(kinds, per_layer, strict=False):
        saved += 6 * width + _feed_forward(layer, width)
        if kind == "linear_attention" and (value_heads := _size(layer, "linear_num_value_heads")):
            key_dim, value_dim = layer.linear_key_head_dim, layer.linear_value_head_dim
            state += value_heads * key_dim * value_dim
            # The chunked delta rule keeps many copies of a token's keys and values.
            saved += value_heads * (17 * key_dim + 17 * value_dim)
        else:
            heads = _size(layer, "num_attention_heads") or 1
            key_heads, dim = _size(layer, "num_key_value_heads") or heads, _size(layer, "head_dim") or width // heads
            heads_per_key = heads // key_heads
            cached += 2 * key_heads * dim
            saved += 3 * heads * dim
            saved_compiled += 2 * (width + (heads + key_heads) * dim + _size(layer, "intermediate_size"))
    # Norms of single heads keep their inputs too, and a copy.
    head_norms = (name for name, _ in decoder_of(model).named_modules() if name.endswith("self_attn.q_norm"))
    saved += (heads_per_key + 1) * cached * any(head_norms)
    saved_compiled += 2 * width * layers * (config.model_type == "gemma3_text")  # The inputs of its two further norms.
    return Footprint(vocabulary, width, layers, cached, state, saved, heads_per_key, saved_compiled)


def _feed_forward(config: Any, width: int) -> int:
    inner = _size(config, "intermediate_size") or 4 * width
    if not (active := _size(config, "num_experts_per_tok")):
        return 4 * inner
    shared = _size(config, "shared_expert_intermediate_size")
    return active * (4 * (_size(config, "moe_intermediate_size") or inner) + 2 * width) + 4 * shared


def _size(config: Any, name: str) -> int:
    value = getattr(config, name, None)
    return value if isinstance(value, int) else 0
