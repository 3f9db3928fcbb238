"""The update's passes through a compiled model. Tokens that the sampler recorded are not run forward again.

The kernels give a token the same bits in any batch, so the gradient does not depend on which were recorded.
"""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from etude.engines import kernels
from etude.engines.compiled import CompiledStack, addresses
from etude.engines.compiled_backend import CompiledBackend
from etude.engines.fused import Projection
from etude.engines.saved_states import NodeStates
from etude.engines.scheduler import Scheduler
from etude.models.attention import rms_norm
from etude.models.packing import Indices, Packing
from etude.models.policy import Policy

# Attention's gradient is summed in so many parts for each key head, which threads can share.
PARTS = 8


@dataclass(frozen=True)
class _Pass:
    stack: CompiledStack
    states: NodeStates
    records: Indices
    """The address of each token's record."""
    own_records: Tensor
    """The memory of those that the sampler did not record."""


class Replay:
    matmul = staticmethod(kernels.matmul)

    def __init__(self, scheduler: Scheduler, cache: CompiledBackend, policy: Policy) -> None:
        self._scheduler, self._cache, self._policy = scheduler, cache, policy
        self._code = policy.current_code()

    @property
    def is_usable(self) -> bool:
        return self._policy.current_code() == self._code and self._cache.has_own_weights

    def __call__(self, packing: Packing) -> tuple[Tensor, Callable[[Indices, Tensor], Tensor]]:
        """The last hidden states, and a function from some of their places and values to their logits."""
        cache, stack, count = self._cache, self._cache.stack, len(packing.tokens)
        self._scheduler.follow_weights()
        states = stack.states(count)
        states.positions[:], states.parents[:] = packing.positions.numpy(), packing.parents
        nodes = self._scheduler.tree.find(packing.tokens.tolist(), packing.parents.tolist())
        learns = torch.is_grad_enabled()
        records = cache.records.addresses(nodes.tolist()) if learns else np.zeros(count, dtype=np.int64)
        is_known = records > 0 if learns else nodes >= 0
        known, missing = np.flatnonzero(is_known), np.flatnonzero(~is_known)
        own_records = torch.empty(len(missing) * learns, stack.record_width)
        embedded = stack.fused.base.embed_tokens(packing.tokens)
        if len(missing):
            if learns:
                records[missing] = own_records.data_ptr() + 4 * stack.record_width * np.arange(len(missing))
            states.copy_from(cache.states, nodes[known], known)
            stack.run(states, missing, embedded.detach()[missing], records[missing])
            hidden = states.hidden.clone()
        else:
            hidden = cache.states.hidden[nodes]
        states.held = states.hidden = torch.empty(0)  # The records have all that the backward pass needs.
        if learns:
            shared, last = _Pass(stack, states, records, own_records), len(stack.layers) - 1
            for index, (_, projections) in enumerate(stack.fused.layers):
                weights = [*stack.norms(index), *(w for projection in projections for w in projection.parameters())]
                # Only the last layer's output is read. The others' just carry the gradient.
                output = hidden if index == last else torch.zeros(()).expand_as(hidden)
                embedded = _RecordedLayer.apply(shared, index, [output], embedded, *weights)
            hidden = embedded
        taped = cache.logits.rows(nodes.tolist())
        return rms_norm(stack.fused.base.norm, hidden), lambda places, chunk: self._logits(taped[places], chunk)

    def _logits(self, rows: Indices, hidden: Tensor) -> Tensor:
        if (rows < 0).all():
            return self._cache.head(hidden)
        logits = self._cache.logits.read(rows)
        if len(missing := np.flatnonzero(rows < 0)):
            logits[missing] = self._cache.head(hidden[missing])
        return logits


class _RecordedLayer(torch.autograd.Function):
    """Its inputs after the first three are the hidden states, the norms' weights and the projections' parameters."""

    @staticmethod
    def forward(ctx: Any, shared: _Pass, index: int, output: list[Tensor], *inputs: Tensor | None) -> Tensor:
        ctx.shared, ctx.index = shared, index
        return output[0]

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        shared, ctx.shared = ctx.shared, None  # The records' memory is free once the first layer is done.
        stack, library, threads = shared.stack, kernels.library(), torch.get_num_threads()
        layer = ctypes.byref(stack.layers[ctx.index]), shared.records.ctypes.data
        qkv, out, gate_up, down = stack.fused.layers[ctx.index][1]
        total = grad_outputs[0].clone(memory_format=torch.contiguous_format)
        rows, heads, dim = len(total), stack.heads, stack.dim
        found: dict[Projection, list[Tensor | None]] = {}

        def through_norm(projection: Projection, grads: Tensor, is_second: bool) -> Tensor:
            shares, normed = projection.input_gradient(grads), torch.empty_like(total)
            library.norm_backward(*layer, rows, is_second, *addresses(shares, total, normed), threads)
            found[projection] = projection.gradients(normed, grads)
            return shares.sum(0)

        activated, gate_up_grads = down.input_gradient(total), torch.empty(rows, len(gate_up.weight))
        library.gate_backward(*layer, rows, *addresses(activated, gate_up_grads), threads)
        found[down] = down.gradients(activated, total)
        second = through_norm(gate_up, gate_up_grads, True)

        mixed, qkv_grads = out.input_gradient(total), torch.empty(rows, len(qkv.weight))
        has_head_norms = stack.norms(ctx.index)[2] is not None
        shares = torch.empty(rows * has_head_norms, heads + stack.key_heads, dim)
        queries, held = torch.empty(2, *mixed.shape), torch.empty(1 + PARTS, 2, stack.key_heads, rows, dim)
        nodes = np.arange(rows, dtype=np.int32)
        tree, scratch = stack.tree(shared.states, nodes)
        tensors = addresses(mixed, qkv_grads, shares, queries, held)
        library.attention_backward(*layer, ctypes.byref(tree), *tensors, PARTS, scratch.data_ptr(), threads)
        found[out] = out.gradients(mixed, total)
        first = through_norm(qkv, qkv_grads, False)

        of_heads = [shares[:, :heads].sum((0, 1)), shares[:, heads:].sum((0, 1))] if has_head_norms else [None, None]
        of_weights = (grad for projection in (qkv, out, gate_up, down) for grad in found[projection])
        return None, None, None, total, first, second, *of_heads, *of_weights
