"""Stop strings and min-p."""

import json
from pathlib import Path

import pytest
import torch
from helpers import DR_GRPO
from small_runs import lay_out, save_model
from small_vllm import serving
from tiny_models import make_policy
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import etude
from etude.algorithms.credit import credit
from etude.engines import make_engine
from etude.engines.sampler import choose
from etude.engines.stop_texts import StopTexts
from etude.learner.scoring import Scorer
from etude.types import Group, Rollout, Sampling


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1.0), (6, 1.0), (0, 0.6), (0, 0.99), (8, 0.9)])
def test_min_p_keeps_the_tokens_that_transformers_does(top_k, top_p):
    logits = kept = torch.randn(1, 30, generator=torch.Generator().manual_seed(0)) * 2
    for warper in [TopKLogitsWarper(top_k or 30), TopPLogitsWarper(top_p), MinPLogitsWarper(0.2)]:
        kept = warper(None, kept)
    draws = torch.arange(1, 4001) / 4000
    tokens, logprobs = choose(logits.expand(4000, -1), draws, Sampling(1, 1.0, top_p, top_k, 0.2))
    torch.testing.assert_close(tokens.bincount(minlength=30) / 4000, kept.softmax(-1)[0], atol=1e-3, rtol=0)
    torch.testing.assert_close(logprobs, logits.log_softmax(-1)[0, tokens])


@pytest.mark.parametrize("name", ["llama", "bloom"])
def test_a_reply_ends_with_its_first_stop_string_even_across_a_pause(name):
    policy = make_policy(name, stop_ids=())
    policy.decode = lambda tokens: "".join("ab"[token % 2] for token in tokens)
    free = [Rollout([1, 2], seed) for seed in range(16)]
    stopped = [Rollout([1, 2], seed, stop=("ba",) * (seed % 2)) for seed in range(16)]
    engine, sampling = make_engine(policy, 4096), Sampling(10, min_p=0.3, stop=("aab", "bbbb"))
    engine.generate(free, Sampling(10, min_p=0.3))
    engine.generate(stopped, sampling, pause_at=2)
    engine.generate(stopped, sampling)
    for whole, rollout in zip(free, stopped, strict=True):
        stops = sampling.stop + rollout.stop
        end = next((n for n in range(11) if policy.decode(whole.tokens[:n]).endswith(stops)), None)
        assert (rollout.reply, rollout.finish) == (whole.tokens[:end], "stop" if end else "length")
    assert any(len(rollout.tokens) < 10 for rollout in stopped)
    samples = credit([Group(None, stopped)], DR_GRPO)
    for sample, logprobs in zip(samples, Scorer(policy, 1.0, 512).each(samples), strict=True):
        torch.testing.assert_close(logprobs.cpu(), torch.tensor(sample.logprobs), atol=1e-4, rtol=0)


def test_a_server_is_told_of_both_and_its_replies_end_there():
    with serving(base := save_model()) as server:
        settings = {"rollout.stop": ["1", "2"], "rollout.min_p": 0.01, "engine.url": server.url, "data.eval": None}
        etude.train(lay_out(), model=base, steps=1, **settings)
    request = [body for path, body in server.calls if path == "/v1/completions"][-1]
    assert (request["stop"], request["min_p"]) == (["1", "2"], 0.01)
    texts = [json.loads(line)["completion"] for line in Path("run/samples.jsonl").read_text().splitlines()]
    assert any(text.endswith(("1", "2")) for text in texts)
    assert not any({"1", "2"} & set(text[:-1]) for text in texts)


def test_a_reply_is_decoded_only_after_a_token_that_could_end_a_stop_string():
    pieces, decoded = ["a", "b", "</", "x>", " >"], []
    stops = StopTexts(["</x>"], lambda tokens: decoded.append(tokens) or "".join(pieces[token] for token in tokens))
    reply = [0, 1] * 50 + [4, 2, 3]
    assert [end for end in range(1, len(reply) + 1) if stops.ends(reply[:end])] == [len(reply)]
    assert len(decoded) == len(pieces) + 2
