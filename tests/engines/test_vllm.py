"""With ETUDE_TEST_VLLM='PATH/vllm serve', the tests that take `server` or start their own run against the real one."""

import json
import os
import re
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import openai
import peft
import psutil
import pytest
import torch
from families import FAMILIES, save
from helpers import TESTS, Digits
from small_runs import lay_out, outcome, save_model
from small_vllm import cut, serving
from tiny_models import make_learner, make_policy, make_samples, plain_logprobs, relative_error, take_gradient
from transformers import AutoModelForCausalLM

import etude
from etude.clients.hosts import is_local
from etude.engines import make_engine
from etude.engines.vllm import client
from etude.engines.vllm.process import flags, variables
from etude.engines.vllm.truncation import log_kept
from etude.learner.correction import Correction
from etude.learner.distributed_scoring import DistributedScorer
from etude.models.memory import GIB, SERVER_BYTES
from etude.trl import GRPOConfig
from etude.trl.translation import engine_settings
from etude.types import Rollout, Sampling
from etude.utils.secrets import HIDDEN

REAL = os.environ.get("ETUDE_TEST_VLLM")
COMMAND = REAL or shlex.join([sys.executable, str(TESTS / "small_vllm.py")])
LORA = {"optim.lora_rank": 4, "optim.lr": 0.02}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def server(base):
    if not REAL:
        with serving(base) as small:
            yield small
        return
    words = [*shlex.split(REAL), base, *flags(4, 2), "--dtype", "float32", "--enforce-eager"]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    words += ["--host", "127.0.0.1", "--port", port]
    with subprocess.Popen(words, env=os.environ | variables(0) | variables(4)) as real:
        try:
            real.url = f"http://127.0.0.1:{port}"
            client.Client(real.url, 5, 30).send("/health", None)
            yield real
        finally:
            real.terminate()


def train(base, server, **settings):
    usual = {"model": base, "engine.url": server and server.url, "steps": 3, "data.eval": None}
    return etude.train(lay_out(), **usual | settings).metrics


def assert_in_sync(rows, prefix=""):
    """The updates are large, so that stale weights would be far from the trainer's."""
    assert all(row[f"{prefix}grad_norm"] > 0 for row in rows)
    assert max(row[f"{prefix}sampler_gap"] for row in rows) < 1e-3


def test_adapters_follow_the_policy_with_pair_at_a_temperature(base, server):
    pair = {"allocation": {"use": "pair", "prefix": 2, "budget": 0.8, "warmup_steps": 1}}
    rows = train(base, server, **LORA, **pair, **{"rollout.temperature": 0.6})
    assert_in_sync(rows)
    assert min(row["allocation/finished"] for row in rows) < 1
    assert [card["id"] for card in client.Client(server.url, 5, 0).get("/v1/models")["data"]] == [base]
    assert not list(Path("run").glob(".vllm*"))


@pytest.mark.parametrize(
    "cuts", [{"top_k": 3}, {"top_p": 0.6}, {"min_p": 0.2}, {"top_k": 9, "top_p": 0.8, "min_p": 0.05}, {"top_k": 999}]
)
def test_the_cuts_are_replayed_in_vllms_order(cuts):
    logprobs = (2 * torch.randn(64, 200, generator=torch.Generator().manual_seed(0))).log_softmax(1)
    after = cut(logprobs, **{"min_p": 0.0, "top_k": 0, "top_p": 1.0} | cuts).log_softmax(1)
    torch.testing.assert_close(log_kept(logprobs, Sampling(1, **cuts)), logprobs.amax(1) - after.amax(1))


def test_with_cuts_a_whole_replys_importance_weight_is_one(base, server):
    settings = LORA | {"rollout.temperature": 0.7, "rollout.top_k": 5, "rollout.top_p": 0.8, "rollout.min_p": 0.05}
    assert_in_sync(train(base, server, **settings, steps=2, **{"engine.correction": "sequence"}))


