"""Decoding a group as a tree, against decoding each rollout alone and with no cache."""

import gc
import random
from dataclasses import replace

import numpy as np
import psutil
import pytest
import torch
from tiny_models import (
    DEVICE,
    make_learner,
    make_model,
    make_policy,
    make_samples,
    needs_gcc,
    random_tokens,
    watch_tokens,
)

from etude.engines import make_engine
from etude.engines.prefix_tree import PrefixTree
from etude.engines.sampler import choose
from etude.learner.scoring import Scorer
from etude.models.policy import Policy
from etude.types import Rollout, Sample, Sampling

STOPS = (3, 4)
# Cold, so that a group's replies begin alike.
SAMPLING = Sampling(10, temperature=0.25)
KINDS = ["llama", "mistral", "gpt2", "llama in bursts", "gpt2 in bursts", "qwen3_5_text", "qwen3_5_text in bursts"]


@pytest.fixture
def open_engine(monkeypatch):
    """'in bursts' decodes as an accelerator does, with any batch large enough to share rows."""

    def opened(kind, cache_tokens=10_000):
        name, *bursts = kind.split(" in ")
        monkeypatch.setattr("etude.engines.scheduler.SHARING_FROM", 0)
        monkeypatch.setattr("etude.engines.scheduler.EXPECTED_TOKENS", 2)  # So that replies outgrow the cache.
        monkeypatch.setattr("etude.engines.paged.backend.PAGE", 4)
        if bursts:
            monkeypatch.setattr("etude.engines.kernels.library", lambda _: None)
        policy = make_policy(name, stop_ids=STOPS)
        engine, ran = make_engine(policy, cache_tokens), []
        if bursts:
            engine.scheduler.backend.max_burst = 8
        watch_tokens(monkeypatch, ran.append)
        return policy, engine, ran

    return opened


def make_groups(opening=2, groups=4, size=8, seed=0):
    common, rng = random_tokens(random.Random(0), opening, opening), random.Random(seed)
    prompts = [common + random_tokens(rng, 2, 9) for _ in range(groups)]
    return [Rollout(prompt, 100 * number + i) for number, prompt in enumerate(prompts) for i in range(size)]


@torch.no_grad()
def assert_as_if_alone(policy, rollouts, sampling=SAMPLING):
    for rollout in rollouts:
        logits = policy.model(torch.tensor([rollout.prompt + rollout.tokens], device=DEVICE)).logits[0]
        draws = 1 - np.random.default_rng(rollout.seed).random(len(rollout.tokens), dtype=np.float32)
        tokens, logprobs = choose(logits[len(rollout.prompt) - 1 : -1], torch.tensor(draws, device=DEVICE), sampling)
        assert (rollout.tokens, rollout.logprobs) == (tokens.tolist(), pytest.approx(logprobs.tolist(), abs=5e-4))
        assert rollout.tokens[-1] in STOPS or len(rollout.tokens) == sampling.max_tokens


def distinct_tokens(rollouts):
    """The number of distinct tokens that must be run. A rollout's last token is not one."""
    sequences = [rollout.prompt + rollout.tokens[:-1] for rollout in rollouts]
    return len({tuple(sequence[:end]) for sequence in sequences for end in range(1, len(sequence) + 1)})


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("cache_tokens", [1, 120, 10_000])
@pytest.mark.parametrize("pauses", [(), (0, 2, 5)])
def test_a_tree_gives_plain_decodings_tokens_and_logprobs(kind, cache_tokens, pauses, open_engine):
    (policy, engine, _), rollouts = open_engine(kind, cache_tokens), make_groups()
    for pause_at in (*pauses, None):
        engine.generate(rollouts, SAMPLING, pause_at)
    assert 4 < len({(*rollout.prompt, *rollout.tokens[:2]) for rollout in rollouts}) < len(rollouts)
    assert_as_if_alone(policy, rollouts)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("cache_tokens", [150, 10_000])
def test_so_it_does_after_a_tools_result_and_in_a_new_engine(kind, cache_tokens, open_engine):
    (policy, engine, _), rollouts = open_engine(kind, cache_tokens), make_groups()
    for turn in range(3):
        for rollout in rollouts:
            rollout.keeps_history = True
        engine.generate(rollouts, SAMPLING, pause_at=2)
        engine = make_engine(policy, cache_tokens) if turn == 2 else engine
        engine.generate(rollouts, SAMPLING)
        assert_as_if_alone(policy, rollouts)
        rollouts = [Rollout([*r.prompt, *r.tokens, 9, 9], r.seed + 1000, history=r.history) for r in rollouts]


