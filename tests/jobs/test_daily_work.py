"""The best model, exports, branches, and data from several sources."""

import json
import re
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch
from small_runs import ROWS, lay_out, outcome, save_model
from transformers import AutoModelForCausalLM

import etude
from etude.cli import app
from etude.config.sources import parse_overrides
from etude.training.policies import Policies

IDS = torch.tensor([[1, 2, 3, 4]])


def logits(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(IDS).logits


def test_best_holds_the_best_weights_across_a_resume_and_the_end_says_so(monkeypatch, capsys):
    evaluate, accuracies = Policies.evaluate, iter([0.1, 0.5, 0.2, 0.3])
    job = lay_out()
    with monkeypatch.context() as patch:
        patch.setattr(Policies, "evaluate", lambda *given: evaluate(*given) | {"accuracy": next(accuracies)})
        etude.train(job, steps=2, eval={"reward": "digits"})
        assert "not the best" not in capsys.readouterr().err
        second = logits("run/model")
        rows = etude.train(job, eval={"reward": "digits"}).metrics
    assert re.search(r"not the best: .* 50.0% at step 2, against 30.0% now.*run/best", capsys.readouterr().err)
    assert torch.equal(logits("run/best"), second)
    assert torch.equal(logits(etude.export("run/best")), second)
    assert etude.evaluate("run/best")["length"] == rows[2]["eval_length"]


@pytest.mark.parametrize("rank", [0, 2])
def test_any_checkpoint_of_a_stopped_run_is_evaluated_and_exported(rank):
    settings = {"model": save_model(), "optim.lora_rank": rank, "optim.lr": 0.02, "checkpoint.keep": 9}
    second = etude.train(job := lay_out(), steps=2, out="two", **settings)
    with pytest.raises(etude.EtudeError):
        etude.train(job, callbacks=[lambda row: 0 / (5 - row["step"])], **settings)
    assert etude.evaluate("run/checkpoints/step-000002")["length"] == second.metrics[-1]["eval_length"]
    app(["export", "run/checkpoints/step-000002", "--merge", "--out", "merged"], standalone_mode=False)
    assert not Path("merged/adapter_config.json").exists()
    assert torch.allclose(logits("merged"), logits(second.model), atol=1e-5)
    assert not torch.allclose(logits("merged"), logits("base"), atol=1e-2)
    small = etude.export("run", dtype="bfloat16", merge=True)
    assert (small.name, AutoModelForCausalLM.from_pretrained(small).dtype) == ("export-000005", torch.bfloat16)
    with pytest.raises(etude.EtudeError, match="would be lost"):
        etude.export("run", "merged")
    with pytest.raises(etude.EtudeError, match="no checkpoint of step 3. It has: 2, 4, 5"):  # noqa: RUF043
        etude.evaluate("run/checkpoints/step-000003")


def test_a_model_that_was_an_object_is_exported():
    model = AutoModelForCausalLM.from_pretrained(save_model())
    model.model.norm.requires_grad_(False)
    etude.train(lay_out(), model=model, steps=2)
    assert torch.equal(logits(etude.export("run")), model(IDS).logits)


def test_a_branch_starts_from_a_checkpoint_with_other_settings_and_outlives_it():
    origin = etude.train(lay_out(), checkpoint={"keep": 9}).metrics
    settings = {"start_from": "run/checkpoints/step-000004", "objective": "dapo", "rollout.group": 2, "out": "branch"}
    rows = etude.train(steps=1, **settings).metrics
    assert [row["step"] for row in rows] == [0, 1]
    assert rows[0]["eval_length"] == origin[4]["eval_length"]
    assert torch.equal(
        logits(etude.export("branch/checkpoints/step-000000")), logits(etude.export(settings["start_from"]))
    )
    with pytest.raises(etude.EtudeError, match="does not fit this model"):
        etude.train(**settings | {"out": "other", "optim.lora_rank": 2})
    shutil.rmtree("run")
    assert etude.train("branch/config.toml", steps=2).metrics[-1]["step"] == 2


SOURCES = """
model = "tiny"
out = "run"
steps = 8
reward = "scoring.py:digits"
rollout = { problems = 3, group = 4, max_tokens = 6 }
checkpoint = { samples = 12 }
[data]
train = [{ use = "sums.jsonl", weight = 1 }, { use = "words.jsonl", weight = 7, reward = "lengths.py:length" }]
[data.eval]
sums = "sums.jsonl"
words = "words.jsonl"
"""


@pytest.fixture
def sources():
    lay_out()
    Path("words.jsonl").write_text("".join(json.dumps({"prompt": f"{n}-2?", "size": n}) + "\n" for n in range(4)))
    Path("lengths.py").write_text("def length(completion, size, **_):\n    return 10 + size + len(completion)")
    Path("several.toml").write_text(SOURCES)
    return "several.toml"


@pytest.mark.parametrize("curriculum", ["guided", "curator"])
def test_sources_are_drawn_by_weight_and_scored_by_their_own_rewards(sources, curriculum):
    rows = etude.train(sources, out="whole", curriculum=curriculum).metrics
    drawn = map(json.loads, Path("whole/choices.jsonl").read_text().splitlines())
    assert Counter(row["place"].partition(".")[0] for row in drawn) == {"sums": 3, "words": 21}
    assert all(row["source/words/reward"] >= 10 > row.get("source/sums/reward", 0) for row in rows[1:])
    assert rows[-1]["eval/words/reward"] >= 10 > rows[-1]["eval/sums/reward"]
    assert {name: figures["problems"] for name, figures in etude.evaluate("whole")["sets"].items()} == {
        "sums": 6,
        "words": 4,
    }
    etude.train(sources, steps=3, curriculum=curriculum)
    etude.train("run/config.toml", steps=8)
    assert outcome("run")[1:] == outcome("whole")[1:]


def test_other_weights_are_another_run(sources):
    etude.train(sources, steps=1)
    Path(sources).write_text(SOURCES.replace("weight = 7", "weight = 2"))
    with pytest.raises(etude.EtudeError, match="the sources of data.train were"):  # noqa: RUF043
        etude.train(sources)


def test_sources_may_be_objects_or_a_list_on_the_command_line(sources):
    data = [{"use": ROWS, "name": "a", "reward": lambda completion, **_: 5.0}, "sums.jsonl"]
    row = etude.train(model="tiny", data=data, eval={"one": ROWS}, steps=1, rollout={"max_tokens": 2}).metrics[-1]
    assert (row["source/a/reward"], row["source/sums/reward"] < 1, "eval/one/accuracy" in row) == (5, True, True)
    changes = parse_overrides(["data.train=[sums.jsonl,words.jsonl]", "data.eval=sums.jsonl", "steps=1"])
    assert "eval_accuracy" in etude.train("job.toml", **changes).metrics[-1]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"train": ["sums.jsonl", "sums.jsonl"]}, "two sources named 'sums'"),
        ({"train": [{"use": "sums.jsonl", "weight": 1}, "words.jsonl"]}, "every source of data.train a `weight`"),
        ({"train": [{"use": "sums.jsonl", "weight": 0}]}, "data.train.0.weight = 0"),
        ({"train": [{"use": "sums.jsonl", "wieght": 1}]}, "data.train.0.wieght"),
        ({"eval": [{"use": "sums.jsonl", "weight": 1}]}, "takes no `weight`"),
        ({"train": [{"use": "words.jsonl", "reward": "math"}]}, "words.jsonl, line 1 has no answer"),
    ],
)
def test_bad_sources_are_named(sources, data, message):
    with pytest.raises(etude.EtudeError, match=message):
        etude.train("job.toml", data=data)


def test_held_out_data_without_a_reward_takes_the_training_sources_or_is_refused(sources):
    train, usual = [{"use": "sums.jsonl", "reward": "exact"}], {"model": "tiny", "rollout": {"max_tokens": 2}}
    assert "reward/exact" in etude.evaluate(data={"train": train, "eval": {"other": "sums.jsonl"}}, **usual)
    train += [{"use": "words.jsonl", "reward": "lengths.py:length"}]
    with pytest.raises(etude.EtudeError, match="held-out data 'other' has no reward"):
        etude.evaluate(data={"train": train, "eval": {"other": "sums.jsonl"}}, **usual)


def test_a_newline_may_be_typed_as_a_stop_string():
    assert parse_overrides([r"rollout.stop=\nQ:"]) == {"rollout.stop": "\nQ:"}
