"""AdamW, from torch or from bitsandbytes, and its moments as part of a checkpoint, keyed by the weights' names."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import AdamW, Optimizer

from etude.types import State

# bitsandbytes' names for the two moments, and for the scales of their blocks in 8 bits.
THEIR_NAMES = {"exp_avg": "state1", "exp_avg_sq": "state2", "absmax1": "absmax1", "absmax2": "absmax2"}
MOMENTS = {"exp_avg": ("absmax1", True), "exp_avg_sq": ("absmax2", False)}
"""For each moment, the name of its scales and whether it has a sign."""
BLOCK = 256


def adamw(kind: str, groups: list[dict[str, Any]], embeddings: Collection[Tensor], **options: Any) -> Optimizer:
    """The optimiser that `optim.use` names. As in transformers, `embeddings` keep 32 bits, for stability."""
    if kind == "adamw":
        return AdamW(groups, fused=True, **options)
    from bitsandbytes.optim.adamw import AdamW as Theirs

    class PerWeight(Theirs):
        def get_config(self, gindex: int, pindex: int, group: dict[str, Any]) -> Any:
            is_embedding = any(group["params"][pindex] is weight for weight in embeddings)
            return super().get_config(gindex, pindex, group) | ({"optim_bits": 32} if is_embedding else {})

    pages = "paged" in kind and any(weight.is_cuda for group in groups for weight in group["params"])
    return PerWeight(groups, optim_bits=8 if "8bit" in kind else 32, is_paged=pages, **options)


def _state_of(adam: Optimizer, weight: Tensor) -> State:
    """A weight's entry in the optimiser's state, under torch's names."""
    own = adam.state.get(weight, {})
    if isinstance(adam, AdamW) or not own:
        return dict(own)
    return {ours: own[name] for ours, name in THEIR_NAMES.items() if name in own} | {"step": torch.tensor(own["step"])}


def _in_fp32(state: State, device: torch.device) -> State:
    plain = {"step": state["step"].float()}
    for kind, (scales, signed) in MOMENTS.items():
        plain[kind] = state[kind].to(device)
        if scales in state:
            from bitsandbytes import functional

            code, absmax = functional.create_dynamic_map(signed).to(device), state[scales].to(device)
            plain[kind] = functional.dequantize_blockwise(plain[kind], absmax=absmax, code=code, blocksize=BLOCK)
    return plain


def moments_of(adam: Optimizer, weight: Tensor) -> State:
    """A weight's `step`, `exp_avg` and `exp_avg_sq` in fp32, or nothing before its first step."""
    return (state := _state_of(adam, weight)) and _in_fp32(state, weight.device)


def drop_momentum(adam: Optimizer) -> None:
    for weight in adam.state:
        state = _state_of(adam, weight)
        state["absmax1" if "absmax1" in state else "exp_avg"].zero_()


def moments(adam: Optimizer, weights: Mapping[str, Tensor], prefix: str = "") -> State:
    return {
        f"{prefix}{kind}/{name}": tensor
        for name, weight in weights.items()
        for kind, tensor in _state_of(adam, weight).items()
    }


def restore_moments(adam: Optimizer, weights: Mapping[str, Tensor], state: State, prefix: str = "") -> None:
    """Load the result of `moments`. Moments that were saved in 8 bits may be restored in 32, and the reverse."""
    for name, weight in weights.items():
        saved = {kind: state[key] for kind in ("step", *THEIR_NAMES) if (key := f"{prefix}{kind}/{name}") in state}
        if saved and isinstance(adam, AdamW):
            plain = _in_fp32(saved, weight.device)
            adam.state[weight] = {kind: value.to(weight.device, copy=True) for kind, value in plain.items()}
        elif saved:
            _restore_in_bitsandbytes(adam, weight, saved)


def _restore_in_bitsandbytes(adam: Any, weight: Tensor, saved: State) -> None:
    """Copy a weight's saved moments into the optimiser's own buffers, which may be paged."""
    from bitsandbytes import functional

    for gindex, group in enumerate(adam.param_groups):
        for pindex, member in enumerate(group["params"]):
            if member is weight and not adam.state.get(weight):
                adam.init_state(group, weight, gindex, pindex)
    own = adam.state[weight]
    if "absmax1" not in own:
        saved = _in_fp32(saved, weight.device)
    elif "absmax1" not in saved:
        for kind, (scales, signed) in MOMENTS.items():
            code = functional.create_dynamic_map(signed).to(weight.device)
            saved[kind], blocks = functional.quantize_blockwise(saved[kind].to(weight.device), code, blocksize=BLOCK)
            saved[scales] = blocks.absmax
    own["step"] = int(saved.pop("step"))
    for kind, value in saved.items():
        own[THEIR_NAMES[kind]].copy_(value)
