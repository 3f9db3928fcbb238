"""The update's log-probabilities and gradients against a plain forward pass."""

import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny_models import (
    ARCHITECTURES,
    make_model,
    make_policy,
    make_samples,
    plain_logprobs,
    random_tokens,
    relative_error,
    take_gradient,
)

from etude import EtudeError
from etude.learner import lm_head
from etude.learner.scoring import Scorer
from etude.models import packing
from etude.models.packing import Packing, packed_batches
from etude.models.policy import Policy

CPU = torch.device("cpu")


def assert_equals_plain(policy, temperature=0.7):
    samples = make_samples()
    ours = Scorer(policy, temperature, 1000)(samples)
    weights = torch.randn(len(ours), generator=torch.Generator().manual_seed(0)).to(ours.device)
    (ours * weights).sum().backward()
    our_gradient = take_gradient(policy)
    theirs = torch.cat([plain_logprobs(policy.model, s.tokens, s.mask, temperature) for s in samples])
    (theirs * weights).sum().backward()
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    assert relative_error(our_gradient, take_gradient(policy)) < 1e-4


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_architecture_equals_a_plain_pass(name):
    policy = make_policy(name)
    assert (policy.why_unsupported is not None) == (ARCHITECTURES[name][1] == "general"), policy.why_unsupported
    assert_equals_plain(policy)


@pytest.mark.parametrize("name", ["llama", "gpt2", "bloom"])
def test_lora_equals_a_plain_pass(name):
    assert_equals_plain(make_policy(name, lora=[]))


@pytest.mark.parametrize("name", ["mistral", "phi"])
def test_small_chunks_and_many_attention_blocks_change_nothing(name, monkeypatch):
    monkeypatch.setattr(lm_head, "CHUNK_LOGITS", {False: 40 * 7, True: 40 * 7})
    monkeypatch.setattr(packing, "CALL_COST", 0)
    assert_equals_plain(make_policy(name))


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma3_text"])
def test_bf16_stays_near_fp32(name):
    results = []
    for dtype in (torch.float32, torch.bfloat16):
        policy = make_policy(name, dtype=dtype)
        assert policy.why_unsupported is None
        logprobs = Scorer(policy, 1.0, 1000)(make_samples())
        logprobs.sum().backward()
        results.append((logprobs.detach(), torch.cat([w.grad.float().flatten() for w in policy.trained.values()])))
    assert relative_error(results[1][0], results[0][0]) < 0.02
    assert relative_error(results[1][1], results[0][1]) < 0.1


@pytest.mark.parametrize("name", ["llama", "mistral", "qwen2", "qwen3", "phi3", "gemma3_text", "qwen3_5_text"])
def test_fused_norms_equal_a_plain_pass_and_are_taken_out_again(name, monkeypatch):
    policy = make_policy(name)
    monkeypatch.setattr("etude.models.attention.FUSED_NORM_DEVICE", policy.device.type)
    assert_equals_plain(policy)
    assert not any("forward" in vars(module) for module in policy.model.modules())


def test_an_encoder_is_refused():
    with pytest.raises(EtudeError, match="not a causal language model"):
        Policy(make_model("roberta", is_decoder=False), torch.float32, frozenset())


def test_a_model_that_ignores_our_positions_is_caught():
    policy = make_policy("gpt2")
    policy.network.base_model.wpe.register_forward_pre_hook(
        lambda _, args: torch.arange(args[0].shape[1], device=args[0].device)[None]
    )
    assert "other logits" in Policy(policy.model, torch.float32, frozenset()).why_unsupported


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), min_size=1, max_size=8))
def test_packing_holds_each_prefix_once(sequences):
    pack = Packing(sequences, CPU)
    assert len(pack.tokens) == len({tuple(s[:end]) for s in sequences for end in range(1, len(s) + 1)})
    for sequence, path in zip(sequences, pack.paths, strict=True):
        assert pack.tokens[path].tolist() == sequence
        assert pack.positions[path].tolist() == list(range(len(sequence)))


def test_attention_work_is_linear_in_group_size():
    def pairs(group):
        rng = random.Random(0)
        prompt = random_tokens(rng, 200, 200)
        blocks, _ = Packing([prompt + random_tokens(rng, 30, 30) for _ in range(group)], CPU)._attention._blocks
        return sum(queries.numel() * keys.shape[1] for queries, keys, _ in blocks)

    assert pairs(160) <= 10 * pairs(16)
    assert pairs(16) < 16 * 230 * 230 / 4


def test_micro_batches_keep_to_their_budget_and_lose_nothing():
    rng = random.Random(0)
    prompts = [random_tokens(rng, 10, 30) for _ in range(5)]
    sequences = [prompt + random_tokens(rng, 5, 30) for prompt in prompts for _ in range(6)]
    batches = list(packed_batches(sequences, lambda sequence: sequence, 100))
    assert sorted(sequence for batch in batches for sequence in batch) == sorted(sequences)
    assert all(len(Packing(batch, CPU).tokens) <= 100 + 31 for batch in batches)
    assert len(batches) < 12
