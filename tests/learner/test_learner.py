"""Objectives against slow versions written from their definitions, and the optimiser."""

import itertools
import math
from dataclasses import replace

import pytest
import torch
from helpers import DR_GRPO, GRPO, RLOO
from tiny_models import (
    DEVICE,
    VOCABULARY,
    make_learner,
    make_policy,
    make_samples,
    plain_logprobs,
    relative_error,
    take_gradient,
    watch_tokens,
)

from etude.algorithms.credit import credit
from etude.algorithms.objectives import OBJECTIVES
from etude.engines import make_engine
from etude.learner.correction import kl_estimate
from etude.learner.optimizer import Optimizer
from etude.learner.schedule import Schedule
from etude.learner.scoring import Scorer
from etude.types import Group, Rollout, Sample, Sampling


def slow_loss(name, model, samples, on_policy, kl=0.0, references=None):
    low, high = {"dapo": (0.2, 0.28), "gspo": (3e-4, 4e-4)}.get(name, (0.2, 0.2))
    total = 0
    for sample in samples:
        new = plain_logprobs(model, sample.tokens, sample.mask)
        change = new - (new.detach() if on_policy else torch.tensor(sample.logprobs, device=DEVICE))
        ratio = {"rloo": change.sum(), "gspo": change.mean()}.get(name, change).exp()
        gain = torch.minimum(ratio * sample.advantage, ratio.clamp(1 - low, 1 + high) * sample.advantage).sum()
        if name == "gspo":
            gain = gain * len(new)
        if kl:
            odds = (references[sample] - new).exp()
            gain = gain - kl * (odds - odds.log() - 1).sum()
        total -= (
            gain
            / {
                "rloo": len(samples),
                "grpo": len(samples) * len(new),
                "gspo": len(samples) * len(new),
                "dr-grpo": len(samples) * 12,
                "dapo": sum(sum(other.mask) for other in samples),
            }[name]
        )
    return total


def nearby_logprobs(policy, samples, seed):
    torch.manual_seed(seed)
    with torch.no_grad():
        exact = [plain_logprobs(policy.model, sample.tokens, sample.mask) for sample in samples]
    return [values + 0.2 * torch.randn_like(values) for values in exact]


def weights_of(policy):
    return torch.cat([master.detach().flatten() for master in policy.masters.values()])


def sampled_batch(policy, sampling):
    rollouts = [Rollout([1, 2, 3], seed, reward=seed % 3) for seed in range(8)]
    make_engine(policy, 1000).generate(rollouts, sampling)
    return [Group(None, rollouts)]


@pytest.mark.parametrize("kl", [0.0, 0.3])
@pytest.mark.parametrize("moved", [False, True])
@pytest.mark.parametrize("name", ["rloo", "grpo", "dr-grpo", "dapo", "gspo"])
def test_loss_and_gradient_equal_the_definition(name, moved, kl):
    policy, samples = make_policy(), make_samples()
    samples[1].advantage = samples[6].advantage = 0.0  # Skipped without a KL term, but still counted.
    for sample, old in zip(samples, nearby_logprobs(policy, samples, 0), strict=True):
        sample.logprobs = old.tolist()
    references = dict(zip(samples, nearby_logprobs(policy, samples, 1), strict=True))
    report = make_learner(policy, OBJECTIVES[name](), kl=kl).accumulate(samples, references, moved)
    ours = take_gradient(policy)
    expected = slow_loss(name, policy.model, samples, not moved, kl, references)
    expected.backward()
    assert report["loss"] == pytest.approx(expected.item(), abs=1e-4)
    assert relative_error(ours, take_gradient(policy)) < 1e-4
    assert (0 < report["clipped"] < 1) == moved


def test_rloo_is_unbiased_by_enumeration():
    """Over every pair of one-token replies, the mean gradient is that of the expected reward."""
    policy, prompt = make_policy(), [1, 2]
    rewards = torch.arange(VOCABULARY, device=DEVICE) % 3 * 1.0
    chances = policy.model(input_ids=torch.tensor([prompt], device=DEVICE)).logits[0, -1].softmax(0)
    (-(chances * rewards).sum()).backward()
    exact = take_gradient(policy)
    samples = []
    for pair in itertools.product(range(VOCABULARY), repeat=2):
        group = Group(None, [Rollout(prompt, 0, [t], [0.0], "stop", reward=rewards[t].item()) for t in pair])
        weight = VOCABULARY**2 * chances[list(pair)].prod().item()
        samples += [replace(s, advantage=s.advantage * weight) for s in credit([group], RLOO)]
    make_learner(policy).accumulate(samples, {})
    assert relative_error(take_gradient(policy), exact) < 1e-3


def test_the_kl_estimate_averages_to_the_true_kl():
    ours, reference = torch.tensor([[0.5, 0.3, 0.2], [0.1, 0.6, 0.3]]).log()
    true = (ours.exp() * (ours - reference)).sum()
    torch.testing.assert_close((ours.exp() * kl_estimate(ours, reference)).sum(), true)


@pytest.mark.parametrize("architecture", ["llama", "bloom"])
@pytest.mark.parametrize("name", OBJECTIVES)
def test_micro_batches_give_the_same_gradient(name, architecture):
    policy, samples = make_policy(architecture), make_samples()
    gradients = {}
    for budget in (1000, 120, 60, 40, 25, 1):
        make_learner(policy, OBJECTIVES[name](), batch_tokens=budget).accumulate(samples, {})
        gradients[len(list(Scorer(policy, 1, budget).batches(samples)))] = take_gradient(policy)
    assert len(gradients) >= 4
    assert all(relative_error(gradient, gradients[1]) < 1e-5 for gradient in gradients.values())


