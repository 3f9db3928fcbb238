"""A run knows what it was trained on, and a finished one is never lost."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from small_runs import ROWS, contents, lay_out, outcome, save_model
from transformers import AutoModelForCausalLM

import etude
from etude import EtudeError
from etude.config.sources import parse_overrides
from etude.jobs import comparing
from etude.jobs.training import train_job
from etude.models.tiny import tiny_model, tiny_tokenizer
from etude.runs import saved_models

QUICK = {"steps": 2, "eval.at_start": False, "curriculum": "uniform"}


def edit(file, old, new):
    text = Path(file).read_text()
    assert old in text
    Path(file).write_text(text.replace(old, new))


def refused(message, **settings):
    before = contents("run")
    with pytest.raises(EtudeError, match=message) as raised:
        etude.train("job.toml", **QUICK | settings)
    assert contents("run") == before
    return str(raised.value)


def weights(folder):
    return torch.cat([weight.flatten() for weight in AutoModelForCausalLM.from_pretrained(folder).parameters()])


def test_an_edited_reward_is_refused_and_the_advice_goes_on_from_the_weights():
    etude.train(lay_out(), **QUICK)
    edit("scoring.py", "def digits", "# A comment.\n\n\ndef digits")
    etude.train("job.toml", **QUICK)
    edit("scoring.py", "/ 6", "/ -6")
    refused("the code of the reward 'digits' has changed")
    advice = re.findall("`(.*?)`", refused("the code of the reward 'digits' has changed", steps=4))[-1]
    branch = etude.train("job.toml", **QUICK | parse_overrides(shlex.split(advice)) | {"steps": 0})
    assert branch.path.name == "run-2"
    assert torch.equal(weights(branch.model), weights("run/model"))


def test_added_rows_other_base_weights_and_another_model_object_are_refused():
    etude.train(lay_out(), model=save_model(), **QUICK)
    refused(r"data\.train has other rows", model="base", data=[*ROWS, {"prompt": "9+9?", "answer": "8"}])
    refused("the weights of the model have changed", model=save_model(seed=1))
    shutil.rmtree("run")
    first, second, tokenizer = tiny_model(1), tiny_model(2), tiny_tokenizer()
    etude.train("job.toml", model=first, tokenizer=tokenizer, **QUICK)
    refused("the weights of the model have changed", model=second, tokenizer=tokenizer)
    assert torch.equal(second.lm_head.weight, tiny_model(2).lm_head.weight)
    for steps, model in (3, first), (4, tiny_model(1)):  # As the run left it, and as it began.
        etude.train("job.toml", model=model, tokenizer=tokenizer, **QUICK | {"steps": steps})


def test_what_a_reward_counts_or_caches_is_no_change():
    seen, scale = [], {"by": 1}

    def reward(completion):
        seen.append(completion)
        return len(completion) * scale["by"]

    for steps in (1, 2):
        etude.train(lay_out(), reward=reward, **QUICK | {"steps": steps})
    scale["by"] = -1
    refused("the reward 'reward' has changed, in `scale.by`", reward=reward)


def test_only_the_reward_that_raised_may_be_mended_and_the_run_records_it():
    lay_out()
    Path("pair.py").write_text(
        "def brittle(completions, trainer_state):\n"
        "    return [1 / (1 - trainer_state.global_step)] * len(completions)\n"
        "def length(completion):\n    return len(completion)\n"
    )
    settings = {"reward": ["pair.py:brittle", "pair.py:length"]}
    with pytest.raises(EtudeError, match="ZeroDivisionError"):
        etude.train("job.toml", **QUICK, **settings)
    edit("pair.py", "(1 - ", "(9 - ")
    edit("pair.py", "len(completion)\n", "-len(completion)\n")
    assert "brittle" not in refused("the reward 'length' has changed", **settings)
    edit("pair.py", "-len(completion)", "len(completion)")
    run = etude.train("job.toml", **QUICK, **settings)
    [mending] = json.loads(Path("run/manifest.json").read_text())["mended"]
    assert (mending["step"], "ZeroDivisionError" in mending["failure"], run.metrics[-1]["step"]) == (1, True, 2)
    assert "mended" in Path("run/report.html").read_text()
    edit("pair.py", "(9 - ", "(8 - ")
    refused("the reward 'brittle' has changed", **settings)


def test_a_finished_run_without_checkpoints_stays_finished_and_exports_and_branches():
    etude.train(lay_out(), **QUICK)
    shutil.rmtree("run/checkpoints")
    before = contents("run")
    assert etude.train("job.toml", **QUICK).metrics[-1]["step"] == 2
    assert contents("run") == before
    refused("already at step 2", steps=1)
    refused("its checkpoints are gone.*start_from", steps=3)
    assert torch.equal(weights(etude.export("run", "exported")), weights("run/model"))
    assert torch.equal(weights(etude.train(start_from="run", out="branch", steps=0).model), weights("run/model"))
    assert (
        etude.train("job.toml", **QUICK | {"start_from": "run", "out": "branch", "steps": 1}).metrics[-1]["step"] == 1
    )


def test_a_finished_run_keeps_its_best_when_its_model_and_checkpoints_are_gone():
    etude.train(lay_out(), **QUICK)
    for name in ("checkpoints", "model"):
        shutil.rmtree(f"run/{name}")
    assert "start_from" not in refused("its checkpoints are gone")


def test_the_users_files_outlive_an_old_checkpoint():
    etude.train(lay_out(), **QUICK)
    Path("run/checkpoints/step-000002/scores.txt").write_text("Good")
    etude.train("job.toml", **QUICK | {"steps": 3, "checkpoint.keep": 1})
    assert list(contents("run/checkpoints/your-files-step-000002").values()) == [b"Good"]
    assert not Path("run/checkpoints/step-000002").exists()


def test_the_advice_offers_only_what_works():
    settings = {"model": save_model(), "optim.lora_rank": 2}
    etude.train(lay_out(), **QUICK | settings)
    assert "start_from" not in refused("lora_rank was 2", **settings | {"optim.lora_rank": 4})
    with pytest.raises(EtudeError, match=r"Add optim\.lora_alpha=4\."):
        etude.train(start_from="run", out="stronger", optim={"lora_alpha": 16})
    etude.train(start_from="run", out="branch", steps=1)
    with pytest.raises(EtudeError, match=r"To start again from the weights of \S*run, add `out=\S*branch-2`"):
        etude.train(start_from="run", out="branch", seed=1)
    edit("base/config.json", '"use_cache": true', '"use_cache": false')
    etude.train("job.toml", **QUICK | settings)
    edit("base/config.json", "10000.0", "500.0")
    refused(r"the config\.json of the model has changed", **settings)
    save_model(seed=1)
    assert "start_from" not in refused("the weights of the model have changed", **settings)


def test_a_branch_is_given_the_key_that_its_run_did_not_store():
    Path("guess.py").write_text(
        "class Guess:\n"
        "    def __init__(self, api_key): pass\n"
        "    def reset(self, seed=None, options=None): return '1?', {}\n"
        "    def step(self, reply): return '', len(reply), True, False, {}\n"
    )
    environment = {"use": "guess.py:Guess", "eval_seeds": 2, "args": {"api_key": "first-key-0001"}}
    etude.train(model="tiny", environment=environment, rollout={"problems": 1, "max_tokens": 2}, steps=1, out="run")
    branch = etude.train(start_from="run", out="branch", **{"environment.args.api_key": "other-key-0002"})
    assert branch.metrics[-1]["step"] == 1


def test_an_evaluation_names_a_reward_that_was_edited_since(capsys):
    etude.train(lay_out(), **QUICK)
    etude.evaluate("run")
    etude.evaluate("run", reward=lambda completion: 1)
    assert "has changed" not in capsys.readouterr().err
    edit("scoring.py", "/ 6", "/ 3")
    etude.evaluate("run")
    assert "the code of the reward 'digits' has changed" in capsys.readouterr().err


def test_a_branch_has_a_warm_start_only_if_it_asks_for_one():
    warm = {"data": "sums.jsonl", "steps": 1, "lr": 0.01}
    start = weights(etude.train(lay_out(), steps=0, warm_start=warm).model)
    assert torch.equal(weights(etude.train(start_from="run", out="plain").model), start)
    assert not torch.equal(weights(etude.train(start_from="run", out="warm", warm_start={"steps": 3}).model), start)
    with pytest.raises(EtudeError, match=r"warm_start\.steps needs demonstrations"):
        etude.train(start_from="plain", out="none", warm_start={"steps": 3})


def test_extending_keeps_the_users_files_in_the_model():
    etude.train(lay_out(), **QUICK)
    mine = {"README.md": "My card", "notes/plan.txt": "Later", "generation_config.json": '{"max_new_tokens": 3}'}
    for name, text in mine.items():
        Path("run/model", name).parent.mkdir(exist_ok=True)
        Path("run/model", name).write_text(text)
    etude.train("job.toml", **QUICK | {"steps": 3})
    assert {name: Path("run/model", name).read_text() for name in mine} == mine
    assert outcome("run")[2] == outcome(etude.train("job.toml", **QUICK | {"steps": 3, "out": "whole"}).path)[2]


def test_a_kill_at_any_rename_leaves_a_model_and_the_next_reader_completes_it(monkeypatch):
    def save(step):
        with saved_models.saving(Path("run/best"), {"step": step}) as partial:
            partial.mkdir()
            for name in ("config.json", "model.safetensors"):
                (partial / name).write_text(str(step))

    save(1)
    rename, states = Path.replace, []
    with monkeypatch.context() as patch:
        patch.setattr(
            Path, "replace", lambda *paths: (states.append(shutil.copytree("run", str(len(states)))), rename(*paths))
        )
        save(2)
    assert len(states) == 4
    for best in (Path(state, "best") for state in states):
        assert (best / "model.safetensors").exists()
        saved_models.finish_saving(best)
        step = str(json.loads((best / "etude.json").read_text())["step"])
        assert (best / "config.json").read_text() == (best / "model.safetensors").read_text() == step


def test_a_comparison_refuses_an_edited_reward(monkeypatch):
    monkeypatch.setattr(comparing, "train_all", lambda runs, _: [train_job(settings) for settings in runs.values()])
    job, arms = lay_out(), comparing.make_arms([], ["objective=rloo,dapo"])
    comparing.compare_job(job, {"steps": 1}, arms, [0, 1], 1)
    edit("scoring.py", "/ 6", "/ 3")
    with pytest.raises(etude.EtudeError, match=r"In the arm 'objective=rloo'.*the reward 'digits' has changed"):
        comparing.compare_job(job, {"steps": 1}, arms, [0, 1], 1)


def test_a_cached_warm_start_is_not_used_once_its_reward_is_edited(capsys):
    job, warm_start = lay_out(), {"data": "sums.jsonl", "steps": 2, "until": 0.9, "cache": True}
    for out, is_cached in (("first", False), ("again", True), ("edited", False)):
        if out == "edited":
            edit("scoring.py", "/ 6", "/ 3")
        etude.train(job, steps=0, warm_start=warm_start, out=out)
        assert ("loaded from the cache" in capsys.readouterr().err) == is_cached


def test_a_file_that_the_reward_reads_counts_and_its_log_and_key_do_not():
    for name in ("words.txt", "seen.txt", "api_key.txt"):
        Path(name).write_text("1")
    lay_out()
    Path("scoring.py").write_text(
        "def log(text):\n    print(text, file=open('seen.txt', 'a'))\n"
        "def digits(completion):\n    log(open('api_key.txt').read())\n"
        "    return float(open('words.txt').read() in completion)\n"
    )
    etude.train("job.toml", **QUICK)
    edit("api_key.txt", "1", "2")
    etude.train("job.toml", **QUICK)
    edit("words.txt", "1", "2")
    refused(r"the reward 'digits' has changed, in `words\.txt`")
