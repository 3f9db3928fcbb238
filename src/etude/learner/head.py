"""Log-probabilities from hidden states, without ever holding all the logits."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint

from etude.models.hardware import to_device
from etude.models.memory import CHUNK_LOGITS, KEPT_CHUNKS
from etude.models.packing import Indices

Logits = Callable[[Indices, Tensor], Tensor]
"""From some hidden states' places and values, a new tensor of their logits."""
Matmul = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""The product of two matrices, added in place to a third if there is one."""


def torch_matmul(left: Tensor, right: Tensor, total: Tensor | None) -> Tensor:
    return left @ right if total is None else total.addmm_(left, right)


def token_logprobs(
    hidden: Tensor,
    head: nn.Linear,
    states: Indices,
    targets: Indices,
    temperature: float,
    known: Logits | None = None,
    matmul: Matmul = torch_matmul,
) -> Tensor:
    """For each i, log p(targets[i]) after hidden[states[i]]. A state that is asked twice is computed once."""
    order = np.argsort(states, kind="stable")
    distinct, rows = np.unique(states[order], return_inverse=True)
    size = max(1, CHUNK_LOGITS[hidden.is_cuda] // head.out_features)
    bounds = np.searchsorted(rows, np.arange(0, len(distinct) + size, size))
    picks = to_device((rows % size) * head.out_features + targets[order], hidden.device)
    weight, bias = head.weight, head.bias

    def log_softmax(index: int, chunk: Tensor) -> Tensor:
        logits = known(distinct[index * size :][:size], chunk) if known else linear(chunk, weight, bias).float()
        if temperature != 1:
            logits /= temperature
        return torch.log_softmax(logits, -1, out=logits)

    logprobs: Tensor = _ChunkedHead.apply(
        hidden.index_select(0, to_device(distinct, hidden.device)),
        weight,
        bias,
        log_softmax,
        picks.split(np.diff(bounds).tolist()),
        size,
        temperature,
        KEPT_CHUNKS if torch.is_grad_enabled() else 0,
        matmul,
    )
    return logprobs.index_select(0, to_device(np.argsort(order), hidden.device))


def entropy_of(logprobs: Tensor) -> Tensor:
    return -(logprobs.exp() * logprobs).sum(-1)


def state_entropies(hidden: Tensor, head: nn.Linear, states: Indices, temperature: float) -> Tensor:
    """For each i, the entropy of the next token after hidden[states[i]]. Each chunk's logits are computed twice."""

    def of_chunk(chunk: Tensor) -> Tensor:
        return entropy_of((linear(chunk, head.weight, head.bias).float() / temperature).log_softmax(-1))

    distinct, rows = np.unique(states, return_inverse=True)
    size = max(1, CHUNK_LOGITS[False] // head.out_features)
    chunks = hidden.index_select(0, to_device(distinct, hidden.device)).split(size)
    entropies = torch.cat([checkpoint(of_chunk, chunk, use_reentrant=False) for chunk in chunks])
    return entropies.index_select(0, to_device(rows, hidden.device))


class _ChunkedHead(torch.autograd.Function):
    """`picks` holds, for each chunk of `size` rows, flat indices into that chunk's logits."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        log_softmax: Callable[[int, Tensor], Tensor],
        picks: tuple[Tensor, ...],
        size: int,
        temperature: float,
        keep: int,
        matmul: Matmul,
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias)
        ctx.matmul = matmul
        ctx.log_softmax, ctx.picks, ctx.size, ctx.temperature, ctx.kept = log_softmax, picks, size, temperature, []
        picked = []
        for index, (chunk, pick) in enumerate(zip(hidden.split(size), picks, strict=True)):
            logprobs = log_softmax(index, chunk)
            picked.append(logprobs.view(-1)[pick])
            if len(ctx.kept) < keep:
                ctx.kept.append(logprobs)
        return torch.cat(picked)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias = ctx.saved_tensors
        upstream = (grad_outputs[0] / ctx.temperature).split([len(pick) for pick in ctx.picks])
        hidden_grads = []
        weight_grad = bias_grad = None
        for index, (chunk, pick, grad) in enumerate(zip(hidden.split(ctx.size), ctx.picks, upstream, strict=True)):
            logprobs = ctx.kept.pop(0) if ctx.kept else ctx.log_softmax(index, chunk)
            row_grads = grad.new_zeros(len(chunk)).index_add_(0, pick // len(weight), grad)
            logit_grads = logprobs.exp_().mul_(-row_grads[:, None])
            logit_grads.view(-1).index_add_(0, pick, grad)
            logit_grads = logit_grads.to(weight.dtype)
            hidden_grads.append(ctx.matmul(logit_grads, weight, None))
            if ctx.needs_input_grad[1]:
                weight_grad = ctx.matmul(logit_grads.T, chunk, weight_grad)
            if bias is not None and ctx.needs_input_grad[2]:
                bias_grad = logit_grads.sum(0) + (0 if bias_grad is None else bias_grad)
        return torch.cat(hidden_grads), weight_grad, bias_grad, None, None, None, None, None, None
