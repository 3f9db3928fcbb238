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
from etude.engines.compiled.buffers import NodeStates
from etude.engines.fused import FusedStack, Projection, may_fuse
from etude.models.image_text import decoder_of
from etude.models.packing import Indices

# More tokens in one pass are no faster, and their values leave the processor's cache.
PASS_TOKENS = 384
ROTARY_BLOCK = 512


class _Projection(ctypes.Structure):
    _fields_ = [(name, c_void_p) for name in ("weight", "down", "up", "bias")] + [("sizes", c_int64 * 3)]


class _Attention(ctypes.Structure):
    _fields_ = [("kv", c_void_p * 2), ("sizes", c_int64 * 5), ("scale", c_float)]


class _Layer(ctypes.Structure):
    _fields_ = [
        ("projections", _Projection * 4),
        ("norms", c_void_p * 6),
        ("attention", _Attention),
        ("offsets", c_int64 * 7),
        ("kind", c_int64),
        ("is_gelu", c_int64),
        ("epsilon", c_float),
    ]


class _Tree(ctypes.Structure):
    _fields_ = [("nodes", c_void_p * 3), ("rows", c_int64), ("angles", c_void_p), ("kinds_and_span", c_int64 * 2)]


def addresses(*tensors: Tensor | None) -> tuple[int | None, ...]:
    return tuple(None if tensor is None else tensor.data_ptr() for tensor in tensors)


def _describe(projection: Projection, bias: Tensor | None) -> _Projection:
    down, up = projection.factors or (None, None)
    sizes = *projection.weight.shape, 0 if down is None else len(down)
    return _Projection(*addresses(projection.weight, down, up, bias), sizes)


def can_compile(model: Any, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the kernels can run this model, which may be on the meta device."""
    if device.type != "cpu" or not may_fuse(model):
        return False
    config = model.config.get_text_config()
    widths = decoder_of(model).layers[0].self_attn.head_dim, config.hidden_size, config.intermediate_size
    return all(width % kernels.LANES == 0 for width in widths) and kernels.serves(dtype)


class CompiledStack:
    """A fused model's layers, described in the structures of c/forward.h."""

    def __init__(self, fused: FusedStack) -> None:
        self.fused, config = fused, fused.config
        first, (qkv, out, gate_up, _) = fused.layers[0]
        self.heads, self.key_heads = config.num_attention_heads, config.num_key_value_heads
        self.dim, self.width = first.self_attn.head_dim, qkv.weight.shape[1]
        # The sizes of what a token saves in each layer, in the order of `Offsets` in c/forward.h.
        self._saved_sizes = [self.width, len(qkv.weight), out.weight.shape[1], self.width, len(gate_up.weight)]
        self._saved_sizes += [self.width * fused.is_gemma] * 2
        self.dtype, self.library = qkv.weight.dtype, kernels.library(qkv.weight.dtype)
        self.saved_width = sum(self._saved_sizes) * len(fused.layers) * self.dtype.itemsize // 4
        """The size of a token's saved activations, in fp32 values. They themselves have the weights' type."""
        self._angles = torch.empty(0, len(fused.kinds), 2, self.dim)
        self._scratch = torch.empty(0)
        self.layers = (_Layer * len(fused.layers))()
        self.bind()

    def norms(self, index: int) -> list[Tensor | None]:
        """The weights of a layer's norms, in the order of `FusedStack.norms`."""
        return [norm and norm.weight for norm in self.fused.norms(self.fused.layers[index][0])]

    @torch.no_grad()
    def bind(self) -> None:
        """Point the kernels at the weights, wherever they are now. They read norms and biases from fp32 copies."""
        self._copies: list[Tensor | None] = []
        for index, (layer, projections) in enumerate(self.fused.layers):
            scales = [norm and self.fused.scale(norm) for norm in self.fused.norms(layer)]
            biases = [None if each.bias is None else each.bias.float() for each in projections]
            self._copies += [*scales, *biases]
            sizes = 0, self.heads, self.key_heads, self.dim, self.fused.window(layer.self_attn) or 1 << 30
            self.layers[index] = _Layer(
                tuple(map(_describe, projections, biases)),
                addresses(*scales),
                _Attention((None, None), sizes, layer.self_attn.scaling),
                tuple(accumulate(self._saved_sizes[:-1], initial=index * sum(self._saved_sizes))),
                self.fused.kind(layer.self_attn),
                self.fused.is_gemma,
                self.fused.epsilon(layer.input_layernorm),
            )
        ranks = [len(p.factors[0]) for _, projections in self.fused.layers for p in projections if p.factors]
        self._buffers = torch.empty(4, PASS_TOKENS, max(*self._saved_sizes, *ranks) + kernels.LANES).unbind()

    def states(self, capacity: int) -> NodeStates:
        return NodeStates(capacity, len(self.layers), self.key_heads, self.dim, self.width)

    def tree(self, states: NodeStates, nodes: NDArray[np.int32]) -> tuple[_Tree, Tensor]:
        """The nodes as attention reads them, and its scratch memory. Both are valid until the next call."""
        longest = int(states.positions[nodes].max()) + 1
        while (known := self._angles.shape[0]) < longest:  # In fixed blocks, so that a position always rounds alike.
            kinds = self.fused.angles(self._angles, torch.arange(known, known + ROTARY_BLOCK))
            block = torch.stack([torch.cat(pair) for pair in kinds]).permute(2, 0, 1, 3)
            self._angles = torch.cat([self._angles, block]).contiguous()
        span = min(int(nodes.max()) + 1, longest * (kernels.WIDE * self.key_heads // self.heads + 2)) + kernels.SPARE
        needed = torch.get_num_threads() * kernels.WIDE * (3 * span + 2 * self.dim)
        if self._scratch.numel() < needed:
            self._scratch = torch.empty(2 * needed)
        arrays = tuple(array.ctypes.data for array in (states.parents, states.positions, nodes))
        return _Tree(arrays, len(nodes), self._angles.data_ptr(), (len(self.fused.kinds), span)), self._scratch

    def normalise(self, hidden: Tensor) -> Tensor:
        """Apply the final norm, which turns the last layer's output into the output layer's input."""
        return self.fused.normalise(self.fused.base.norm, hidden)

    def run(self, states: NodeStates, nodes: Indices, embedded: Tensor, saved: Indices) -> None:
        """Fill these nodes' states, given their ancestors'. `saved` has an address for each one's activations, or 0."""
        for start in range(0, len(nodes), PASS_TOKENS):
            part = slice(start, start + PASS_TOKENS)
            hidden, own = embedded[part].to(torch.float32, copy=True), nodes[part].astype(np.int32)
            tree, scratch = self.tree(states, own)
            self.library.forward(
                self.layers,
                len(self.layers),
                ctypes.byref(tree),
                states.kv.data_ptr(),
                states.capacity,
                hidden.data_ptr(),
                saved[part].ctypes.data,
                *addresses(*self._buffers, scratch),
                torch.get_num_threads(),
            )
            states.hidden.numpy()[own] = hidden.numpy()