def test_each_role_has_its_own_adapter(base, server):
    team = {"use": Digits, "policies": "per-role", "turns": 1}
    rows = train(base, server, **LORA, **{"rollout.top_k": 6}, reward=None, team=team)
    assert_in_sync(rows, "role/high/")
    assert_in_sync(rows, "role/low/")


def test_overlap_is_one_version_behind_and_resumes_exactly(base, server):
    settings = LORA | {
        "engine.overlap": True,
        "curriculum": "curator",
        "curriculum.prior": 0,
        "curriculum.warmup_steps": 0,
    }
    rows = train(base, server, **settings, steps=4)
    # A checkpoint is due every two steps, and nothing is sampled ahead of one.
    assert [row["sampler_gap"] > 0.01 for row in rows] == [False, True, False, True]
    train(base, server, **settings, steps=2, out="broken")
    train(base, server, **settings, steps=4, out="broken")
    assert outcome("broken")[1] == outcome("run")[1]


def test_a_deeper_queue_is_that_many_versions_behind(base, server):
    rows = train(base, server, **LORA, steps=5, checkpoint={"every": 0}, **{"engine.queue_depth": 2})
    assert [row["staleness"] for row in rows] == [0, 1, 2, 2, 2]


def test_all_weights_follow_the_policy_and_a_later_adapter_run_is_told(base, server):
    assert_in_sync(train(base, server, **{"optim.lr": 0.03}))
    with pytest.raises(etude.EtudeError, match=r"serves another model.*vllm serve"):
        train(base, server, **LORA, out="later")


def test_a_local_server_is_reached_without_the_proxy(base, server, monkeypatch):
    with socket.socket() as proxy:
        proxy.bind(("127.0.0.1", 0))  # It never listens, so whatever is sent to it fails.
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "")
        assert client.Client(server.url, 5, 0).get("/v1/models")["data"][0]["id"] == base
    assert all(is_local(f"http://{host}:1") for host in ("localhost", "[::1]", "0.0.0.0", "127.0.0.2"))
    assert not any(is_local(f"http://{host}:1") for host in ("localhost.example", "192.0.2.1"))


@pytest.mark.slow
def test_a_server_of_our_own_sleeps_during_updates_and_is_stopped(base, monkeypatch):
    for name in ("OPENAI_API_KEY", "HF_TOKEN", "VLLM_API_KEY", "STORE_TOKEN"):
        monkeypatch.setenv(name, f"FAKE-1-{name}")
    command = f"{COMMAND} --enforce-eager"
    assert_in_sync(train(base, None, **LORA, engine={"use": "vllm", "command": command, "variables": "STORE_TOKEN"}))
    log = Path("run/vllm.log").read_text()
    assert (log.count("POST /sleep") if REAL else log.count("asleep\nawake")) == 3
    assert not Path(log.partition("--uds ")[2].split()[0]).parent.exists()
    assert "FAKE" not in log
    if not REAL:
        assert "folder: 40700" in log
        assert "OPENAI_API_KEY" not in log
        assert all(f"'{name}': '{HIDDEN}'" in log for name in ("HF_TOKEN", "VLLM_API_KEY", "STORE_TOKEN"))


@pytest.mark.parametrize(
    ("options", "settings", "message"),
    [
        ({"logprobs_mode": "raw_logprobs"}, {"rollout.temperature": 0.9}, "ignore rollout.temperature.*processed_log"),
        ({"enable_lora": False}, LORA, "status 404.*VLLM_ALLOW_RUNTIME_LORA_UPDATING=True.*--enable-lora"),
        ({"dev_mode": False}, {}, "status 404.*VLLM_SERVER_DEV_MODE=1"),
        ({"key": "secret"}, {}, "VLLM_API_KEY"),
        ({}, {"reward": None, "team": {"use": Digits, "policies": "per-role"}}, "must be adapters"),
        ({}, {"engine": {"use": "vllm", "url": None, "command": "no-such-vllm"}}, "not a program that can run"),
        ({}, {"engine": {"use": "vllm", "url": None, "command": "false"}}, "did not start.*vllm.log"),
    ],
)
def test_a_server_that_does_not_fit_is_refused_with_the_remedy(base, options, settings, message):
    with serving(base, **options) as small, pytest.raises(etude.EtudeError, match=message):
        train(base, small, **settings)


