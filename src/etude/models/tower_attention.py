"""A vision tower's attention on a CPU that multiplies in bf16.

There torch's fused kernel is no faster in bf16 than in fp32, and takes half of a tower's time. Two plain products for
each head take less than half as long. They round as transformers' `eager` attention does.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

# With fewer patches the fused kernel is as fast. With more queries at once, their scores leave the processor's cache.
LEAST_PATCHES, QUERIES = 256, 1024


def tower_attention(like: Tensor) -> AbstractContextManager[Any]:
    """Within it, a model whose weights are `like` this one attends in the faster way. It gives no gradients."""
    gains = torch.cpu._is_avx512_bf16_supported() and not torch.cpu._is_amx_tile_supported()
    return ByHead() if gains and like.is_cpu and like.dtype == torch.bfloat16 else nullcontext()


class ByHead(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        if func is scaled_dot_product_attention and len(args) == 3 and args[0].shape[-2] >= LEAST_PATCHES:
            is_plain = options.get("attn_mask") is None and not (options.get("is_causal") or options.get("dropout_p"))
            if is_plain and args[0].ndim == 4 and args[0].shape[:2] == args[1].shape[:2]:
                return _by_head(args[0], args[1], args[2], options.get("scale"))
        return func(*args, **options)


def _by_head(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    mixed, nothing = query.new_empty(*query.shape[:-1], value.shape[-1]), query.new_zeros(())
    alpha = scale or query.shape[-1] ** -0.5
    heads = (part.contiguous().flatten(0, 1) for part in (query, key.mT, value, mixed))
    for queries, keys, values, outputs in zip(*heads, strict=True):
        for some, into in zip(queries.split(QUERIES), outputs.split(QUERIES), strict=True):
            torch.mm(torch.addmm(nothing, some, keys, beta=0, alpha=alpha).softmax(-1), values, out=into)
    return mixed
