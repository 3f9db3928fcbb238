"""Sampling against a plain forward pass."""

import random

import pytest
import torch
from tiny_models import (
    ARCHITECTURES,
    DEVICE,
    make_learner,
    make_policy,
    make_samples,
    plain_logprobs,
    random_tokens,
    watch_tokens,
)

from etude.engines import make_engine
from etude.errors import EtudeError
from etude.types import Rollout, Sampling

STOPS = (3, 4, 5)
SAMPLING = Sampling(14, temperature=0.6)


def make_rollouts(groups=4, size=3):
    rng = random.Random(0)
    prompts = [[9], *([1, 2, *random_tokens(rng, 1, 12)] for _ in range(groups - 1))]
    return [Rollout(prompt, seed=100 * number + i) for number, prompt in enumerate(prompts) for i in range(size)]


def sampled(policy, sampling=SAMPLING, cache_tokens=10_000, engine=None):
    rollouts = make_rollouts()
    (engine or make_engine(policy, cache_tokens)).generate(rollouts, sampling)
    return rollouts


def assert_agree(policy, rollouts, temperature=0.6, tolerance=2e-4):
    for rollout in rollouts:
        mask = [False] * len(rollout.prompt) + [True] * len(rollout.tokens)
        plain = plain_logprobs(policy.model, rollout.prompt + rollout.tokens, mask, temperature)
        assert rollout.logprobs == pytest.approx(plain.tolist(), abs=tolerance)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_architecture_samples_from_its_own_distribution(name):
    policy = make_policy(name, stop_ids=STOPS)
    engine = make_engine(policy, 200)  # Too small for all at once, so rows leave and enter.
    assert bool(getattr(engine, "fused", None)) == (ARCHITECTURES[name][1] == "fused")
    rollouts = sampled(policy, engine=engine)
    assert len({len(rollout.tokens) for rollout in rollouts}) > 1
    assert_agree(policy, rollouts)


@pytest.mark.parametrize("name", ["llama", "mistral", "gpt2"])
def test_sampling_without_a_compiler(name, monkeypatch):
    monkeypatch.setattr("etude.engines.kernels.library", lambda _: None)
    policy = make_policy(name, stop_ids=STOPS)
    assert_agree(policy, sampled(policy, cache_tokens=200))


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma3_text"])
def test_bf16_sampling_stays_near_a_plain_pass(name):
    policy = make_policy(name, stop_ids=STOPS, dtype=torch.bfloat16)
    assert_agree(policy, sampled(policy, Sampling(14), cache_tokens=400), temperature=1, tolerance=0.15)


@pytest.mark.parametrize("name", ["llama", "gpt2", "bloom"])
def test_greedy_equals_generate(name):
    policy = make_policy(name)
    for rollout in sampled(policy, Sampling(8, temperature=0)):
        prompt = torch.tensor([rollout.prompt], device=DEVICE)
        theirs = policy.model.generate(prompt, max_new_tokens=8, do_sample=False, pad_token_id=0)
        assert rollout.prompt + rollout.tokens == theirs[0].tolist()


@pytest.mark.parametrize("name", ["llama", "bloom"])
def test_each_stop_id_ends_a_reply_and_is_not_truncation(name):
    rollouts = make_rollouts(size=40)
    make_engine(make_policy(name, stop_ids=STOPS), 10_000).generate(rollouts, Sampling(6, temperature=2))
    assert {rollout.tokens[-1] for rollout in rollouts if rollout.finish == "stop"} == set(STOPS)
    assert any(rollout.finish == "stop" and len(rollout.tokens) == 6 for rollout in rollouts)
    for rollout in rollouts:
        assert not set(rollout.tokens[:-1]) & set(STOPS)
        assert (rollout.finish == "length") == (rollout.tokens[-1] not in STOPS)


@pytest.mark.parametrize("name", ["llama", "gpt2", "bloom"])
def test_tokens_depend_on_the_seed_and_not_on_batching_or_pauses(name):
    policy = make_policy(name, stop_ids=STOPS)
    whole = [rollout.tokens for rollout in sampled(policy)]
    assert len(set(map(tuple, whole))) > 8
    assert [rollout.tokens for rollout in sampled(policy, cache_tokens=1)] == whole

    split = make_rollouts()
    for worker in (split[::2], split[1::2]):
        make_engine(policy, 10_000).generate(worker, SAMPLING)
    assert [rollout.tokens for rollout in split] == whole

    paused, engine = make_rollouts(), make_engine(policy, 10_000)
    engine.generate(paused, SAMPLING, pause_at=3)
    assert [rollout.tokens for rollout in paused] == [tokens[:3] for tokens in whole]
    assert [rollout.finish is None for rollout in paused] == [len(tokens) > 3 for tokens in whole]
    engine.generate(paused, SAMPLING)
    assert [rollout.tokens for rollout in paused] == whole
    assert_agree(policy, paused)


