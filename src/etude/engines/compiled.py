"""A fused model's decoding step as one call into kernels.c. In a small model, torch's overhead is most of a step."""

import ctypes
from ctypes import c_float, c_int64, c_void_p
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from etude.engines import kernels
from etude.engines.cache import Cache, Decode
from etude.engines.fused import FusedStack, Projection
from etude.models.attention import rms_norm


class _Projection(ctypes.Structure):
    _fields_ = [(name, c_void_p) for name in ("weight", "bias", "down", "up")] + [("sizes", c_int64 * 3)]


class _Layer(ctypes.Structure):
    _fields_ = [
        ("projections", _Projection * 4),
        ("tensors", c_void_p * 6),
        ("sizes", c_int64 * 5),
        ("scale", c_float),
        ("epsilon", c_float),
    ]


Bound = tuple[ctypes.Array[_Layer], Tensor, Tensor, Tensor]
"""The layers as the kernel reads them, the rotary cosines and sines, and scratch memory."""


def _addresses(*tensors: Tensor | None) -> tuple[int | None, ...]:
    return tuple(None if tensor is None else tensor.data_ptr() for tensor in tensors)


def _describe(projection: Projection) -> _Projection:
    down, up = projection.factors or (None, None)
    sizes = *projection.weight.shape, 0 if down is None else len(down)
    return _Projection(*_addresses(projection.weight, projection.bias, down, up), sizes)


class CompiledStack:
    def __init__(self, fused: FusedStack) -> None:
        self._fused = fused
        # A cache lasts for one call to the engine, and no weight moves meanwhile.
        self._bound: WeakKeyDictionary[Cache, Bound] = WeakKeyDictionary()

    @staticmethod
    def fits(fused: FusedStack) -> bool:
        projections = [projection for _, four in fused.layers for projection in four]
        widths = [fused.layers[0][0].self_attn.head_dim, *(size for p in projections for size in p.weight.shape)]
        return (
            all(weight.is_cpu and weight.dtype == torch.float32 for weight in fused.base.parameters())
            and all(width % kernels.LANES == 0 for width in widths)
            and all(not p.factors or len(p.factors[0]) >= kernels.TILE for p in projections)
            and kernels.library() is not None
        )

    def __call__(self, layout: Decode) -> Tensor:
        assert layout.rows_3b is not None
        base, cache = self._fused.base, layout.cache
        hidden = base.embed_tokens(layout.tokens)
        if cache not in self._bound:
            self._bound[cache] = self._bind(cache, hidden)
        layers, cos, sin, scratch = self._bound[cache]
        tensors = _addresses(hidden, cos, sin, *layout.rows_3b.unbind())
        spare = scratch.data_ptr(), scratch.shape[1]
        kernels.library().decode(layers, len(layers), *tensors, len(hidden), *spare, torch.get_num_threads())
        return rms_norm(base.norm, hidden)

    def _bind(self, cache: Cache, like: Tensor) -> Bound:
        fused, config = self._fused, self._fused.config
        layers = (_Layer * len(fused.layers))()
        for index, (layer, projections) in enumerate(fused.layers):
            attention = layer.self_attn
            shape = like.new_empty(0, config.num_key_value_heads, attention.head_dim)
            norms = [layer.input_layernorm, layer.post_attention_layernorm]
            norms += [attention.q_norm, attention.k_norm] if config.model_type == "qwen3" else [None, None]
            layers[index] = _Layer(
                tuple(map(_describe, projections)),
                _addresses(*(norm and norm.weight for norm in norms), *cache.layer(index, shape, shape)),
                (config.num_attention_heads, *shape.shape[1:], cache.length, fused.window(attention) or cache.length),
                attention.scaling,
                layer.input_layernorm.variance_epsilon,
            )
        cos, sin = (part.contiguous() for part in fused.base.rotary_emb(like, torch.arange(cache.length)[None]))
        widest = max(max(projection.sizes) for layer in layers for projection in layer.projections)
        stride = max((cache.slots + kernels.PANEL) * widest, torch.get_num_threads() * (cache.length + kernels.LANES))
        return layers, cos, sin, like.new_empty(5, stride)