@pytest.mark.parametrize("options", [{"temperature": 0.6}, {"top_p": 0.7}, {"top_k": 3, "temperature": 1.3}])
def test_the_ratio_is_one_before_any_update(options):
    policy, sampling = make_policy(), Sampling(10, **options)
    samples = credit(sampled_batch(policy, sampling), DR_GRPO)
    learner = make_learner(policy, OBJECTIVES["grpo"](), temperature=sampling.temperature)
    assert learner.accumulate(samples, {})["sampler_gap"] < 1e-4
    assert learner.accumulate(samples, {}, moved=True)["clipped"] == 0


def test_a_batch_that_is_all_truncated_and_masked_has_zero_loss():
    policy = make_policy()
    before = weights_of(policy)
    for objective in OBJECTIVES.values():
        samples = credit(sampled_batch(policy, Sampling(4)), DR_GRPO, mask_truncated=True)
        assert make_learner(policy, objective(), kl=0.1).update(samples).metrics["loss"] == 0
    assert torch.equal(weights_of(policy), before)


def test_rollouts_without_advantage_are_not_run(monkeypatch):
    policy, calls = make_policy(), []
    watch_tokens(monkeypatch, calls.append)
    samples = [replace(sample, advantage=0.0) for sample in make_samples()]
    samples[2].advantage = 1.0
    make_learner(policy).update(samples)
    assert calls == [len(samples[2].tokens) - 1]


@pytest.mark.parametrize("lora", [None, []])
def test_bf16_weights_move_at_a_tiny_rate(lora):
    policy = make_policy(lora=lora, dtype=torch.bfloat16)
    learner, before = make_learner(policy, lr=1e-6), weights_of(policy)
    shown_before = torch.cat([weight.detach().flatten() for weight in policy.trained.values()])
    for _ in range(20):
        learner.update([replace(sample, version=learner.version) for sample in make_samples()])
    assert (weights_of(policy) - before).abs().median().item() == pytest.approx(20e-6, rel=0.1)
    shown = torch.cat([weight.detach().flatten() for weight in policy.trained.values()])
    torch.testing.assert_close(shown.float(), weights_of(policy), atol=0, rtol=2**-7)
    assert not torch.equal(shown, shown_before)
    assert {value.dtype for value in learner.state().values() if torch.is_tensor(value)} == {torch.float32}


@pytest.mark.parametrize("lora", [None, []])
def test_kl_starts_at_zero_even_from_a_trained_adapter(lora):
    policy = make_policy(lora=lora)
    learner = make_learner(policy, OBJECTIVES["grpo"](), kl=0.1)
    assert learner.update(make_samples()).metrics["kl"] == pytest.approx(0, abs=1e-9)
    assert learner.update(make_samples()).metrics["kl"] > 1e-3


def test_several_updates_equal_a_plain_training_loop():
    policy, twin = make_policy(), make_policy()
    samples = credit(sampled_batch(policy, Sampling(10)), GRPO)
    update = make_learner(policy, OBJECTIVES["grpo"](), lr=3e-3, epochs=2, minibatches=2).update(samples)
    adam = torch.optim.AdamW(twin.model.parameters(), lr=3e-3, weight_decay=0)
    for part in [samples[:4], samples[4:]] * 2:
        slow_loss("grpo", twin.model, part, on_policy=False).backward()
        torch.nn.utils.clip_grad_norm_(twin.model.parameters(), 1.0)
        adam.step()
        adam.zero_grad()
    start = weights_of(make_policy())
    assert relative_error(weights_of(policy) - start, weights_of(twin) - start) < 1e-2
    assert update.metrics["clipped"] > 0
    assert update.metrics["grad_norm"] > 1  # So clipping was needed.


@pytest.mark.parametrize("options", [{}, {"epochs": 2}, {"minibatches": 3}])
def test_log_ratios_span_the_whole_update_whatever_the_sampler_recorded(options):
    policy, samples = make_policy(), [*make_samples(), Sample([1, 2], [False, False], 1.0)]
    for sample in samples:
        sample.rollout = Rollout([], 0)

    def totals():
        return torch.stack([plain_logprobs(policy.model, s.tokens, s.mask).sum() for s in samples]).detach()

    before = totals()
    update = make_learner(policy, measures_change=True, **options).update(samples)
    found = update.log_ratios([sample.rollout for sample in samples[::-2]])
    assert found == pytest.approx((totals() - before).tolist()[::-2], abs=1e-3)


def test_a_nan_gradient_is_refused_and_leaves_the_weights():
    policy = make_policy()
    before, optimizer = weights_of(policy), Optimizer(policy)
    optimizer.backward(next(iter(policy.trained.values())).sum() * math.nan)
    assert math.isnan(optimizer.step(0.1))
    assert torch.equal(weights_of(policy), before)


@pytest.mark.parametrize(
    ("shape", "rates"),
    [
        ("constant", [1, 2, 2, 2, 2, 2]),
        ("linear", [1, 2, 2, 1.5, 1, 0.5]),
        ("cosine", [1, 2, 2, 1 + 0.5**0.5, 1, 1 - 0.5**0.5]),
    ],
)
def test_schedules(shape, rates):
    assert [Schedule(2.0, 6, shape, warmup=2)(done) for done in range(6)] == pytest.approx(rates)
