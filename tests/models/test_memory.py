"""The plan of memory, and what training does when it is short: a smaller micro-batch, or fp16."""

import json
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from chat_models import PLAIN, byte_tokenizer
from families import FAMILIES, save
from small_runs import lay_out, outcome
from tiny_models import make_learner, make_policy, make_samples, relative_error, take_gradient
from transformers import AutoConfig

import etude
from etude.config import load_config
from etude.jobs.planning import plan_job, plan_text
from etude.learner import optimizer
from etude.learner.scoring import Scorer
from etude.models.footprint import count_weights, footprint
from etude.models.hardware import capacity
from etude.models.memory import GIB, Workload, plan
from etude.models.source import ModelSource

SHAPES = {
    "0.6B": {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "num_attention_heads": 16},
    "1.7B": {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28, "num_attention_heads": 16},
    "8B": {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_attention_heads": 32},
    "32B": {"hidden_size": 5120, "intermediate_size": 25600, "num_hidden_layers": 64, "num_attention_heads": 64},
}


def qwen3(size, **settings):
    """Settings for a folder that has no weights."""
    shape = SHAPES[size] | {"num_key_value_heads": 8, "head_dim": 128, "tie_word_embeddings": size in ("0.6B", "1.7B")}
    AutoConfig.for_model("qwen3", **shape).save_pretrained(size)
    byte_tokenizer(PLAIN).save_pretrained(size)
    Path("rows.jsonl").write_text(json.dumps({"prompt": "Why? " * 30, "answer": "7"}))
    return {"model": size, "data.train": "rows.jsonl"} | settings


def test_a_small_model_fits_a_t4_on_the_defaults_in_what_its_weights_leave():
    planned = plan_job(qwen3("0.6B"), 16)
    weights = 596_049_920
    assert planned["always"] == {
        "weights": 2 * weights,
        "fp32 masters": 4 * weights,
        "Adam": 8 * weights,
        "KL reference": 0,
    }
    assert (planned["fits"], planned["update"]["cache"], planned["update"]["gradients"]) == (True, 0, 6 * weights)
    assert planned["peak"] < 14.5 * GIB
    assert plan_text(planned).endswith("It fits.")


@pytest.mark.parametrize(
    ("size", "change", "words"),
    [
        ("1.7B", {"optim.lora_rank": 16}, "with optim.lora_rank=16."),
        ("8B", {"optim.lora_rank": 16, "optim.quantize": "nf4"}, "with optim.lora_rank=16 and optim.quantize=nf4."),
    ],
)
def test_the_advice_is_the_smallest_change_and_it_fits(size, change, words):
    planned = plan_job(qwen3(size), 16)
    assert (planned["fits"], planned["advice"].endswith(words)) == (False, True)
    changed = plan_job(qwen3(size, **change), 16)
    assert changed["fits"]
    assert f"{changed['peak'] / GIB:.1f} GiB" in planned["advice"]


class Shop:
    def reset(self, seed=None, options=None):
        return "Buy.", {}

    def step(self, reply):
        return "More.", 0.0, False, False, {}


def test_the_advice_for_an_environment_is_a_limit_on_each_reply():
    settings = qwen3("8B", **{"environment.use": "test_memory:Shop", "optim.lora_rank": 16, "optim.quantize": "nf4"})
    advice = plan_job(settings | {"rollout.max_tokens": 2048}, 16)["advice"]
    tokens = int(advice.removesuffix(".").rpartition("rollout.max_tokens=")[2])
    assert [plan_job(settings | {"rollout.max_tokens": own}, 16)["fits"] for own in (tokens, 2 * tokens)] == [1, 0]


def test_other_roles_models_and_a_server_of_ours_share_the_card():
    alone = qwen3("8B", **{"optim.lora_rank": 16, "device": "cuda"})
    assert plan_job(alone, 24)["fits"]
    assert plan_job(alone | {"engine.url": "http://localhost:1"}, 24)["fits"]
    assert plan_job(alone | {"engine.use": "vllm"}, 24)["advice"].endswith("with engine=local.")
    team = {"team.use": "helpers:Digits", "team.policies": "per-role"}
    pairs = (["8B", qwen3("0.6B")["model"]], [qwen3("32B")["model"], "0.6B"], ["0.6B", "32B"])
    plans = [plan_job(alone | team | {"team.models": models}, 24) for models in pairs]
    assert [(Path(each["model"]).name, each["fits"]) for each in plans] == [
        ("8B", True),
        ("32B", False),
        ("32B", False),
    ]
    assert 1.1 * GIB < plans[0]["always"]["other roles' models"] < 1.4 * GIB


def test_memory_that_other_programs_hold_is_not_free_but_stops_no_run(monkeypatch, capsys):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=99 * GIB, available=0))
    monkeypatch.setattr("psutil.Process.memory_info", lambda _: SimpleNamespace(rss=2**20, vms=2**20, data=0))
    assert len(etude.train(lay_out(), steps=1, device="cpu").metrics) == 2
    assert "0.0 GiB is free on cpu" in capsys.readouterr().err


