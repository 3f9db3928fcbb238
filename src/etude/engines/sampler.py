"""From logits to tokens, for all of a row's rollouts at once, and without a sync with the host."""

import torch
from torch import Tensor

from etude.types import Sampling

# A vocabulary up to this size is sorted and summed in one go. A real one is too large for that.
FEW_TOKENS = 1024
BLOCK = 256
BF16_ONE = 0x3F80


def choose(logits_bv: Tensor, draws: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """A token for each uniform draw in (0, 1], and its log-probability before truncation. A row may have many draws."""
    draws_bd = draws.view(len(draws), -1)
    if logits_bv.dtype == torch.float16:  # fp16 cannot hold small probabilities. bf16 can, in half the bytes of fp32.
        logits_bv = logits_bv.float()
    if sampling.temperature not in (0, 1):
        logits_bv = logits_bv / sampling.temperature
    probabilities = logits_bv.softmax(-1)
    if sampling.temperature == 0:
        tokens = logits_bv.argmax(-1, keepdim=True).expand_as(draws_bd)
    elif 0 < sampling.top_k < probabilities.shape[-1]:
        likeliest, order = probabilities.topk(sampling.top_k)
        tokens = order.gather(1, invert(_truncate(likeliest, sampling), draws_bd))
    else:
        tokens = invert(_truncate(probabilities, sampling), draws_bd)
    return tokens.view_as(draws), probabilities.gather(1, tokens).float().log().view_as(draws)


def after_cuts(probabilities_bv: Tensor, sampling: Sampling) -> Tensor:
    """The probabilities, with zeros for the tokens that top-k, top-p or min-p leaves out."""
    if not 0 < sampling.top_k < probabilities_bv.shape[-1]:
        return _truncate(probabilities_bv, sampling)
    likeliest, order = probabilities_bv.topk(sampling.top_k)
    return torch.zeros_like(probabilities_bv).scatter_(1, order, _truncate(likeliest, sampling))


def _truncate(weights_bv: Tensor, sampling: Sampling) -> Tensor:
    """The weights, with zeros for the tokens that top-p or min-p leaves out."""
    if sampling.min_p:
        unlikely = weights_bv < sampling.min_p * weights_bv.amax(-1, keepdim=True)
    if sampling.top_p < 1:
        weights_bv = weights_bv.masked_fill(_outside_nucleus(weights_bv, sampling.top_p), 0)
    return weights_bv.masked_fill(unlikely, 0) if sampling.min_p else weights_bv


def _outside_nucleus(weights_bv: Tensor, share: float) -> Tensor:
    """A mask of the tokens that top-p drops. It keeps the fewest likeliest that hold this share, and any that tie.

    A histogram of the weights in bf16 finds its edge without a sort, and weights within 0.8% may then tie.
    """
    if weights_bv.shape[-1] <= FEW_TOKENS:
        levels = masses = weights_bv.float().sort(descending=True).values
    else:
        weights_bv = weights_bv.bfloat16()
        bins = weights_bv.view(torch.int16).clamp(0, BF16_ONE).long()  # A NaN would be out of range.
        counts = torch.zeros(len(bins), BF16_ONE + 1, device=bins.device)
        counts.scatter_add_(1, bins, counts.new_ones(()).expand_as(bins))
        levels = torch.arange(BF16_ONE, -1, -1, dtype=torch.int16, device=bins.device).view(torch.bfloat16).float()
        masses = counts.flip(1) * levels
    cumulative = masses.cumsum(-1)
    edge = torch.searchsorted(cumulative, share * cumulative[:, -1:]).clamp_(max=masses.shape[1] - 1)
    return weights_bv < levels.expand_as(masses).gather(1, edge).to(weights_bv.dtype)


def invert(weights_bv: Tensor, draws_bd: Tensor) -> Tensor:
    """Inverse transform sampling: the place at which a row's running sum reaches each draw's share of its total.

    It finds the block first, so that the weights are read once and no running sum of them all is written.
    """
    count = weights_bv.shape[-1]
    if count <= FEW_TOKENS:
        cumulative = weights_bv.cumsum(-1, dtype=torch.float32)
        return torch.searchsorted(cumulative, cumulative[:, -1:] * draws_bd).clamp_(max=count - 1)
    whole = count // BLOCK * BLOCK
    blocks, rest = weights_bv[:, :whole].unflatten(1, (-1, BLOCK)), weights_bv[:, None, whole:]
    sums = [part.sum(-1, dtype=torch.float32) for part in (rest[..., :0], blocks, rest)]
    before = torch.cat(sums, 1).cumsum(-1)
    targets = before[:, -1:] * draws_bd
    block = (torch.searchsorted(before, targets) - 1).clamp_(0, whole // BLOCK)
    places = block[..., None] * BLOCK + torch.arange(BLOCK, device=block.device)
    within = weights_bv.gather(1, places.clamp(max=count - 1).flatten(1)).view_as(places) * (places < count)
    cumulative = within.cumsum(-1, dtype=torch.float32)
    # The two sums of a block may round differently.
    targets = torch.minimum((targets - before.gather(1, block))[..., None], cumulative[..., -1:])
    return (block * BLOCK + torch.searchsorted(cumulative, targets)[..., 0]).clamp_(max=count - 1)