def test_bursts_share_rows_while_that_saves_enough_of_them(open_engine):
    (_, engine, ran), rollouts = open_engine("gpt2 in bursts"), make_groups()
    engine.generate(rollouts, SAMPLING)
    assert ran[1] == len({(*r.prompt, r.tokens[0]) for r in rollouts if len(r.tokens) > 1}) < len(rollouts) / 2


@pytest.mark.parametrize("kind", KINDS)
def test_a_common_beginning_is_kept_until_the_weights_change(kind, open_engine):
    policy, engine, ran = open_engine(kind)

    def prompt_tokens_run(seed):
        ran.clear()
        rollouts = make_groups(opening=70, seed=seed)
        engine.generate(rollouts, SAMPLING, pause_at=0)
        count = sum(ran)
        engine.generate(rollouts, SAMPLING)
        assert_as_if_alone(policy, rollouts[::5])
        return count

    assert prompt_tokens_run(1) > 70 > 45 > prompt_tokens_run(2)
    make_learner(policy, lr=0.05).update(make_samples())
    engine.sync(1)
    assert prompt_tokens_run(3) > 70


@pytest.mark.parametrize("kind", ["gpt2", "qwen3_5_text"])
@pytest.mark.skipif(DEVICE != "cpu", reason="a graph runs its tokens unseen, and a burst runs past a reply's end")
def test_a_pause_and_a_later_turn_run_no_token_twice(kind, open_engine):
    (_, engine, ran), rollouts = open_engine(kind, 100_000), make_groups()
    for rollout in rollouts:
        rollout.keeps_history = True
    engine.generate(rollouts, SAMPLING, pause_at=2)
    engine.generate(rollouts, SAMPLING)
    later = [Rollout([*r.prompt, *r.tokens, 9, 9], r.seed, history=r.history) for r in rollouts]
    engine.generate(later, Sampling(1))
    assert sum(ran) == distinct_tokens(later)


def test_the_cache_is_paged_by_real_length_and_holds_a_prompt_once(open_engine):
    (policy, engine, ran), rollouts = open_engine("gpt2", 1000), make_groups(opening=70)
    engine.generate(rollouts, sampling := Sampling(40, temperature=3))
    assert sum(len(r.prompt) + 40 for r in rollouts) > 3 * 1000
    assert ran[1] > len(rollouts) / 2
    assert_as_if_alone(policy, rollouts[::4], sampling)


@pytest.mark.parametrize("kind", ["gpt2 in bursts", "qwen3_5_text"])
def test_prompts_that_take_several_passes(kind, open_engine):
    (policy, engine, ran), rollouts = open_engine(kind), make_groups(opening=30, size=2)
    engine.scheduler.backend._pass_tokens = 7
    engine.generate(rollouts, SAMPLING)
    assert max(ran) <= 8
    assert_as_if_alone(policy, rollouts)


@needs_gcc
def test_each_distinct_token_runs_once_through_pauses_and_repeats(open_engine):
    (_, engine, ran), rollouts, again = open_engine("llama"), make_groups(), make_groups()
    for pause_at in (0, 3, None):
        engine.generate(rollouts, SAMPLING, pause_at)
    engine.generate(again, SAMPLING)
    assert sum(ran) == distinct_tokens(rollouts) < sum(len(rollout.tokens) for rollout in rollouts)


@needs_gcc
def test_a_rollout_is_the_same_to_the_bit_in_any_batch_and_on_any_threads(open_engine, monkeypatch):
    results = []
    for cache_tokens, threads in ((10_000, 1), (1, 1), (200, 3)):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        open_engine("mistral", cache_tokens)[1].generate(rollouts := make_groups(), SAMPLING)
        results.append([rollout.logprobs for rollout in rollouts])
    assert results[0] == results[1] == results[2]


@needs_gcc
def test_a_waiting_rollout_enters_as_soon_as_another_ends(open_engine):
    (_, engine, ran), rollouts = open_engine("llama"), [Rollout([5 + number], number) for number in range(30)]
    engine.scheduler.backend.max_rows = 4
    engine.generate(rollouts, Sampling(10, temperature=3))
    assert len({len(rollout.tokens) for rollout in rollouts}) > 3
    assert set(ran[:-10]) == {4}


@needs_gcc
def test_a_large_cache_drops_finished_rollouts_and_keeps_open_conversations(open_engine, monkeypatch):
    monkeypatch.setattr("etude.engines.compiled.backend.IDLE_CACHE_BYTES", 0)
    (policy, engine, ran), talk = open_engine("llama"), Rollout([7] * 12, 0, keeps_history=True)
    engine.generate([talk, *make_groups()], SAMPLING)
    gc.collect()
    engine.generate([other := Rollout([8], 0)], SAMPLING)
    assert len(engine.scheduler.tree) == distinct_tokens([talk, other])
    ran.clear()
    engine.generate([following := Rollout([*talk.prompt, *talk.tokens, 9], 1)], SAMPLING)
    assert ran[0] == 2
    assert_as_if_alone(policy, [following])