@pytest.mark.parametrize("overlap", [False, True])
def test_an_outage_is_retried_and_a_long_one_saves_the_last_step(base, monkeypatch, overlap):
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    with serving(base, key="secret") as small:
        # The check takes 4 requests, and a step 12.
        small.faults = [(503, "busy"), (503, "busy"), *[None] * 16, *[(503, "gone")] * 99]
        with pytest.raises(etude.EtudeError, match=r"in 3 tries \(status 503: gone\)"):
            train(base, small, engine={"url": small.url, "retries": 2, "overlap": overlap})
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-000001"]
    assert "secret" not in Path("run/config.toml").read_text() + Path("run/manifest.json").read_text()
    assert len(train(base, None)) == 3


@pytest.mark.parametrize(
    "reply",
    ["<html>", {"choices": [{"text": "1"}]}, {"choices": [{"token_ids": [], "logprobs": {"token_logprobs": []}}]}],
)
def test_a_reply_that_is_no_rollout_is_an_error(base, reply):
    with serving(base) as small:
        small.faults = [(200, reply)]
        with pytest.raises(etude.EtudeError, match=r"not answer in JSON|not return token ids|ended a reply early"):
            train(base, small)


def digit_sum(problem, base_url, api_key):
    chat = openai.OpenAI(base_url=base_url, api_key=api_key, max_retries=0).chat.completions
    text = chat.create(model="actor", messages=problem.messages).choices[0].message.content
    return sum(int(own) for own in text if own.isdigit()) / 20


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"allocation": {"use": "pair", "prefix": 2, "budget": 0.9}},
        {"reward": None, "team": {"use": Digits, "turns": 1}},
        {"reward": None, "agent": digit_sum},
    ],
)
def test_a_refused_request_costs_its_episode(base, capsys, settings):
    with serving(base) as small:
        small.faults = [*[None] * 4, (400, "too long")]
        rows = train(base, small, steps=2, **settings)
    assert [row.get("failed/refused") for row in rows] == [1, None]
    assert_in_sync(rows)
    assert re.search(r"`failed/refused` counts.*line \d.*status 400: too long", capsys.readouterr().err)


def test_a_server_that_refuses_every_prompt_stops_the_run(base):
    with serving(base) as small:
        small.refuses = lambda body: len(body["prompt"]) == 4
        with pytest.raises(etude.EtudeError, match=r"refused the last 36 requests.*--max-model-len"):
            train(base, small, steps=5)


def test_a_servers_own_limits_on_tokens_and_stop_strings_do_not_change_a_reply(base):
    with serving(base) as small:
        small.most_tokens = 2
        assert_in_sync(train(base, small, steps=1, **{"rollout.stop": ["aa", "bb", "cc", "dd", "7"]}))
    texts = [json.loads(line)["completion"] for line in Path("run/samples.jsonl").read_text().splitlines()]
    assert max(map(len, texts)) > 2
    assert not any("7" in text[:-1] for text in texts)


def test_a_continuation_starts_from_the_prefix_with_a_seed_of_its_own(base):
    with serving(base) as small:
        train(base, small, steps=1, allocation={"use": "pair", "prefix": 2, "budget": 0.9})
    asked = [body for path, body in small.calls if path == "/v1/completions"][4:]
    assert {(len(body["prompt"]), body["max_tokens"]) for body in asked} == {(4, 2), (6, 4)}
    assert len({body["seed"] for body in asked}) == len(asked)
    assert json.loads(Path("run/metrics.jsonl").read_text())["sampler_gap"] < 1e-3


