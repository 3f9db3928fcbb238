"""Rounding fp32 weights to bf16, so that updates smaller than bf16's spacing still reach the model.

A pretrained weight is usually exact in bf16, where its neighbours are dozens of Adam's steps away. Rounded to the
nearest, nearly every weight would ignore the first steps of a run. So each has its own threshold, spread evenly between
its neighbours, and is right on average. The thresholds never change: the result depends on the fp32 values alone.
"""

from functools import cache

import torch
from torch import Tensor

PERIOD = 65_537  # A prime, so that a matrix's rows do not share thresholds, and short enough to stay in cache.


@cache
def _offsets() -> Tensor:
    """Values for the 16 bits that bf16 drops."""
    return torch.randint(1 << 16, (PERIOD,), dtype=torch.int32, generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def round_into(weight: Tensor, exact: Tensor) -> Tensor:
    """Copy `exact` into `weight`. Only a CPU's bf16 is dithered, since vLLM and FSDP round to the nearest."""
    is_dithered = weight.is_cpu and (weight.dtype, exact.dtype) == (torch.bfloat16, torch.float32)
    if not (is_dithered and weight.is_contiguous()):
        return weight.copy_(exact)
    offsets, sums = _offsets(), torch.empty_like(_offsets())
    pieces = weight.view(-1).view(torch.int16), exact.cpu().reshape(-1).view(torch.int32)
    for rounded, bits in zip(*(piece.split(PERIOD) for piece in pieces), strict=True):
        count = len(bits)
        rounded.copy_(torch.add(bits, offsets[:count], out=sums[:count]).bitwise_right_shift_(16))
    return weight


@torch.no_grad()
def dither_for_fp16(exact: Tensor) -> None:
    """Round fp32 weights in place, by the same thresholds, to values that fp16 holds. It drops 13 bits, not 16."""
    if exact.dtype == torch.float32 and exact.is_contiguous():
        offsets = _offsets() >> 3
        for bits in exact.view(-1).view(torch.int32).split(PERIOD):
            bits.add_(offsets[: len(bits)]).bitwise_and_(-1 << 13)