@pytest.mark.parametrize("kind", ["llama", "llama in bursts"])
@pytest.mark.parametrize("in_place", [True, False])
def test_weights_that_change_without_a_sync_are_noticed(kind, in_place, open_engine):
    policy, engine, _ = open_engine(kind)
    engine.generate(make_groups(opening=70), SAMPLING)
    layer = policy.network.base_model.layers[0]
    with torch.no_grad():
        for weight in (layer.self_attn.v_proj.weight, layer.mlp.down_proj.weight, layer.input_layernorm.weight):
            weight.mul_(-2) if in_place else setattr(weight, "data", weight * -2)
    engine.generate(rollouts := make_groups(opening=70), SAMPLING)
    assert_as_if_alone(policy, rollouts[::3])


@needs_gcc
def test_an_interrupted_pass_leaves_nothing_behind(open_engine, monkeypatch):
    policy, engine, _ = open_engine("llama")

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        watch_tokens(patch, interrupt)
        with pytest.raises(KeyboardInterrupt):
            engine.generate(make_groups(), SAMPLING)
    engine.generate(rollouts := make_groups(seed=1), SAMPLING)
    assert_as_if_alone(policy, rollouts)


@pytest.mark.parametrize(("heads", "key_heads"), [(1, 1), (7, 1), (9, 3), (20, 1)])
def test_any_grouping_of_heads_with_a_prompt_longer_than_a_pass(heads, key_heads):
    shape = {"num_attention_heads": heads, "num_key_value_heads": key_heads, "hidden_size": 8 * heads}
    policy = Policy(make_model("llama", max_position_embeddings=1024, **shape), torch.float32, frozenset(STOPS))
    make_engine(policy, 10_000).generate(rollouts := make_groups(opening=520, groups=2, size=3), SAMPLING)
    assert_as_if_alone(policy, rollouts)


@needs_gcc
@pytest.mark.parametrize("head_dim", [8, 56])
def test_a_long_reply_has_the_same_bits_alone_and_in_the_update(head_dim):
    """Decoding attends a query at a time, and a pass over whole sequences in blocks."""
    policy = Policy(make_model(head_dim=head_dim, num_key_value_heads=4), torch.float32, frozenset())
    make_engine(policy, 10_000).generate(rollouts := [Rollout([5], seed) for seed in range(16)], Sampling(40))
    again = [Rollout(rollout.prompt, rollout.seed, rollout.tokens[:-1]) for rollout in rollouts]
    make_engine(policy, 10_000).generate(again, Sampling(40))
    assert [rollout.logprobs for rollout in again] == [rollout.logprobs[-1:] for rollout in rollouts]


@needs_gcc
def test_a_turn_walks_only_its_own_tokens(monkeypatch):
    monkeypatch.setattr("etude.engines.compiled.backend.IDLE_CACHE_BYTES", 0)
    engine, steps, talk = make_engine(make_policy(), 10_000), [], Rollout([5], 0, keeps_history=True)
    for walk in (PrefixTree.add, PrefixTree.longest_prefix, PrefixTree.lineage):

        def counted(tree, given, *start, walk=walk):
            result = walk(tree, given := list(given), *start)
            steps.append(len(result if isinstance(result, np.ndarray) else given))
            return result

        monkeypatch.setattr(PrefixTree, walk.__name__, counted)
    for _ in range(100):
        engine.generate([talk], Sampling(1))
        talk = Rollout([*talk.prompt, *talk.tokens, 9], 0, keeps_history=True, history=talk.history)
    assert sum(steps) < 10 * len(talk.prompt)


@needs_gcc
def test_address_space_is_reserved_by_need_and_a_grown_cache_is_whole(monkeypatch):
    monkeypatch.setattr("etude.engines.compiled.buffers.BUFFER_BLOCK_BYTES", 4000)
    policy, mapped = make_policy(stop_ids=STOPS), psutil.Process().memory_info().vms
    engine, rollouts = make_engine(policy, 10**9, 10**9, 10**9), make_groups()
    for pause_at in (1, None):
        engine.generate(rollouts, replace(SAMPLING, trains=True), pause_at)
    assert psutil.Process().memory_info().vms - mapped < 1 << 30
    assert_as_if_alone(policy, rollouts[::5])
    samples = [Sample(r.prompt + r.tokens, [False] * len(r.prompt) + [True] * len(r.tokens), 1.0) for r in rollouts]
    scored = Scorer(policy, SAMPLING.temperature, 10_000, training_pass=engine.training_pass)(samples)
    assert scored.tolist() == pytest.approx([value for r in rollouts for value in r.logprobs], abs=1e-5)
