"""Whole runs, through `etude.train` and `etude.evaluate`."""

import json
import re
from importlib.metadata import version
from pathlib import Path

import datasets
import pytest
import torch
from peft import AutoPeftModelForCausalLM
from small_runs import ROWS, lay_out, outcome
from tiny_models import make_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import etude
from etude import EtudeError
from etude.algorithms.objectives import OBJECTIVES
from etude.models.source import ModelSource
from etude.models.tiny import tiny_model, tiny_tokenizer

PROBE = torch.tensor([[3, 12, 4, 17]])
WARM = {"data": ROWS, "lr": 3e-3, "steps": 300, "batch": 6, "until": 0.8, "check_every": 10, "cache": True}


@pytest.fixture
def job():
    return lay_out()


def save_base(model=None, folder="base"):
    (model or tiny_model(0)).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def logits(model):
    return model(input_ids=PROBE.to(model.device)).logits.detach().cpu()


@pytest.mark.parametrize("objective", [name for name in OBJECTIVES if name != "distill"])
def test_every_objective_raises_the_reward(job, objective):
    rollout = {"group": 8, "distinct": False}
    rows = etude.train(job, objective=objective, steps=16, rollout=rollout, eval={"every": 0}).metrics
    assert sum(row["reward"] for row in rows[-3:]) / 3 > sum(row["reward"] for row in rows[1:4]) / 3 + 0.2


def test_the_run_folder(job, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_very_secret")
    result = etude.train(job, steps=5)
    rows = result.metrics
    assert [row["step"] for row in rows] == [0, 1, 2, 3, 4, 5]
    assert [row["step"] for row in rows if "eval_accuracy" in row] == [0, 2, 4, 5]
    assert rows[-1]["tokens"] == round(sum(row["length"] * 12 for row in rows[1:]))
    assert rows[-1]["seconds"] == pytest.approx(sum(row["sample_seconds"] + row["update_seconds"] for row in rows[1:]))
    manifest = json.loads((result.path / "manifest.json").read_text())
    assert (manifest["format"], manifest["versions"]["torch"]) == (1, version("torch"))
    kept = sorted(str(path.relative_to(result.path / "checkpoints")) for path in result.path.glob("checkpoints/*/*"))
    assert kept == [f"step-00000{step}/{file}" for step in (4, 5) for file in ("state.json", "tensors.safetensors")]
    assert not any(b"hf_very_secret" in path.read_bytes() for path in result.path.rglob("*") if path.is_file())
    assert outcome(etude.train("run/config.toml", out="again").path) == outcome("run")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["llama", "gpt2", "mamba"])
def test_a_loaded_model_is_trained_in_place_and_saved_for_plain_transformers(name, dtype):
    model = make_model(name)
    before = logits(model)
    result = etude.train(
        model=model,
        tokenizer=tiny_tokenizer(),
        data=datasets.Dataset.from_list(ROWS),
        eval=ROWS,
        reward=lambda completion: len(completion),
        curriculum="uniform",
        rollout={"problems": 2, "max_tokens": 5},
        optim={"lr": 1e-3, "dtype": dtype},
        steps=2,
    )
    assert not torch.allclose(logits(model), before, atol=1e-3)
    torch.testing.assert_close(
        logits(AutoModelForCausalLM.from_pretrained(result.model)), logits(model), atol=1e-4, rtol=0
    )
    assert AutoTokenizer.from_pretrained(result.model).encode("1+2?") == PROBE[0].tolist()


def test_evaluating_a_loaded_model_leaves_it_as_it_was(job):
    model = tiny_model(0)
    etude.evaluate(job, model=model, tokenizer="tiny", optim={"dtype": "bfloat16", "lora_rank": 4})
    assert torch.equal(logits(model), logits(tiny_model(0)))
    assert all(weight.requires_grad for weight in model.parameters())


def test_a_loaded_model_with_lora_can_be_trained_again(job):
    settings = {"model": AutoModelForCausalLM.from_pretrained(save_base()), "optim": {"lora_rank": 4}}
    etude.train(job, steps=2, **settings)
    etude.train(job, **settings)
    assert outcome("run") == outcome(etude.train(job, out="whole", **settings | {"model": "base"}).path)


def test_lora_is_repeatable_loads_in_peft_and_can_be_trained_on(job):
    first, second = (etude.train(job, model=save_base(), optim={"lora_rank": 4}, out=out) for out in "ab")
    assert outcome(first.path) == outcome(second.path)
    adapted = AutoPeftModelForCausalLM.from_pretrained(first.model)
    assert not torch.allclose(logits(adapted), logits(tiny_model(0)), atol=1e-3)
    assert etude.evaluate(first.path)["length"] == first.metrics[-1]["eval_length"]

    for source in (first.model, adapted):
        onward = etude.train(job, model=source, tokenizer="tiny", objective={"kl": 0.1}, out=f"c{source is adapted}")
        assert onward.metrics[0]["eval_length"] == first.metrics[-1]["eval_length"]
        assert onward.metrics[1]["kl"] == pytest.approx(0, abs=1e-8)
        assert onward.metrics[2]["kl"] > 1e-6
        assert (onward.model / "adapter_config.json").exists()


