"""`optim.lr=auto`, against how far the policy really moved."""

import random
from dataclasses import replace

import pytest
import torch
from small_runs import lay_out
from tiny_models import make_learner, make_model, make_policy, make_samples, plain_logprobs

import etude
from etude.algorithms.objectives import OBJECTIVES
from etude.config import load_config
from etude.learner import optimizer
from etude.learner.steering import MAX_MULTIPLIER, STEP_SHARE, Slopes, SteeredRate, advantage_mass
from etude.models.policy import Policy

# Small enough for the first order to be exact.
TARGET = 0.01


def steered(policy, objective="rloo"):
    return make_learner(policy, OBJECTIVES[objective](), lr=1.0, steering=SteeredRate(TARGET))


def distinct(seed, scale=1.0):
    samples = {tuple(sample.tokens): sample for sample in make_samples(seed)}.values()
    return [replace(sample, advantage=scale * sample.advantage, version=seed) for sample in samples]


@torch.no_grad()
def logprobs(policy, samples):
    return torch.stack([plain_logprobs(policy.model, sample.tokens, sample.mask).sum() for sample in samples]).cpu()


@pytest.mark.parametrize("lora", [None, []], ids=["whole", "lora"])
@pytest.mark.parametrize("objective", ["rloo", "grpo", "dapo"])
def test_the_reported_move_is_the_one_that_plain_forward_passes_measure(objective, lora):
    policy = make_policy(lora=lora)
    learner = steered(policy, objective)
    for step in range(4):
        samples = distinct(step)
        weights = torch.tensor([s.advantage / (sum(s.mask) if objective == "grpo" else 1) for s in samples])
        before = logprobs(policy, samples)
        moved = learner.update(samples).metrics["moved"]
        measured = float((logprobs(policy, samples) - before) @ weights / weights.abs().sum())
        assert moved == pytest.approx(measured, rel=0.03)
        furthest = MAX_MULTIPLIER * STEP_SHARE * TARGET  # A random model is as unsure as can be.
        assert moved == pytest.approx(furthest) if step == 0 else moved <= furthest * 1.001


def test_a_sample_of_a_wide_models_columns_gives_about_the_rate_of_all(monkeypatch):
    def first_rate():
        policy = Policy(make_model(hidden_size=512, intermediate_size=512), torch.float32, frozenset())
        return steered(policy).update(distinct(0)).metrics["lr"]

    sampled = first_rate()
    monkeypatch.setattr(optimizer, "THINNING", 1)
    assert sampled != first_rate() == pytest.approx(sampled, rel=0.1)


def test_the_rate_does_not_depend_on_the_rewards_scale():
    def rates(scale):
        learner = steered(make_policy())
        return [learner.update(distinct(step, scale)).metrics["lr"] for step in range(3)]

    assert rates(1000) == pytest.approx(rates(1), rel=0.01)
    assert rates(0.001) == pytest.approx(rates(1), rel=0.3)  # Here no gradient is clipped.


def test_batches_that_teach_next_to_nothing_do_not_raise_the_rate():
    steering = SteeredRate()
    steering.steer(1.0, Slopes(1000.0, 100.0))
    usual = steering.rate
    for _ in range(10):
        steering.steer(1e-3, Slopes(1e-3, 1e-4))
        steering.steer(0.0, Slopes(0.0, 0.0))
    assert steering.rate == pytest.approx(usual, rel=0.05)


def test_an_unsure_policy_moves_further_until_it_has_once_been_sure():
    def moves(steering, surprisals):
        return [steering.steer(1.0, Slopes(1.0, 1.0), each) / (STEP_SHARE * TARGET) for each in surprisals]

    steering, resumed = SteeredRate(TARGET), SteeredRate(TARGET)
    assert moves(steering, [9.0, 1.0, 1.4]) == pytest.approx([3, 2, 2])
    resumed.restore(steering.state())
    assert moves(resumed, [9.0, 0.1, 9.0]) == pytest.approx([2, 1, 1])


def test_equal_replies_with_noisy_rewards_cancel_and_long_ones_may_move_further():
    assert advantage_mass([([1, 2], 1, 0.5), ([1, 2], 1, -0.5), ([1, 3], 1, -0.25)]) == 0.25
    assert advantage_mass([([1], 256, 1.0)]) == 2


def test_auto_is_the_default_and_a_number_is_that_rate():
    assert load_config({}).optim.lr == load_config({"optim.lora_rank": 8}).optim.lr == "auto"
    job = lay_out()
    assert {row["lr"] for row in etude.train(job, steps=2, out="fixed").metrics[1:]} == {1e-3}
    plain, warmed = (
        etude.train(job, steps=1, out=f"auto-{steps}", optim={"lr": None, "warmup_steps": steps}).metrics[1]
        for steps in (0, 4)
    )
    assert warmed["lr"] == pytest.approx(plain["lr"] / 4)
    assert plain["moved"] > 0


def test_it_learns_from_scratch_with_nothing_set():
    rng = random.Random(0)
    rows = [{"prompt": f"{rng.randrange(100)}?"} for _ in range(50)]
    settings = {"model": "tiny", "data": rows, "rollout": {"problems": 4, "max_tokens": 2}, "steps": 25}
    metrics = etude.train(**settings, reward=lambda completion: float("7" in completion)).metrics
    assert metrics[0]["reward"] < 0.3 < 0.8 < metrics[-1]["reward"]
