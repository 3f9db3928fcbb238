"""A fused model's layers as the kernels in c/ read them, and the forward pass through them."""

import ctypes
from ctypes import c_float, c_int64, c_void_p
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from etude.engines import kernels
from etude.engines.fused import FusedStack, Projection, may_fuse
from etude.engines.saved_states import NodeStates
from etude.models.packing import Indices

# More tokens in one pass are no faster, and their values leave the processor's cache.
PASS_TOKENS = 384
ROTARY_BLOCK = 512


class _Projection(ctypes.Structure):
    _fields_ = [(name, c_void_p) for name in ("weight", "bias", "down", "up")] + [("sizes", c_int64 * 3)]


class _Attention(ctypes.Structure):
    _fields_ = [("held", c_void_p * 2), ("sizes", c_int64 * 5), ("scale", c_float)]


class _Layer(ctypes.Structure):
    _fields_ = [
        ("projections", _Projection * 4),
        ("norms", c_void_p * 4),
        ("attention", _Attention),
        ("kept", c_int64 * 5),
        ("epsilon", c_float),
    ]


class Tree(ctypes.Structure):
    _fields_ = [("nodes", c_void_p * 3), ("rows", c_int64), ("rotary", c_void_p * 2), ("span", c_int64)]


def addresses(*tensors: Tensor | None) -> tuple[int | None, ...]:
    return tuple(None if tensor is None else tensor.data_ptr() for tensor in tensors)


def _describe(projection: Projection) -> _Projection:
    down, up = projection.factors or (None, None)
    sizes = *projection.weight.shape, 0 if down is None else len(down)
    return _Projection(*addresses(projection.weight, projection.bias, down, up), sizes)


def can_compile(model: Any, device: torch.device, dtype: torch.dtype) -> bool:
    """The model may be on the meta device."""
    if device.type != "cpu" or dtype != torch.float32 or not may_fuse(model):
        return False
    widths = model.base_model.layers[0].self_attn.head_dim, model.config.hidden_size, model.config.intermediate_size
    return all(width % kernels.LANES == 0 for width in widths) and kernels.library() is not None


class CompiledStack:
    def __init__(self, fused: FusedStack) -> None:
        self.fused, config = fused, fused.config
        first, (qkv, out, gate_up, _) = fused.layers[0]
        self.heads, self.key_heads = config.num_attention_heads, config.num_key_value_heads
        self.dim, self.width = first.self_attn.head_dim, qkv.weight.shape[1]
        # A token's record has these for each layer in turn, as `Offsets` in c/forward.h names them.
        self._kept = [self.width, len(qkv.weight), out.weight.shape[1], self.width, len(gate_up.weight)]
        self.record_width = sum(self._kept) * len(fused.layers)
        self._cosines = self._sines = torch.empty(0, self.dim)
        self._scratch = torch.empty(0)
        self.layers = (_Layer * len(fused.layers))()
        self.bind()

    def norms(self, index: int) -> list[Tensor | None]:
        """A layer's norms' weights: before attention, after it, and of query and key heads."""
        layer = self.fused.layers[index][0]
        of_heads = [getattr(layer.self_attn, name, None) for name in ("q_norm", "k_norm")]
        return [norm and norm.weight for norm in (layer.input_layernorm, layer.post_attention_layernorm, *of_heads)]

    def bind(self) -> None:
        """Point the kernels at the weights, wherever they are now."""
        for index, (layer, projections) in enumerate(self.fused.layers):
            sizes = 0, self.heads, self.key_heads, self.dim, self.fused.window(layer.self_attn) or 1 << 30
            self.layers[index] = _Layer(
                tuple(map(_describe, projections)),
                addresses(*self.norms(index)),
                _Attention((None, None), sizes, layer.self_attn.scaling),
                tuple(accumulate(self._kept[:-1], initial=index * sum(self._kept))),
                layer.input_layernorm.variance_epsilon,
            )
        ranks = [len(p.factors[0]) for _, projections in self.fused.layers for p in projections if p.factors]
        self._buffers = torch.empty(3, PASS_TOKENS, max(*self._kept, *ranks)).unbind()

    def states(self, capacity: int) -> NodeStates:
        return NodeStates(capacity, len(self.layers), self.key_heads, self.dim, self.width)

    def tree(self, states: NodeStates, nodes: NDArray[np.int32]) -> tuple[Tree, Tensor]:
        """The nodes as attention reads them, and its scratch memory. Both are good until the next call."""
        longest = int(states.positions[nodes].max()) + 1
        while (known := self._sines.shape[0]) < longest:  # In fixed blocks, so that a position always rounds alike.
            cosines, sines = self.fused.base.rotary_emb(self._sines, torch.arange(known, known + ROTARY_BLOCK)[None])
            self._cosines, self._sines = torch.cat([self._cosines, cosines[0]]), torch.cat([self._sines, sines[0]])
        span = min(int(nodes.max()) + 1, longest * (kernels.WIDE * self.key_heads // self.heads + 2)) + kernels.SPARE
        needed = torch.get_num_threads() * kernels.WIDE * (3 * span + 2 * self.dim)
        if self._scratch.numel() < needed:
            self._scratch = torch.empty(2 * needed)
        arrays = tuple(array.ctypes.data for array in (states.parents, states.positions, nodes))
        return Tree(arrays, len(nodes), addresses(self._cosines, self._sines), span), self._scratch

    def run(self, states: NodeStates, nodes: Indices, embedded: Tensor, records: Indices) -> None:
        """Fill these nodes' states, given their ancestors'. `records` has where to keep each one's record, or 0."""
        for start in range(0, len(nodes), PASS_TOKENS):
            part = slice(start, start + PASS_TOKENS)
            hidden, own = embedded[part].clone(), nodes[part].astype(np.int32)
            tree, scratch = self.tree(states, own)
            kernels.library().forward(
                self.layers,
                len(self.layers),
                ctypes.byref(tree),
                states.held.data_ptr(),
                states.capacity,
                hidden.data_ptr(),
                records[part].ctypes.data,
                *addresses(*self._buffers, scratch),
                torch.get_num_threads(),
            )
            states.hidden.numpy()[own] = hidden.numpy()