@pytest.mark.parametrize("name", ["llama", "bloom"])
def test_the_trainers_hidden_states_are_those_of_the_in_process_engine(name):
    policy, rollouts = make_policy(name), [Rollout([3, 4, 5][: 1 + seed % 3], seed) for seed in range(5)]
    make_engine(policy, 1000).generate(rollouts, Sampling(9), pause_at=3)
    states = DistributedScorer(policy, 8).last_states([rollout.prompt + rollout.tokens[:-1] for rollout in rollouts])
    assert np.allclose(states, [rollout.hidden for rollout in rollouts], atol=1e-4)


@pytest.mark.parametrize("name", ["llama", "bloom"])
def test_a_statistic_is_taken_of_each_trained_tokens_distribution(name):
    policy, samples = make_policy(name), make_samples()
    given = DistributedScorer(policy, 16).statistics(samples, 0.7, lambda logprobs: logprobs.amax(1))
    for sample, values in zip(samples, given, strict=True):
        logits = policy.model(input_ids=torch.tensor([sample.tokens[:-1]], device=policy.device)).logits[0]
        assert values == pytest.approx((logits[sample.mask[1:]] / 0.7).log_softmax(1).amax(1).tolist(), abs=1e-4)


@pytest.mark.parametrize("per_token", [True, False])
def test_the_correction_weights_the_gradient_by_capped_ratios(per_token):
    policy, samples = make_policy(), make_samples()
    ours = make_learner(policy, correction=Correction(per_token, 2.0)).accumulate(samples, {})
    gradient, capped = take_gradient(policy), 0
    for sample in samples:
        logprobs = plain_logprobs(policy.model, sample.tokens, sample.mask)
        ratios = (logprobs.detach() - torch.tensor(sample.logprobs, device=logprobs.device)).exp()
        ratios = ratios if per_token else ratios.prod().expand_as(ratios)
        capped += int((ratios > 2).sum())
        (-sample.advantage * (ratios.clamp(max=2) * logprobs).sum() / len(samples)).backward()
    assert relative_error(gradient, take_gradient(policy)) < 1e-4
    assert 0 < ours["capped"] == pytest.approx(capped / sum(sum(sample.mask) for sample in samples))


@pytest.fixture
def command_shown(monkeypatch):
    def started(words, *_):
        raise etude.EtudeError(shlex.join(words))

    monkeypatch.setattr("etude.training.serving.ManagedServer", started)


@pytest.mark.parametrize("share", [0.01, 0.7])
def test_a_server_of_our_own_is_given_what_the_plan_counts(base, command_shown, share):
    engine = {"use": "vllm", "command": COMMAND, "memory": share}
    with pytest.raises(etude.EtudeError, match="--gpu-memory-utilization") as caught:
        train(base, None, engine=engine, device="cpu", **{"optim.memory_gib": 2})
    given = float(str(caught.value).partition("-utilization ")[2].split()[0])
    assert given == pytest.approx(max(share * 2 * GIB, SERVER_BYTES) / psutil.virtual_memory().total, 0.01, 1e-3)


def test_vllm_is_told_of_the_experts_doubled_rank_and_their_format(command_shown):
    engine = {"use": "vllm", "command": COMMAND}
    with pytest.raises(etude.EtudeError, match=r"--max-lora-rank 32 .*--enable-mixed-moe-lora-format"):
        train(save(FAMILIES["Qwen3 MoE"], "experts"), None, engine=engine, **{"optim.lora_rank": 16})


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"rank_pattern": {"q_proj": 8}}, "q_proj has a scale of its own"), ({"use_dora": True}, "with use_dora")],
)
def test_an_adapter_that_vllm_would_compute_otherwise_is_refused_or_sampled_in_process(base, server, options, reason):
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], **options)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    with pytest.raises(etude.EtudeError, match=reason):
        train(model, server)
    args = GRPOConfig("out", use_vllm=True, vllm_mode="server", vllm_server_base_url=server.url)
    assert (engine_settings(args, model), engine_settings(args, None)["engine.use"]) == ({}, "vllm")
