"""Rollouts that join a running batch get the tokens that they would get alone."""

import copy
import random
from collections import deque
from dataclasses import replace

import pytest
import torch
from stand_in import T4, stand_in
from tiny_models import DEVICE, make_model, make_policy, random_tokens, watch_tokens

from etude.engines import make_engine
from etude.engines.live import LiveRollout
from etude.models.policy import Policy
from etude.types import Rollout, Sampling

SAMPLINGS = [Sampling(12, 0.0), Sampling(12, 0.5), Sampling(9, 1.0, top_k=5), Sampling(12, 1.0, top_p=0.7)]
OPENING = random_tokens(random.Random(0), 20, 20)


def live_rollouts(count=12):
    """Each prompt is asked three times, with other settings for sampling."""
    prompts = [OPENING + random_tokens(random.Random(number // 3), 2, 6) for number in range(count)]
    return [LiveRollout(prompt, seed, sampling=SAMPLINGS[seed % 4]) for seed, prompt in enumerate(prompts)]


def trickling(waiting):
    """One rollout arrives before every second step."""
    steps = iter(range(10_000))
    return lambda fits: [waiting.popleft()] if next(steps) % 2 and waiting and fits(waiting[0]) else []


def serve(engine, rollouts):
    """Returns the number of batches."""
    waiting, batches = deque(rollouts), 0
    while waiting:
        engine.generate([first := waiting.popleft()], first.sampling, arrivals=trickling(waiting))
        batches += 1
    return batches


def assert_as_if_alone(policy, rollouts):
    engine = make_engine(policy, 10_000)
    for live in rollouts:
        engine.generate([alone := Rollout(live.prompt, live.seed)], live.sampling)
        assert (live.tokens, live.logprobs) == (alone.tokens, pytest.approx(alone.logprobs, abs=5e-4))


@pytest.mark.parametrize(("name", "burst"), [("llama", 1), ("gpt2", 8), ("qwen3_5_text", 8)])
@pytest.mark.parametrize("cache_tokens", [70, 10_000])
def test_arrivals_join_the_batch_with_their_own_sampling(name, burst, cache_tokens, monkeypatch):
    monkeypatch.setattr("etude.engines.scheduler.EXPECTED_TOKENS", 2)  # So that replies outgrow the cache.
    monkeypatch.setattr("etude.engines.paged.backend.PAGE", 4)
    policy, rollouts = make_policy(name), live_rollouts()
    engine = make_engine(policy, cache_tokens)
    engine.scheduler.backend.max_burst = burst
    assert serve(engine, rollouts) == 1
    assert_as_if_alone(policy, rollouts)


def test_a_common_beginning_is_run_once_for_all_that_arrive(monkeypatch):
    engine, ran, rollouts = make_engine(make_policy("llama"), 10_000), [], live_rollouts()
    watch_tokens(monkeypatch, ran.append)
    serve(engine, rollouts)
    assert 0 < sum(ran) <= len(OPENING) + sum(len(r.prompt) - len(OPENING) + len(r.tokens) for r in rollouts)


def test_a_rollout_that_would_leave_the_batchs_rotary_regime_waits_for_the_next():
    rope = {"rope_type": "longrope", "factor": 2.0, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    model = make_model("llama", rope_parameters=rope | {"original_max_position_embeddings": 72})
    policy, rollouts = Policy(model, torch.float32, frozenset()), live_rollouts(5)
    rollouts[2] = replace(rollouts[2], prompt=(OPENING * 4)[:68])
    assert serve(make_engine(policy, 10_000), rollouts) == 3
    assert_as_if_alone(policy, rollouts)


@pytest.mark.skipif(DEVICE != "cpu", reason="the other tests run on the real device")
def test_a_mixed_batch_keeps_to_its_device_and_adds_no_sync():
    model, rollouts = make_model("llama"), live_rollouts(5)
    with stand_in(T4):
        serve(make_engine(Policy(copy.deepcopy(model).to("cuda"), torch.float32, frozenset()), 10_000), rollouts)
    assert_as_if_alone(Policy(model, torch.float32, frozenset()), rollouts)
