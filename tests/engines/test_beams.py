"""Distinct replies, against an enumeration of every reply."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from tiny_models import DEVICE, make_policy

from etude.engines import make_engine
from etude.types import Rollout, Sampling

STOPS, PROMPT = (3, 4), [9, 7, 8]
DISTINCT = Sampling(6, temperature=0.25, distinct=True)
KINDS = ["llama", "llama paged", "gpt2", "qwen3_5_text"]


@pytest.fixture
def open_engine(monkeypatch):
    def opened(kind, cache_tokens=10_000, stop_ids=STOPS):
        name, *paged = kind.split()
        monkeypatch.setattr("etude.engines.paged.backend.PAGE", 4)
        if paged:
            monkeypatch.setattr("etude.engines.kernels.library", lambda _: None)
        policy = make_policy(name, stop_ids=stop_ids)
        engine = make_engine(policy, cache_tokens)
        engine.scheduler.backend.max_burst = 8 if paged else engine.scheduler.backend.max_burst
        return policy, engine

    return opened


def draw(engine, prompts, size, sampling=DISTINCT, first=0):
    groups = [
        [Rollout(prompt, size * number + place, problem_index=number) for place in range(size)]
        for number, prompt in enumerate(prompts, first)
    ]
    engine.generate([rollout for group in groups for rollout in group], sampling)
    return groups


def replies(groups):
    return [[tuple(rollout.tokens) for rollout in group] for group in groups]


@torch.no_grad()
def logprobs_after(policy, tokens, sampling):
    logits = policy.model(torch.tensor([tokens], device=DEVICE)).logits[0]
    return (logits.double() / sampling.temperature).log_softmax(-1)


def every_reply(policy, sampling, reply=(), chance=1.0):
    """Each reply's probability, after the cut to the top k tokens."""
    if len(reply) == sampling.max_tokens or (reply and reply[-1] in policy.stop_ids):
        return {reply: chance}
    likeliest, tokens = logprobs_after(policy, PROMPT + list(reply), sampling)[-1].topk(sampling.top_k)
    branches = zip(tokens.tolist(), likeliest.softmax(0).tolist(), strict=True)
    return {k: v for t, p in branches for k, v in every_reply(policy, sampling, (*reply, t), chance * p).items()}


@pytest.mark.parametrize("kind", KINDS)
def test_a_groups_replies_differ_and_have_the_models_log_probabilities(open_engine, kind):
    policy, engine = open_engine(kind)
    groups = draw(engine, [PROMPT, [9, 7, 5, 6], [11]], 8)
    assert [len(set(group)) for group in replies(groups)] == [8] * 3
    for rollout in (rollout for group in groups for rollout in group):
        table = logprobs_after(policy, rollout.prompt + rollout.tokens, DISTINCT)[len(rollout.prompt) - 1 :]
        assert rollout.logprobs == pytest.approx([float(table[i, t]) for i, t in enumerate(rollout.tokens)], abs=5e-4)
        assert rollout.finish == ("stop" if rollout.tokens[-1] in STOPS else "length")
        assert not set(rollout.tokens[:-1]) & set(STOPS)
        assert rollout.is_distinct
        assert rollout.history is None


@pytest.mark.parametrize("kind", KINDS)
def test_a_groups_replies_depend_on_neither_its_batch_nor_the_caches_size(open_engine, kind):
    prompts = [PROMPT, [9, 7, 5, 6], PROMPT]
    together = replies(draw(open_engine(kind)[1], prompts, 6))
    assert together[0] != together[2]
    cramped = open_engine(kind, cache_tokens=24)[1]
    assert [replies(draw(cramped, [prompt], 6, first=n))[0] for n, prompt in enumerate(prompts)] == together


@pytest.mark.parametrize("kind", ["llama", "llama paged"])
def test_it_is_an_exact_sample_without_replacement_whose_weights_are_unbiased(open_engine, kind):
    sampling, size, count = Sampling(3, temperature=0.05, top_k=3, distinct=True), 4, 1500
    first_tokens = logprobs_after(make_policy("llama"), PROMPT, sampling)[-1].topk(2).indices
    policy, engine = open_engine(kind, stop_ids=(int(first_tokens[1]),))  # So that replies differ in length.
    exact = every_reply(policy, sampling)
    chances = np.array(list(exact.values()))
    assert chances.max() > 20 * chances.min()
    assert len({len(reply) for reply in exact}) > 1
    rng = np.random.default_rng(0)
    one_by_one = np.array([rng.choice(len(exact), size, replace=False, p=chances) for _ in range(10_000)])
    inclusion = np.bincount(one_by_one.ravel(), minlength=len(exact)) / len(one_by_one)

    groups, weights = draw(engine, [PROMPT] * count, size, sampling), Counter()
    for rollout in (rollout for group in groups for rollout in group):
        weights[tuple(rollout.tokens)] += rollout.weight / size / count
    seen, firsts = Counter(r for group in replies(groups) for r in group), Counter(g[0] for g in replies(groups))
    assert seen.keys() <= exact.keys()
    assert [seen[reply] / count for reply in exact] == pytest.approx(inclusion, abs=0.045)
    assert [firsts[reply] / count for reply in exact] == pytest.approx(chances, abs=0.04)
    assert [weights[reply] for reply in exact] == pytest.approx(chances, abs=0.015)


def test_rollouts_share_the_replies_when_there_are_too_few(open_engine):
    policy, engine = open_engine("llama")
    sampling = replace(DISTINCT, max_tokens=1, top_k=3)
    [group], weights = draw(engine, [PROMPT], 8, sampling), Counter()
    for rollout in group:
        weights[tuple(rollout.tokens)] += rollout.weight / 8
    assert dict(weights) == pytest.approx(every_reply(policy, sampling), abs=1e-4)


def test_a_stop_string_ends_a_reply_that_branched_at_it(open_engine):
    policy, engine = open_engine("llama", stop_ids=())
    policy.decode = lambda tokens: "".join("x" if token % 2 else "." for token in tokens)
    for rollout in draw(engine, [PROMPT], 32, replace(DISTINCT, stop=(".",)))[0]:
        assert policy.decode(rollout.tokens).find(".") == (len(rollout.tokens) - 1 if rollout.stopped_by_text else -1)
        assert rollout.finish == ("stop" if rollout.stopped_by_text else "length")


def test_long_replies_whose_probabilities_underflow_count_alike(open_engine):
    [group] = draw(open_engine("llama", stop_ids=())[1], [PROMPT], 3, Sampling(250, distinct=True))
    assert max(sum(rollout.logprobs) for rollout in group) < -750
    assert len({rollout.weight for rollout in group}) == 1
    assert 0.1 < group[0].weight < 10