@pytest.mark.parametrize("name", ["llama", "qwen3", "gpt2", "bloom", "mamba"])
@pytest.mark.parametrize("cache_tokens", [30, 100, 10_000])  # Room for few, some or all of the paused rollouts.
def test_paused_rollouts_show_their_hidden_state_and_any_of_them_can_go_on(name, cache_tokens):
    policy = make_policy(name, stop_ids=STOPS)
    whole, rollouts, engine = sampled(policy), make_rollouts(), make_engine(policy, cache_tokens)
    for pause_at in (0, 1, 4):
        engine.generate(rollouts, SAMPLING, pause_at)
        assert [r.tokens for r in rollouts] == [r.tokens[:pause_at] for r in whole]
        for rollout in (rollout for rollout in rollouts if rollout.finish is None):
            read = torch.tensor([rollout.prompt + rollout.tokens[:-1]], device=DEVICE)
            plain = policy.network.base_model(input_ids=read)[0][0, -1]
            assert rollout.hidden == pytest.approx(plain.tolist(), abs=2e-4)
    engine.generate(rollouts[1::2], SAMPLING)
    assert [r.tokens for r in rollouts[1::2]] == [r.tokens for r in whole[1::2]]
    assert all(len(rollout.tokens) <= 4 for rollout in rollouts[::2])
    assert_agree(policy, rollouts)


@pytest.mark.skipif(DEVICE != "cpu", reason="an accelerator looks for finished rows only every few tokens")
def test_finishing_runs_no_token_twice_and_abandoned_rollouts_cost_nothing(monkeypatch):
    policy = make_policy("gpt2", stop_ids=STOPS)
    rollouts, engine, seen = make_rollouts(), make_engine(policy, 10_000), []
    engine.generate(rollouts, SAMPLING, pause_at=3)
    watch_tokens(monkeypatch, seen.append)
    before = sum(len(rollout.tokens) for rollout in rollouts)
    engine.generate(rollouts[::2], SAMPLING)
    assert sum(seen) == sum(len(rollout.tokens) for rollout in rollouts) - before > 0


def test_a_pause_does_not_keep_the_cache_of_old_weights():
    policy = make_policy()
    rollouts, engine = make_rollouts(), make_engine(policy, 10_000)
    engine.generate(rollouts, SAMPLING, pause_at=0)
    make_learner(policy, lr=0.05).update(make_samples())
    engine.sync(1)
    engine.generate(rollouts, SAMPLING)
    assert_agree(policy, rollouts)


@pytest.mark.parametrize("lora", [None, [], ["gate_proj", "up_proj"], ["up_proj", "v_proj"]])
def test_after_a_sync_the_same_prompt_is_sampled_from_the_new_weights(lora):
    policy = make_policy("qwen2", lora=lora, stop_ids=STOPS)
    engine, learner = make_engine(policy, 10_000), make_learner(policy, lr=0.05)
    assert engine.fused
    before = sampled(policy, engine=engine)
    learner.update(make_samples())
    engine.sync(learner.version)
    after = sampled(policy, engine=engine)
    assert [rollout.logprobs[0] for rollout in after] != pytest.approx([r.logprobs[0] for r in before], abs=1e-2)
    assert {rollout.version for rollout in after} == {1}
    assert_agree(policy, after)


@pytest.mark.parametrize("name", ["gpt2", "bloom"])
def test_a_reply_stops_at_the_last_position(name):
    rollouts = [Rollout([1] * 125, 0), Rollout([2], 1)]
    make_engine(make_policy(name, context=128), 10_000).generate(rollouts, Sampling(10))
    assert [(len(rollout.tokens), rollout.finish) for rollout in rollouts] == [(3, "length"), (10, "length")]


def test_the_models_own_sampling_defaults_are_not_used():
    policy = make_policy("bloom")
    policy.model.generation_config.update(repetition_penalty=3.0, suppress_tokens=[1, 2], num_beams=2)
    assert_agree(policy, sampled(policy))
    assert policy.model.generation_config.repetition_penalty == 3.0


def test_each_prompt_and_shared_beginning_runs_once_and_finished_rows_cost_nothing(monkeypatch):
    policy = make_policy("gpt2", stop_ids=STOPS)
    engine, seen = make_engine(policy, 10_000), []
    watch_tokens(monkeypatch, seen.append)
    rollouts = sampled(policy, engine=engine)
    prefixes = {tuple(r.prompt[:end]) for r in rollouts for end in range(1, len(r.prompt) + 1)}
    assert seen[0] == len(prefixes)
    if DEVICE == "cpu":  # An accelerator looks for finished rows only every few tokens.
        distinct = {(*r.prompt, -1, *r.tokens[:end]) for r in rollouts for end in range(1, len(r.tokens))}
        assert sum(seen[1:]) == len(distinct) < sum(len(rollout.tokens) - 1 for rollout in rollouts)


def test_nan_output_is_a_clear_error():
    policy = make_policy()
    engine = make_engine(policy, 1000)
    policy.network.base_model.norm.weight.data.fill_(torch.nan)
    with pytest.raises(EtudeError, match="NaN"):
        sampled(policy, engine=engine)
