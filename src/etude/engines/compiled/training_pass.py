"""The update's passes through a compiled model. Tokens whose activations the sampler saved do not run forward again.

The kernels give a token the same bits in any batch, so the gradient does not depend on which were saved.
"""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from etude.engines import kernels
from etude.engines.compiled.backend import CompiledBackend
from etude.engines.compiled.buffers import NodeStates
from etude.engines.compiled.stack import CompiledStack, addresses
from etude.engines.fused import Projection
from etude.engines.scheduler import Scheduler
from etude.models.packing import Indices, Packing
from etude.models.policy import Policy

# Attention's gradient is summed in at least so many parts over all key heads, which threads can share.
PARTS = 12
# A layer's norms, in the order of `FusedStack.norms`, and the place in `Offsets` of each one's saved input.
FIRST, SECOND, QUERY, KEY, ATTENDED, FED = range(6)
NORM_INPUTS = {FIRST: 0, SECOND: 3, ATTENDED: 5, FED: 6}


@dataclass(frozen=True)
class _Pass:
    stack: CompiledStack
    states: NodeStates
    saved: Indices
    """The address of each token's saved activations."""
    own_saved: Tensor
    """The memory for the activations that the sampler did not save."""


class CompiledTrainingPass:
    matmul = staticmethod(kernels.matmul)

    def __init__(self, scheduler: Scheduler, backend: CompiledBackend, policy: Policy) -> None:
        self._scheduler, self._backend, self._policy = scheduler, backend, policy
        self._code = policy.current_code()

    @property
    def is_usable(self) -> bool:
        return self._policy.current_code() == self._code and self._backend.has_own_weights

    def __call__(self, packing: Packing) -> tuple[Tensor, Callable[[Indices, Tensor], Tensor]]:
        """The last hidden states, and a function from some of their places and values to their logits."""
        backend, stack, count = self._backend, self._backend.stack, len(packing.tokens)
        self._scheduler.follow_weights()
        states = stack.states(count)
        states.positions[:], states.parents[:] = packing.positions.numpy(), packing.parents
        nodes = self._scheduler.tree.find(packing.keys.tolist(), packing.parents.tolist())
        learns = torch.is_grad_enabled()
        saved = backend.activations.addresses(nodes.tolist()) if learns else np.zeros(count, dtype=np.int64)
        is_known = saved > 0 if learns else nodes >= 0
        known, missing = np.flatnonzero(is_known), np.flatnonzero(~is_known)
        own_saved = torch.empty(len(missing) * learns, stack.saved_width)
        embedded = stack.fused.embed(packing.tokens, packing.images).float()
        if len(missing):
            if learns:
                saved[missing] = own_saved.data_ptr() + 4 * stack.saved_width * np.arange(len(missing))
            states.copy_from(backend.states, nodes[known], known)
            stack.run(states, missing, embedded.detach()[missing], saved[missing])
            hidden = states.hidden.clone()
        else:
            hidden = backend.states.hidden[nodes]
        states.kv = states.hidden = torch.empty(0)  # The backward pass needs only the saved activations.
        if learns:
            shared, last = _Pass(stack, states, saved, own_saved), len(stack.layers) - 1
            for index, (_, projections) in enumerate(stack.fused.layers):
                weights = [*stack.norms(index), *(w for projection in projections for w in projection.parameters())]
                # Only the last layer's output is read. The others' just carry the gradient.
                output = hidden if index == last else torch.zeros(()).expand_as(hidden)
                embedded = _SavedLayer.apply(shared, index, [output], embedded, *weights)
            hidden = embedded
        logit_rows = backend.logits.rows(nodes.tolist())
        return stack.normalise(hidden), lambda places, chunk: self._logits(logit_rows[places], chunk)

    def _logits(self, rows: Indices, hidden: Tensor) -> Tensor:
        if (rows < 0).all():
            return self._backend.head(hidden)
        logits = self._backend.logits.read(rows)
        if len(missing := np.flatnonzero(rows < 0)):
            logits[missing] = self._backend.head(hidden[missing])
        return logits