def test_lora_on_a_model_without_a_name_is_saved_merged(job):
    trained = AutoModelForCausalLM.from_pretrained(etude.train(job, optim={"lora_rank": 4}).model)
    assert not torch.allclose(logits(trained), logits(tiny_model(0)), atol=1e-3)


def test_every_stop_id_of_the_model_is_used_and_saved(job):
    model = tiny_model(0)
    model.generation_config.eos_token_id = list(range(1, 20))
    result = etude.train(job, model=save_base(model), steps=1)
    assert (result.metrics[1]["length"], result.metrics[1]["truncated"]) == (1, 0)
    saved = AutoModelForCausalLM.from_pretrained(result.model).generation_config.eos_token_id
    assert saved == [*range(1, 20), 0]  # The last is the tokenizer's.


def test_warm_start_stops_on_accuracy_and_is_cached(job, capsys):
    first = etude.train(job, reward="exact", warm_start=WARM, objective={"kl": 0.1}, steps=1)
    assert int(re.search(r"right after (\d+) steps", capsys.readouterr().err)[1]) < 300
    assert first.metrics[0]["eval_accuracy"] > 0.8
    assert first.metrics[1]["kl"] == pytest.approx(0, abs=1e-8)
    second = etude.train(job, reward="exact", warm_start=WARM, objective={"kl": 0.1}, steps=1, out="second")
    assert "from the cache" in capsys.readouterr().err
    assert outcome(second.path) == outcome(first.path)
    assert etude.evaluate(job, reward="exact", warm_start=WARM)["accuracy"] == first.metrics[0]["eval_accuracy"]
    etude.train(job, reward="exact", warm_start=WARM | {"data": ROWS[:5], "steps": 1}, steps=0, out="third")
    assert "short of warm_start.until" in capsys.readouterr().err


def test_pass_at_k_grows_with_k(job):
    result = etude.evaluate(job, reward=lambda completion: "7" in completion, eval={"samples": 12})
    rates = [result[f"pass@{k}"] for k in (1, 2, 4, 8, 12)]
    assert rates == sorted(rates)
    assert 0 < result["pass@1_interval"][0] < rates[0] < result["pass@1_interval"][1] < rates[-1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "nobody/nothing"}, "Cannot find the model 'nobody/nothing'"),
        ({"model": "."}, "does not hold a model"),
        ({"model": None}, "No model is set"),
        ({"device": "cuda:99"}, "no such device"),
        ({"data": [ROWS[0], {"prompt": "1" * 512}]}, "row 2 is too long: it has 512 tokens"),
        ({"warm_start": [{"prompt": "1" * 300, "completion": "2" * 300}]}, "row 1 has 601 tokens"),
        ({"data": [ROWS[0], {"prompt": "\ud83d"}]}, "row 2 holds half of a surrogate pair"),
        ({"data": [{"text": "1"}]}, "has no prompt"),
        ({"reward": lambda completion: {}[completion]}, "KeyError"),
        ({"reward": lambda completion: float("nan")}, "returned NaN"),
    ],
)
def test_bad_input_is_refused_before_the_model_loads(job, settings, message, monkeypatch):
    monkeypatch.delattr(ModelSource, "load")
    with pytest.raises(EtudeError, match=re.escape(message)):
        etude.train(job, **settings)
    assert not Path("run").exists()


def test_a_mistyped_lora_target_is_named(job):
    with pytest.raises(EtudeError, match="Did you mean 'v_proj'"):
        etude.train(job, optim={"lora_rank": 2, "lora_targets": ["q_proj", "vproj"]})


def test_long_prompts_can_be_skipped(job, capsys):
    etude.train(job, data={"train": [*ROWS, {"prompt": "1" * 600}], "eval": None, "max_prompt_tokens": 4}, steps=1)
    assert "Skipping 1 of 7" in capsys.readouterr().err


def test_no_signal_is_reported_with_a_hint_and_changes_nothing(job, capsys):
    result = etude.train(job, reward=lambda completion: 0.7)
    said = capsys.readouterr().err
    assert "Step 1 has no signal" in said
    assert "No signal for 5 steps" in said
    assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(result.model)), logits(tiny_model(0)))


def test_a_warm_start_that_no_reward_can_end_is_an_error():
    warm_start = {"data": ROWS, "until": 0.5, "check_every": 1}
    with pytest.raises(EtudeError, match="returned None for every reply that warm_start"):
        etude.train(lay_out(), warm_start=warm_start, reward=lambda completion, **_: None)
