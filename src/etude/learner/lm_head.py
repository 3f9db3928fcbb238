"""The output layer, fused with its softmax, so that only a few chunks of logits exist at once.

Each chunk's logits become, in place, the softmax `q` over every token but the target. With `u` the target's log-odds,

    log p = logsigmoid(u)        ∂u / ∂logits = onehot - q

That derivative needs no upstream gradient, which instead scales the hidden states, a far smaller matrix. It also stays
exact in 16 bits where the target is nearly certain, since the factor 1 - p is taken outside, in fp32.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import linear, logsigmoid

from etude.models.hardware import to_device
from etude.models.memory import CHUNK_LOGITS, KEPT_CHUNKS
from etude.models.packing import Indices

Logits = Callable[[Indices, Tensor], Tensor]
"""A function from some hidden states' places and values to a new fp32 tensor of their logits."""
Matmul = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""A function that multiplies two matrices, and adds the product in place to a third if there is one."""


def torch_matmul(left: Tensor, right: Tensor, total: Tensor | None) -> Tensor:
    """The default `Matmul`. It adds to `total` in fp32, whatever the factors' type."""
    if total is None:
        return left @ right
    return total.addmm_(left, right) if left.dtype == torch.float32 else total.float().add_(left @ right)


def token_logprobs(
    hidden: Tensor,
    head: nn.Linear,
    states: Indices,
    targets: Indices,
    temperature: float,
    known: Logits | None = None,
    matmul: Matmul = torch_matmul,
    entropies: bool = False,
) -> Tensor:
    """For each i, log p(targets[i]) after hidden[states[i]]. A pair that is asked twice is computed once.

    With `entropies`, the result has a second column: the entropy of the distribution after that state.
    """
    pairs, asked = np.unique(states * head.out_features + targets, return_inverse=True)
    states, targets = np.divmod(pairs, head.out_features)
    learns = torch.is_grad_enabled()
    trains_head = learns and any(weight.requires_grad for weight in head.parameters())
    itemsize = 4 if known else hidden.itemsize
    size = 4 * CHUNK_LOGITS[hidden.is_cuda] // (itemsize * head.out_features)
    keep = KEPT_CHUNKS if trains_head else 1
    if trains_head and itemsize < 4 and not entropies:
        size, keep = size * keep, 1  # One large product sums in fp32 for free, where several need passes over the sum.
    # The first chunk is the short one, since the last ones are kept.
    bounds = [0, *reversed(range(len(pairs), 0, -max(1, size)))]
    chunks = [slice(*ends) for ends in pairwise(bounds)]
    is_early = learns and not (trains_head or entropies)
    keep *= learns and not is_early
    chunked = _Chunks(states, to_device(targets[:, None], hidden.device), temperature, known, matmul, entropies, chunks)
    rows = hidden.index_select(0, to_device(states, hidden.device))
    log_odds, others_entropy = _LogOdds.apply(rows, head.weight, head.bias, chunked, keep, is_early)
    result = logsigmoid(log_odds)
    if entropies:
        log_others = logsigmoid(-log_odds)
        result = torch.stack([result, log_others.exp() * (others_entropy - log_others) - result.exp() * result], 1)
    return result.index_select(0, to_device(asked, hidden.device))


@dataclass(frozen=True)
class _Chunks:
    """What to compute for each row of hidden states, and in which chunks."""

    states: Indices
    targets: Tensor
    temperature: float
    known: Logits | None
    matmul: Matmul
    entropies: bool
    chunks: list[slice]

    def softmax(self, chunk: slice, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        """The chunk's `q` and its log-odds."""
        rows, targets, temperature = hidden[chunk], self.targets[chunk], self.temperature
        if self.known:
            logits = self.known(self.states[chunk], rows)
            logits = logits if temperature == 1 else logits.div_(temperature)
        else:
            logits = linear(rows / temperature, weight, None if bias is None else bias / temperature)
        chosen = logits.gather(1, targets)[:, 0].float()
        lead = chosen - _set(logits, targets, -torch.inf).amax(1).float()
        others = torch.softmax(logits, 1, out=logits)
        # The likeliest token's probability gives the softmax's denominator, and cannot have underflowed.
        return others, lead + others.amax(1).float().log()


def _set(matrix: Tensor, columns: Tensor, value: float) -> Tensor:
    """Set one entry of each row, in place. On a CPU, `scatter_` would copy a matrix in 16 bits to fp32 and back."""
    rows = torch.arange(len(matrix), device=matrix.device)
    return matrix.index_put_((rows, columns[:, 0]), matrix.new_full((), value))


def _q_log_q(others: Tensor) -> Tensor:
    return others.log().mul_(others).nan_to_num_(0.0)


class _LogOdds(torch.autograd.Function):
    """Gives each row's log-odds, and the entropy of its `q` if that is wanted.

    The last `keep` chunks are kept for the backward pass, and the others are computed again. A frozen layer needs
    neither: with `is_early`, the forward pass takes the one product that the backward pass would.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, chunked: _Chunks, keep: int, is_early: bool
    ) -> tuple[Tensor, Tensor]:
        log_odds, entropy = (hidden.new_zeros(len(hidden), dtype=torch.float32) for _ in range(2))
        ctx.chunked, ctx.kept, ctx.slopes = chunked, [], torch.empty_like(hidden) if is_early else None
        for index, chunk in enumerate(chunked.chunks):
            others, log_odds[chunk] = chunked.softmax(chunk, hidden, weight, bias)
            if chunked.entropies:
                entropy[chunk] = -_q_log_q(others).sum(1, dtype=torch.float32)
            if is_early:
                ctx.slopes[chunk] = chunked.matmul(_set(others, chunked.targets[chunk], -1).to(weight), weight, None)
            elif index >= len(chunked.chunks) - keep:
                ctx.kept.append(others)
            del others
        ctx.save_for_backward(*(() if is_early else (hidden, weight, bias, entropy)))
        return log_odds, entropy

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        chunked: _Chunks = ctx.chunked
        scales, entropy_scales = (grad[:, None] / -chunked.temperature for grad in grad_outputs)
        if ctx.slopes is not None:
            return (ctx.slopes * scales).to(ctx.slopes), None, None, None, None, None
        hidden, weight, bias, entropy = ctx.saved_tensors
        hidden_grad, weight_grad, bias_grad = torch.empty_like(hidden), None, None
        for chunk in reversed(chunked.chunks):
            # The logits' gradient is `slopes`, with each row times its `scale`.
            slopes = ctx.kept.pop() if ctx.kept else chunked.softmax(chunk, hidden, weight, bias)[0]
            scale, targets = scales[chunk], chunked.targets[chunk]
            if chunked.entropies:
                of_entropy = _q_log_q(slopes).addcmul_(slopes, entropy[chunk, None].to(slopes))
                _set(slopes, targets, -1).mul_(scale).addcmul_(of_entropy, entropy_scales[chunk].to(slopes))
                scale = torch.ones_like(scale)
                del of_entropy
            else:
                _set(slopes, targets, -1)
            slopes = slopes.to(weight)
            hidden_grad[chunk] = chunked.matmul(slopes, weight, None) * scale
            if ctx.needs_input_grad[1]:
                weight_grad = chunked.matmul(slopes.T, (hidden[chunk] * scale).to(weight), weight_grad)
            if ctx.needs_input_grad[2]:
                bias_grad = torch_matmul(scale.T.to(weight), slopes, bias_grad)
            del slopes
        return hidden_grad, weight_grad, None if bias_grad is None else bias_grad[0], None, None, None
