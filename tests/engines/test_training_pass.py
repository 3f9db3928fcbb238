"""The update from the sampler's saved activations, against autograd through the model's own forward pass."""

import copy

import pytest
import torch
from test_scheduler import make_groups
from tiny_models import make_model, make_policy, make_samples, needs_gcc, plain_logprobs, relative_error, take_gradient

import etude
from etude.engines import kernels, make_engine
from etude.engines.compiled.stack import CompiledStack
from etude.learner import lm_head
from etude.learner.optimizer import Optimizer
from etude.learner.scoring import Scorer
from etude.models.policy import Policy
from etude.types import Sample, Sampling

pytestmark = needs_gcc
FP32, BF16 = torch.float32, torch.bfloat16


def sample_and_score(policy, saved_tokens=1000, saved_logits=1000, trains=True):
    engine, rollouts = make_engine(policy, 10_000, saved_tokens, saved_logits), make_groups(opening=6, size=4)
    engine.generate(rollouts, Sampling(9, 0.5, trains=trains))
    samples = [Sample(r.prompt + r.tokens, [False] * len(r.prompt) + [True] * len(r.tokens), 1.0) for r in rollouts]
    return Scorer(policy, 0.5, 1000, training_pass=engine.training_pass), samples


def gradient(policy, logprobs):
    (logprobs @ torch.randn(len(logprobs), generator=torch.Generator().manual_seed(0))).backward()
    policy.collect_gradients()
    return {name: master.grad for name, master in policy.masters.items()}, take_gradient(policy)


def assert_equals_plain(policy, scorer, samples):
    """Compare log-probabilities and gradients with a plain pass in fp32, through the same weights."""
    ours, is_exact = scorer(samples), policy.dtype == torch.float32
    plain = policy if is_exact else Policy(copy.deepcopy(policy.model), torch.float32, policy.stop_ids)
    theirs = torch.cat([plain_logprobs(plain.model, s.tokens, s.mask, 0.5) for s in samples])
    torch.testing.assert_close(ours, theirs, atol=2e-4 if is_exact else 0.3, rtol=1e-4)
    found, expected = gradient(policy, ours)[0], gradient(plain, theirs)[0]
    for name, grad in expected.items():
        assert relative_error(found[name], grad) < (2e-4 if is_exact else 0.1), name


@pytest.fixture(autouse=True)
def without_amx(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False)


@pytest.fixture
def ran(monkeypatch):
    counts, run = [], CompiledStack.run
    monkeypatch.setattr(CompiledStack, "run", lambda *arguments: counts.append(len(arguments[2])) or run(*arguments))
    return counts


@pytest.mark.parametrize("name", ["llama", "mistral", "qwen2", "qwen3", "gemma3_text"])
@pytest.mark.parametrize(("lora", "dtype"), [(None, FP32), ([], FP32), (None, BF16), (["up_proj", "v_proj"], BF16)])
def test_each_weights_gradient_equals_a_plain_pass_with_no_token_run_again(name, lora, dtype, ran):
    policy = make_policy(name, lora, stop_ids=[3], dtype=dtype)
    scorer, samples = sample_and_score(policy)
    ran.clear()
    assert_equals_plain(policy, scorer, samples)
    assert not ran
    assert_equals_plain(policy, scorer, samples[:5] + make_samples())
    assert ran


@pytest.mark.parametrize(("wide", "dtype"), [(8, FP32), (16, FP32), (8, BF16)])  # 16 is for AVX-512.
@pytest.mark.parametrize(
    "shape",
    [
        {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 24, "attention_bias": True, "mlp_bias": True},
        {"num_attention_heads": 7, "num_key_value_heads": 1, "hidden_size": 56, "tie_word_embeddings": False},
    ],
)
def test_other_shapes_threads_and_register_widths(shape, wide, dtype, monkeypatch):
    monkeypatch.setattr(kernels, "FLAGS", [*kernels.FLAGS, f"-DWIDE={wide}"])
    library = kernels.library.__wrapped__(dtype)
    monkeypatch.setattr(kernels, "library", lambda _: library)
    monkeypatch.setattr(kernels, "outruns_blas", lambda: wide == 16)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    policy = Policy(make_model("llama", **shape), dtype, frozenset([3]))
    scorer, samples = sample_and_score(policy)
    assert make_engine(policy, 100).training_pass
    assert_equals_plain(policy, scorer, samples + make_samples())


@pytest.mark.parametrize(("name", "dtype"), [("qwen3", FP32), ("gemma3_text", BF16)])
def test_the_gradient_is_the_same_to_the_bit_whatever_was_saved(name, dtype, ran, monkeypatch):
    monkeypatch.setattr(lm_head, "CHUNK_LOGITS", {False: 40 * 7})
    policy, results = make_policy(name, stop_ids=[3], dtype=dtype), []
    for sizes in ((1000, 1000), (60, 20), (0, 0), (1000, 1000, False)):
        scorer, samples = sample_and_score(policy, *sizes)
        ran.clear()
        results.append((gradient(policy, scorer(samples))[1], sum(ran)))
    (whole, none), (_, some), (_, every), (_, evaluated) = results
    assert none == 0 < some == every - 60
    assert evaluated == every
    assert all(torch.equal(found, whole) for found, _ in results)


def test_saved_activations_are_not_used_after_an_update_nor_for_other_weights():
    policy = make_policy("qwen2", lora=[], stop_ids=[3])
    scorer, samples = sample_and_score(policy)
    reference, before = policy.snapshot(), torch.cat(scorer.each(samples))
    optimizer = Optimizer(policy)
    optimizer.backward(scorer(samples).sum())
    optimizer.step(0.05)
    assert relative_error(torch.cat(scorer.each(samples)), before) > 0.1
    assert_equals_plain(policy, scorer, samples)
    with policy.using_weights(reference):
        torch.testing.assert_close(torch.cat(scorer.each(samples)), before, atol=2e-4, rtol=1e-4)


def test_a_frozen_weight_gets_no_gradient():
    model = make_model("qwen2")
    frozen = [model.base_model.embed_tokens, model.base_model.layers[0], model.base_model.layers[1].self_attn.k_proj]
    for module in frozen:
        module.requires_grad_(False)
    policy = Policy(model, torch.float32, frozenset([3]))
    assert_equals_plain(policy, *sample_and_score(policy))
    assert all(weight.grad is None for weight in model.parameters())


def test_a_run_trains_on_its_samplers_activations(tmp_path, ran, monkeypatch):
    updates, update = [], etude.learner.learner.Learner.update

    def watched(learner, samples):
        before, result = sum(ran), update(learner, samples)
        updates.append((sum(ran) - before, result.metrics["sampler_gap"]))
        return result

    monkeypatch.setattr(etude.learner.learner.Learner, "update", watched)
    data, rollout = [{"prompt": "1+1="}, {"prompt": "2+3="}], {"problems": 2, "max_tokens": 5}
    etude.train(model="tiny", data=data, reward=lambda completion: hash(completion) % 5, rollout=rollout, steps=2)
    assert updates == [(0, pytest.approx(0, abs=1e-5))] * 2
