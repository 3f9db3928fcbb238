"""Choosing tokens, against a sort and a running sum in fp64."""

from collections import Counter

import pytest
import torch
from tiny_models import DEVICE

from etude.engines.sampler import choose
from etude.types import Sampling


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.1, 0.4, 0, 0.2, 0.3]),
        ({"temperature": 0.5}, [1 / 30, 16 / 30, 0, 4 / 30, 9 / 30]),
        ({"top_k": 2}, [0, 4 / 7, 0, 0, 3 / 7]),
        ({"top_p": 0.75}, [0, 4 / 9, 0, 2 / 9, 3 / 9]),
        ({"top_p": 0.95}, [0.1, 0.4, 0, 0.2, 0.3]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4 / 7, 0, 0, 3 / 7]),
        ({"top_p": 0.75, "min_p": 0.6}, [0, 4 / 7, 0, 0, 3 / 7]),
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
    ],
)
@pytest.mark.parametrize("places", [range(5), [0, 255, 256, 1024, 1029]])
def test_an_even_grid_of_draws_gives_the_exact_distribution(options, expected, places):
    count, logits = 2000, torch.full((max(places) + 1,), -torch.inf, device=DEVICE)
    logits[list(places)] = torch.tensor([0.1, 0.4, 0, 0.2, 0.3], device=DEVICE).log()
    draws = torch.arange(1, count + 1, device=DEVICE) / count
    [tokens], [logprobs] = choose(logits[None], draws[None], Sampling(1, **options))
    counts = Counter(map(list(places).index, tokens.tolist()))
    assert [counts[token] / count for token in range(5)] == pytest.approx(expected, abs=1.1 / count)
    assert all(expected[token] for token in counts)
    torch.testing.assert_close(logprobs, (logits / (options.get("temperature") or 1)).log_softmax(0)[tokens])


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-3), (torch.bfloat16, 5e-3)])
@pytest.mark.parametrize("top_p", [1, 0.9])
@pytest.mark.parametrize("size", [2048, 3001])
def test_a_large_vocabulary_is_sampled_as_a_sort_would_have_it(dtype, tolerance, top_p, size):
    logits = 2 * torch.randn(3, size, generator=torch.Generator().manual_seed(0)).to(dtype)
    chances = logits.double().softmax(-1)
    falling = chances.sort(descending=True).values
    edges = falling.gather(1, (falling.cumsum(-1) < top_p).sum(-1, keepdim=True).clamp(max=size - 1))
    kept = chances * (chances >= edges)
    draws = (torch.arange(1, 4001) / 4000).expand(3, -1).contiguous()
    tokens, _ = choose(logits.to(DEVICE), draws.to(DEVICE), Sampling(1, top_p=top_p))
    counts = torch.zeros_like(chances).scatter_add_(1, tokens.cpu(), torch.ones_like(draws).double())
    assert (counts.cumsum(-1) / 4000 - kept.cumsum(-1) / kept.sum(-1, keepdim=True)).abs().max() < tolerance
    assert (chances.gather(1, tokens.cpu()) > 0.99 * edges).all()
