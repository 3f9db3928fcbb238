"""vLLM gives a token's probability among those that top-k, top-p and min-p leave. Etude's is among all tokens."""

from torch import Tensor

from etude.types import Sampling


def is_truncated(sampling: Sampling) -> bool:
    return sampling.temperature > 0 and (sampling.top_k > 0 or sampling.top_p < 1 or sampling.min_p > 0)


def log_kept(logprobs_bv: Tensor, sampling: Sampling) -> Tensor:
    """For each row, the log of the probability that truncation leaves. In vLLM top-p is last, and top-k keeps ties."""
    chances, vocabulary = logprobs_bv.exp(), logprobs_bv.shape[1]
    chances *= chances >= sampling.min_p * chances.amax(1, keepdim=True)
    if 0 < sampling.top_k < vocabulary:
        chances *= chances >= chances.topk(sampling.top_k).values[:, -1:]
    if sampling.top_p < 1:
        total = chances.sum(1, keepdim=True)
        # Tokens under this floor all fit in the tail that is cut, so they need no sorting.
        floor = (1 - sampling.top_p) * total / vocabulary
        chances = chances.topk(max(1, int((chances >= floor).sum(1).max()))).values
        chances *= chances.cumsum(1) - chances < sampling.top_p * total
    return chances.sum(1).log()
