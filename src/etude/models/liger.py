"""Liger's kernels for the update's elementwise work on a GPU, if the `liger` extra is installed.

Its output layers are not used: they wait for the device in every call, or need a compiler that the extra lacks.
"""

import os
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from etude.errors import brief
from etude.models.compatibility import disagree
from etude.models.customisation import is_customised, is_library_code, using_forwards

DEVICE = "cuda"
FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3", "Gemma3", "Qwen3_5")
# Liger's product of a gate and its input, by the class of the gate's activation.
GATES = {"SiLUActivation": "LigerSiLUMulFunction", "GELUTanh": "LigerGELUMulFunction"}
# These norms scale by one plus their weight, in fp32. torch fuses the other families' norms.
OFFSET_NORMS = ("Gemma3RMSNorm", "Qwen3_5RMSNorm")
ROTATE = "apply_rotary_pos_emb"

Fusing = Callable[[], AbstractContextManager[None]]


def _apply(kernel: str, *arguments: Any) -> Any:
    return getattr(import_module("liger_kernel.ops"), kernel).apply(*arguments)


def _mlp(module: Any, states: Tensor) -> Any:
    gate = GATES[type(module.act_fn).__name__]
    return module.down_proj(_apply(gate, module.gate_proj(states), module.up_proj(states)))


def _norm(module: Any, states: Tensor) -> Any:
    in_place = False  # The gradient that it is given is the residual stream's too.
    return _apply("LigerRMSNormFunction", states, module.weight, module.eps, 1.0, "gemma", in_place)


def _rotate(plain: Callable[..., Any], query: Tensor, *others: Any, **options: Any) -> Any:
    """Liger's rotary embedding, where it applies. The patch is to a whole family, so other models may come here too."""
    if query.device.type != DEVICE or options or len(others) != 3:
        return plain(query, *others, **options)
    return _apply("LigerRopeFunction", query, *others)


def fusing(model: nn.Module, device: torch.device, dtype: torch.dtype) -> Fusing:
    """A function that makes contexts in which the model runs on Liger's kernels, where it can."""
    if device.type != DEVICE or os.environ.get("ETUDE_NO_KERNEL") or not _works(device, dtype):
        return nullcontext
    forwards, families = dict[nn.Module, Callable[..., Any]](), set[Any]()
    module: Any
    for module in model.modules():
        name = type(module).__name__
        is_mlp, attends = (name in [family + part for family in FAMILIES] for part in ("MLP", "Attention"))
        # The kernels write over the projections' outputs, which a user's code may have kept.
        if (is_mlp or attends or name in OFFSET_NORMS) and any(map(_is_users, module.modules())):
            return nullcontext
        if name in OFFSET_NORMS or (is_mlp and type(module.act_fn).__name__ in GATES):
            forwards[module] = partial(_mlp if is_mlp else _norm, module)
        elif attends and is_library_code(getattr(family := sys.modules[type(module).__module__], ROTATE)):
            families.add(family)
    return partial(_using, forwards, {family: getattr(family, ROTATE) for family in families})


def _is_users(module: nn.Module) -> bool:
    is_quantised = type(module).__module__.startswith("bitsandbytes.")
    return bool(module._forward_hooks) if is_quantised else is_customised(module)


@contextmanager
def _using(forwards: Mapping[nn.Module, Callable[..., Any]], rotations: Mapping[Any, Any]) -> Iterator[None]:
    with using_forwards(forwards), ExitStack() as stack:
        for family, plain in rotations.items():
            stack.callback(setattr, family, ROTATE, getattr(family, ROTATE))
            setattr(family, ROTATE, partial(_rotate, plain))
        yield


@cache
def _works(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether Liger is there and agrees with torch. Another package may have brought it, in any version."""
    if not find_spec("liger_kernel"):
        return False
    try:
        if not any(disagree(*pair, dtype) for pair in _probe(device, dtype)):
            return True
        problem = "its results differ from torch's"
    except Exception as error:  # Triton compiles for this GPU at the first call, and fails in many ways.
        problem = brief(error)
    warnings.warn(f"The update goes without Liger's kernels, which do not work here ({problem}).", stacklevel=1)
    return False


@torch.enable_grad()
def _probe(device: torch.device, dtype: torch.dtype) -> Iterator[tuple[Tensor, Tensor]]:
    """Each kernel's results and gradients on a few tokens, beside those of plain code."""
    from transformers.models.phi3.modeling_phi3 import apply_rotary_pos_emb

    first, second, upstream = torch.randn(3, 1, 2, 5, 32, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    angles = first[0, :1, :, :8].repeat(1, 1, 2)  # Half of each head turns.
    turn, norm = (angles.cos(), angles.sin()), partial(nn.functional.rms_norm, normalized_shape=[32], eps=1e-6)
    pairs: list[tuple[Callable[..., Any], Callable[..., Any]]] = [
        (partial(_apply, GATES["SiLUActivation"]), lambda a, b: nn.functional.silu(a) * b),
        (partial(_apply, GATES["GELUTanh"]), lambda a, b: nn.functional.gelu(a, approximate="tanh") * b),
        (
            lambda a, b: _apply("LigerRMSNormFunction", a, b[0, 0, 0], 1e-6, 1.0, "gemma", False),
            lambda a, b: norm(a) * (1 + b[0, 0, 0]),
        ),
        (
            lambda a, b: torch.mul(*_apply("LigerRopeFunction", a, b, *turn)),
            lambda a, b: torch.mul(*apply_rotary_pos_emb(a, b, *turn)),
        ),
    ]
    for pair in pairs:
        results = []
        for function in pair:
            inputs = [tensor.clone().requires_grad_() for tensor in (first, second)]
            output = function(*(tensor.clone() for tensor in inputs))
            results.append([output.detach(), *torch.autograd.grad(output, inputs, upstream.clone())])
        yield from zip(*results, strict=True)
