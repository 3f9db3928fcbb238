"""Runs a `transformers` model on a flat row of tokens, with attention left to a layout of ours."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from etude.models.customisation import has_stock_forward, using_forwards
from etude.models.hardware import has_flash
from etude.models.image_inputs import ImageInputs
from etude.models.image_text import decoder_of
from etude.models.recurrence import DELTA_LAYERS, DeltaInputs, delta_layer, has_state

IMPLEMENTATION = "etude"
# Arguments that change what attention computes, and that no layout implements.
UNSUPPORTED = ("softcap", "s_aux", "sinks", "position_bias", "alibi", "head_mask", "indices")
FUSED_NORM_DEVICE = "cuda"


class Layout(Protocol):
    """The tokens of one forward pass: what each is, where it stands, and which others it attends to."""

    tokens: Tensor
    positions: Tensor
    rotary_positions: Tensor
    """They differ from `positions` only in and after an image under M-RoPE, where they may be [3, tokens]."""
    images: ImageInputs | None

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        """One layer's causal attention. The tensors in and out are [tokens, heads, dim]."""

    def convolve(self, layer: int, inputs: Tensor, weights_kc: Tensor) -> Tensor:
        """For a hybrid model: each channel's sum over a token and those just before. The last weight is its own."""

    def recur(self, layer: int, delta: DeltaInputs, rule: Callable[..., Any]) -> Tensor:
        """For a hybrid model: what each token reads from its sequence's state. `rule` runs whole sequences."""


def rms_norm(module: Any, states: Tensor) -> Tensor:
    return nn.functional.rms_norm(states, states.shape[-1:], module.weight, module.variance_epsilon)


def offset_rms_norm(module: Any, states: Tensor) -> Tensor:
    """A norm that scales by one plus its weight. That sum is not formed, since 16 bits would round the weight away."""
    normed = nn.functional.rms_norm(states, states.shape[-1:], None, module.eps)
    return torch.addcmul(normed, normed, module.weight)


def gated_rms_norm(module: Any, states: Tensor, gate: Tensor) -> Tensor:
    return rms_norm(module, states) * nn.functional.silu(gate)


# By class, the norms that transformers computes in many passes over memory, where CUDA needs one to three.
FUSED_NORMS: dict[str, Callable[..., Tensor]] = {
    **{f"{family}RMSNorm": rms_norm for family in ("Llama", "Mistral", "Qwen2", "Qwen3", "Phi3")},
    **{f"{family}RMSNorm": offset_rms_norm for family in ("Gemma3", "Qwen3_5")},
    "Qwen3_5RMSNormGated": gated_rms_norm,
}


@contextmanager
def our_attention(config: Any, root: nn.Module, fuse_norms: bool = False) -> Iterator[None]:
    """Within `root`, attention and recurrence are left to the layout, and norms may run as one operation."""
    config, forwards = config.get_text_config(), dict[str, Any]()
    if fuse_norms and next(root.parameters()).device.type == FUSED_NORM_DEVICE:
        forwards |= FUSED_NORMS
    if has_state(config):
        forwards |= dict.fromkeys(DELTA_LAYERS, delta_layer)
    modules = root.modules() if forwards else ()
    replaced = [module for module in modules if type(module).__name__ in forwards and has_stock_forward(module)]
    previous, config._attn_implementation = config._attn_implementation, IMPLEMENTATION
    try:
        with using_forwards({module: partial(forwards[type(module).__name__], module) for module in replaced}):
            yield
    finally:
        config._attn_implementation = previous


def hidden_states(model: Any, layout: Layout, fuse_norms: bool = False) -> Tensor:
    """The last hidden state of each of the layout's tokens."""
    with our_attention(model.config, model, fuse_norms):
        output = decoder_of(model)(**decoder_arguments(model, layout))
    hidden: Tensor = output[0][0]
    return hidden


def decoder_arguments(model: Any, layout: Layout) -> dict[str, Any]:
    """The arguments with which the language model runs a layout, within `our_attention`."""
    if layout.images:
        inputs = layout.images.decoder_arguments(model.get_input_embeddings()(layout.tokens))
    else:
        inputs = {"input_ids": layout.tokens[None]}
    return inputs | {"position_ids": layout.rotary_positions.unsqueeze(-2), "use_cache": False, "etude_layout": layout}


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    for name, option in [("a mask of its own", attention_mask), *((name, options.get(name)) for name in UNSUPPORTED)]:
        if option is not None:
            raise NotImplementedError(f"its attention uses {name}")
    output = options["etude_layout"].attend(
        module.layer_idx,
        *(states.squeeze(0).transpose(0, 1) for states in (query, key, value)),
        options.get("scaling") or query.shape[-1] ** -0.5,
        options.get("sliding_window"),
    )
    return output[None], None


AttentionInterface.register(IMPLEMENTATION, _attention)


def additive_mask(
    positions_bt: Tensor, horizons_bt: Tensor, key_count: int, window: int | None, dtype: torch.dtype
) -> Tensor:
    """A mask [rows, 1, queries, keys], for keys at positions 0, 1, 2 and so on. No query sees past its horizon."""
    keys = torch.arange(key_count, device=positions_bt.device)
    queries = positions_bt[:, None, :, None]
    hidden = keys > horizons_bt[:, None, :, None]
    if window is not None:
        hidden |= keys <= queries - window
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)


def fits_flash(query: Tensor, value: Tensor) -> bool:
    dim = query.shape[-1]
    # Some cards have no backward pass for the sizes between.
    is_supported = dim % 8 == 0 and (dim <= 192 or dim == 256)
    return has_flash(query.device, query.dtype) and dim == value.shape[-1] and is_supported


def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_starts: Tensor,
    key_starts: Tensor,
    longest: tuple[int, int],
    scale: float,
    window: int | None,
) -> Tensor:
    """Fused causal attention over ragged rows. A row's last query stands at its last key."""
    # The public wrapper of this operator changes its arguments between the torch versions we support.
    output: Tensor = torch.ops.aten._flash_attention_forward(
        query,
        key,
        value,
        query_starts,
        key_starts,
        *longest,
        0.0,
        True,
        False,
        scale=scale,
        window_size_left=None if window is None else window - 1,
        window_size_right=None if window is None else 0,
    )[0]
    return output
