"""The fused output layer against logits that are computed whole, in fp64."""

import copy

import numpy as np
import pytest
import torch
from tiny_models import DEVICE, relative_error

from etude.learner import lm_head
from etude.learner.lm_head import token_logprobs

WORDS, WIDTH, ROWS = 50, 16, 60


def problem(dtype=torch.float32, rows=ROWS, spread=1.0):
    """Some states are asked twice, with one target or with two."""
    torch.manual_seed(0)
    rng, layer = np.random.default_rng(0), torch.nn.Linear(WIDTH, WORDS).to(DEVICE, dtype)
    hidden = (spread * torch.randn(rows, WIDTH)).to(DEVICE, dtype).requires_grad_()
    states, targets = rng.integers(rows, size=rows), rng.integers(WORDS, size=rows)
    return hidden, layer, np.concatenate([states, states[:5]]), np.concatenate([targets, targets[:5]])


def slow(hidden, layer, states, targets, temperature, entropies=False):
    logprobs = (layer(hidden[states]) / temperature).log_softmax(-1)
    picked = logprobs[np.arange(len(states)), targets]
    return torch.stack([picked, torch.distributions.Categorical(logits=logprobs).entropy()], 1) if entropies else picked


def errors(hidden, layer, *arguments, **options):
    """The relative errors of the values, and of the gradient of each tensor that has one."""
    exact = hidden.detach().cpu().double().requires_grad_(), copy.deepcopy(layer).cpu().double()
    results = []
    for function, (states, module) in ((token_logprobs, (hidden, layer)), (slow, exact)):
        values = function(states, module, *arguments, **options)
        upstream = torch.randn(values.shape, generator=torch.Generator().manual_seed(1)).to(values)
        trained = [tensor for tensor in (states, *module.parameters()) if tensor.requires_grad]
        results.append([values, *torch.autograd.grad(values, trained, upstream)])
    return [
        relative_error(ours.detach().cpu().double(), theirs.detach()) for ours, theirs in zip(*results, strict=True)
    ]


def use_chunks_of(rows, monkeypatch):
    monkeypatch.setattr(lm_head, "CHUNK_LOGITS", dict.fromkeys([False, True], rows * WORDS))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2), (torch.float16, 3e-3)])
@pytest.mark.parametrize("entropies", [False, True])
@pytest.mark.parametrize("trained", [True, False])
@pytest.mark.parametrize("chunk", [2, 1000])
def test_values_and_gradients_equal_the_definition(dtype, tolerance, entropies, trained, chunk, monkeypatch):
    use_chunks_of(chunk, monkeypatch)
    hidden, layer, states, targets = problem(dtype, spread=3.0)
    assert max(errors(hidden, layer.requires_grad_(trained), states, targets, 0.7, entropies=entropies)) < tolerance


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("bias", [12.0, -200.0])
def test_a_nearly_certain_or_nearly_impossible_token_keeps_its_precision(dtype, bias):
    hidden, layer, states, targets = problem(dtype)
    layer.bias.data[3] = bias
    layer.bias.data[4] = -torch.inf
    assert max(errors(hidden, layer, states, np.full_like(targets, 3), 1.0)) < 0.05  # Of a logit in bf16.


def test_the_entropy_ignores_a_banned_token():
    hidden, layer, states, targets = problem()
    layer.bias.data[0] = -torch.inf
    assert max(errors(hidden, layer, states, targets.clip(1), 1.0, entropies=True)) < 1e-5


def test_many_chunks_add_no_error_to_the_weights_gradient(monkeypatch):
    """A sum in bf16 would stall once it is 256 times as large as each part."""
    monkeypatch.setattr(lm_head, "CHUNK_LOGITS", {False: 1, True: 1})
    hidden, layer, *_ = problem(torch.bfloat16, rows=1)
    states = np.arange(600)
    token_logprobs(hidden.expand(600, -1), layer, states, 0 * states, 1.0).sum().backward()
    together = [weight.grad.float() for weight in layer.parameters()]
    layer.zero_grad()
    token_logprobs(hidden, layer, states[:1], states[:1], 1.0).sum().backward()
    for total, weight in zip(together, layer.parameters(), strict=True):
        assert relative_error(total, 600 * weight.grad.float()) < 0.01


@pytest.mark.parametrize(
    ("trained", "entropies", "chunk", "again"),
    [(False, False, 2, 0), (True, False, 15, 0), (True, True, 15, 0), (True, False, 7, ROWS - 7 * lm_head.KEPT_CHUNKS)],
)
def test_logits_are_computed_again_only_for_a_trained_layer_and_beyond_those_kept(
    trained, entropies, chunk, again, monkeypatch
):
    use_chunks_of(chunk, monkeypatch)
    hidden, layer, _, targets = problem()
    sizes = []

    def known(places, rows):
        assert torch.equal(rows, hidden[places])
        sizes.append(len(rows))
        return layer(rows)

    states = np.tile(np.arange(ROWS), 2)
    layer.requires_grad_(trained)
    token_logprobs(hidden, layer, states, targets[states], 1.0, known, entropies=entropies).sum().backward()
    assert (max(sizes), sum(sizes)) == (chunk, ROWS + again)