class _SavedLayer(torch.autograd.Function):
    """A layer that has run forward. Its `inputs` are the hidden states, and its norms' and projections' weights."""

    @staticmethod
    def forward(ctx: Any, shared: _Pass, index: int, output: list[Tensor], *inputs: Tensor | None) -> Tensor:
        ctx.shared, ctx.index = shared, index
        return output[0]

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        shared, ctx.shared = ctx.shared, None  # This frees the activations once the first layer is done.
        stack, library, threads = shared.stack, shared.stack.library, torch.get_num_threads()
        own = stack.layers[ctx.index]
        layer = ctypes.byref(own), shared.saved.ctypes.data
        qkv, out, gate_up, down = stack.fused.layers[ctx.index][1]
        total = grad_outputs[0].clone(memory_format=torch.contiguous_format)  # It stays in fp32.
        rows, heads, dim, dtype = len(total), stack.heads, stack.dim, stack.dtype
        found: dict[Projection, list[Tensor | None]] = {}
        of_norms: list[Tensor | None] = [None] * len(own.norms)

        def through_norm(norm: int, grads: Tensor, into: Tensor) -> Tensor:
            """Add the gradient of a norm's input to `into`, overwrite `grads`, and return the norm's output."""
            normed, place = torch.empty_like(total, dtype=dtype), (own.offsets[NORM_INPUTS[norm]], own.norms[norm])
            library.norm_backward(*layer, rows, *place, *addresses(grads, into, normed), threads)
            of_norms[norm] = grads.sum(0)
            return normed

        def leave_block(projection: Projection, norm: int, grads: Tensor) -> None:
            """Go back through a block's first projection and the norm before it, and add the result to `total`."""
            normed = through_norm(norm, projection.input_gradient(grads).float(), total)
            found[projection] = projection.gradients(normed, grads)

        def enter_block(norm: int) -> Tensor:
            """The gradient of the output of a block's last projection, through the norm after it if there is one."""
            if not own.norms[norm]:
                return total.to(dtype)
            through_norm(norm, total.clone(), grads := torch.zeros_like(total))
            return grads.to(dtype)

        grads = enter_block(FED)
        activated, gate_up_grads = down.input_gradient(grads), grads.new_empty(rows, len(gate_up.weight))
        library.gate_backward(*layer, rows, *addresses(activated, gate_up_grads), threads)
        found[down] = down.gradients(activated, grads)
        leave_block(gate_up, SECOND, gate_up_grads)

        grads = enter_block(ATTENDED)
        mixed, qkv_grads = out.input_gradient(grads).float(), torch.empty(rows, len(qkv.weight))
        shares = torch.empty(rows if own.norms[QUERY] else 0, heads + stack.key_heads, dim)
        parts = -(-PARTS // stack.key_heads)
        queries, kv = torch.empty(2, *mixed.shape), torch.empty(1 + parts, 2, stack.key_heads, rows, dim)
        nodes = np.arange(rows, dtype=np.int32)
        tree, scratch = stack.tree(shared.states, nodes)
        tensors = addresses(mixed, qkv_grads, shares, queries, kv)
        library.attention_backward(*layer, ctypes.byref(tree), *tensors, parts, scratch.data_ptr(), threads)
        found[out] = out.gradients(mixed.to(dtype), grads)
        leave_block(qkv, FIRST, qkv_grads.to(dtype))

        if own.norms[QUERY]:
            of_norms[QUERY], of_norms[KEY] = shares[:, :heads].sum((0, 1)), shares[:, heads:].sum((0, 1))
        of_weights = (grad for projection in (qkv, out, gate_up, down) for grad in found[projection])
        return None, None, None, total, *of_norms, *of_weights