def test_a_cpu_keeps_freed_memory_only_with_room_for_its_heap_to_grow():
    def planned(gib, **settings):
        return plan_job(qwen3("0.6B", **{"optim.memory_gib": gib, "optim.lora_rank": 16, "device": "cpu"} | settings))

    roomy = planned(64)
    assert roomy["peak"] < roomy["heap_limit"] < 64 * GIB
    assert f"up to {roomy['heap_limit'] / GIB:.1f} GiB" in plan_text(roomy)
    assert plan_text(planned(6)).endswith("It fits.")
    assert planned(64, **{"optim.gradient_checkpointing": True})["heap_limit"] is None


def test_what_cannot_fit_is_refused_before_any_weights_load():
    assert plan_job(qwen3("32B"), 16)["advice"].startswith("No setting makes it fit")
    with pytest.raises(etude.EtudeError, match=r"needs up to .* 14\.0 GiB is free.*optim\.lora_rank=16"):
        etude.train(**qwen3("1.7B"), optim={"memory_gib": 14}, out="run")
    assert not Path("run").exists()


@pytest.mark.parametrize("name", ["Llama 3", "Qwen3 MoE", "Qwen3.5", "Gemma 3"])
def test_an_adapters_weights_are_counted_before_it_is_made(name):
    source = ModelSource(save(FAMILIES[name], "base"), None, load_config({"optim.lora_rank": 3, "device": "cpu"}))
    assert count_weights(source.skeleton(), 3).trained == sum(map(torch.numel, source.load().masters.values()))


def test_blocks_are_recomputed_only_where_memory_is_short():
    model = ModelSource(qwen3("1.7B")["model"], None, load_config({})).skeleton()
    workload = Workload(count_weights(model, 16), footprint(model), 80 * GIB, True, 2, 8, 8, 512, 2048)
    plans = [plan(replace(workload, capacity=size * GIB)) for size in (80, 24, 10)]
    assert [(each.fits, each.recomputes) for each in plans] == [(True, False), (True, False), (True, True)]
    assert plans[0].micro_batch_tokens > plans[1].micro_batch_tokens
    assert plans[0].cache_tokens > plans[1].cache_tokens > plans[2].cache_tokens


@pytest.mark.parametrize(("most", "remedy"), [(4, "micro-batches of"), (0, "gradient checkpointing")])
def test_when_memory_runs_out_the_gradient_is_taken_again_with_less(most, remedy, monkeypatch):
    policy, samples = make_policy(), make_samples()
    make_learner(policy).accumulate(samples, {}, False)
    wanted, score = take_gradient(policy), Scorer.__call__

    def short_of_memory(scorer, batch):
        # The last sample, so that earlier micro-batches have left a gradient behind.
        if len(batch) > most and not scorer._recomputes and max(samples, key=lambda s: s.tokens) in batch:
            raise RuntimeError("MPS backend out of memory (MPS allocated: 9.07 GB)")
        return score(scorer, batch)

    monkeypatch.setattr(Scorer, "__call__", short_of_memory)
    with pytest.warns(UserWarning, match="Memory ran out") as told:
        make_learner(policy).accumulate(samples, {}, False)
    assert remedy in str(told[-1].message)
    assert relative_error(take_gradient(policy), wanted) < 1e-5


@pytest.mark.parametrize(("first_scale", "advantages"), [(optimizer.FIRST_SCALE, 1e-5), (2.0**24, 1.0)])
def test_fp16_keeps_a_small_gradient_and_retries_one_that_overflows(first_scale, advantages, monkeypatch):
    monkeypatch.setattr(optimizer, "FIRST_SCALE", first_scale)
    samples = [replace(sample, advantage=sample.advantage * advantages) for sample in make_samples()]
    whole, half = (make_learner(make_policy(dtype=dtype)).update(samples) for dtype in (torch.float32, torch.float16))
    assert half.metrics["grad_norm"] == pytest.approx(whole.metrics["grad_norm"], rel=0.02)


def test_a_run_in_fp16_resumes_exactly(monkeypatch):
    monkeypatch.setattr(optimizer, "GROWTH_STEPS", 1)
    settings = {"optim.dtype": "float16", "data.eval": None}
    for out, ends in [("whole", [4]), ("parts", [2, 4])]:
        for steps in ends:
            etude.train(lay_out(), **settings, steps=steps, out=out)
    assert outcome("whole") == outcome("parts")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces these limits")
@pytest.mark.parametrize(("limit", "counted"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_a_plan_keeps_within_the_processes_own_limits(limit, counted):
    process, kind = psutil.Process(), getattr(psutil, limit)
    before, held = process.rlimit(kind), process.memory_info()
    process.rlimit(kind, (getattr(held, counted) + (1 << 28), before[1]))
    try:
        free = capacity(torch.device("cpu")) - held.rss
    finally:
        process.rlimit(kind, before)
    assert 0 < free < 1 << 29
