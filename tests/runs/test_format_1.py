"""format-1/ holds runs as commits 9b65553, e03317a (`default`, `curator` and `roles`) and 9dd025b (`steered`)
wrote them.

Every later version must open them. Never make them again.
Their pages were deleted, and their paths were rewritten to /project, as if the folder had been moved.
"""

import json
import shutil
from pathlib import Path

import pyarrow.parquet
import pytest
import torch
from helpers import TESTS
from safetensors.torch import load_file
from small_runs import contents
from transformers import AutoModelForCausalLM

import etude
from etude.config import SearchConfig, load_as, load_config
from etude.discovery.folder import SearchFolder
from etude.discovery.rates import rate_interval
from etude.jobs.inputs import read_inputs
from etude.jobs.reporting import report_job
from etude.jobs.training import job_inputs
from etude.runs import checkpoints
from etude.runs.folder import RunFolder
from etude.runs.upgrade import as_begun, settings_in, upgraded_manifest
from etude.runs.upgrade.rows import problems_as_then
from etude.runs.upgrade.states import upgraded_states


@pytest.fixture(autouse=True)
def project(scratch):
    shutil.copytree(TESTS / "format-1", ".", dirs_exist_ok=True)


CHOICES = {
    "agent": ("rloo", "curator", "two-level", 0.02),
    "curator": ("rloo", "curator", "two-level", 0.02),
    "default": ("rloo", "guided", "auto", 1e-6),
    "roles": ("rloo", "uniform", "auto", 0.02),
    "steered": ("explore", "curator", "auto", "auto"),
    "team": ("rloo", "uniform", "full", 0.02),
}


def choices(config):
    return config.objective.use, config.curriculum.use, config.allocation.use, config.optim.lr


def manifest_of(name, **settings):
    manifest = json.loads(Path(name, "manifest.json").read_text())
    return manifest | {"settings": manifest["settings"] | settings}


@pytest.mark.parametrize("name", CHOICES)
def test_a_run_opens_whole_and_goes_on_with_its_choices_under_its_first_command(name):
    folder, command = RunFolder(Path(name)), settings_in(f"{name}.toml") | {"out": name}
    before, files = folder.read_metrics(), contents(name)
    assert folder.status()["state"] == "finished"
    assert choices(load_config(folder.settings())) == choices(job_inputs(command).config) == CHOICES[name]
    assert contents(name) == files
    assert "Finished: 3 of 3 steps" in report_job([Path(name)], None).read_text()
    rows = etude.train(f"{name}.toml", out=name, steps=4).metrics
    assert rows[:-1] == before
    assert etude.evaluate(name)["length"] == rows[-1]["eval_length"]
    assert choices(load_config(folder.settings())) == choices(job_inputs(command).config) == CHOICES[name]


@pytest.mark.parametrize(("name", "curriculum_steps"), [("curator", 4), ("default", 4), ("steered", 1)])
def test_every_part_takes_up_what_its_checkpoint_holds(name, curriculum_steps):
    """`steered` trained on held-out rows, which are now left out, so its curriculum starts afresh."""
    folder = RunFolder(Path(name))
    stored = checkpoints.load_latest(folder.checkpoints)
    etude.train(f"{name}.toml", out=name, steps=4)
    now = checkpoints.load_latest(folder.checkpoints)
    assert now["curriculum"]["steps"] == curriculum_steps
    assert {int(count) for key, count in now["learner.actor"].items() if key.startswith("step/")} == {4}
    assert now["allocator"]["lottery.draws"] == now["learner.actor"]["version"] == 4
    assert now["allocator"]["ledger"]["spent"] > stored["allocator"]["ledger"]["spent"]
    assert upgraded_states(folder.manifest(), now, {"curriculum": {"new": 0}}) is now


def test_a_run_on_the_earlier_defaults_takes_up_no_new_one():
    etude.train("default/config.toml", steps=4)
    wanted = {"optim.lr": 1e-6, "safeguards.recover": False, "data.placeholders": [], "data.context": []}
    assert RunFolder(Path("default")).settings().items() >= wanted.items()
    with pytest.raises(etude.EtudeError, match=r"optim\.lr was 1e-06 and is now 'auto'"):
        etude.train("default.toml", out="default", steps=5, optim={"lr": "auto"})
    with pytest.raises(etude.EtudeError, match=r"objective\.use was 'rloo' and is now 'explore'"):
        etude.train("default.toml", out="default", steps=5, safeguards={"explore": True})


def test_a_command_may_go_on_giving_a_setting_that_its_run_ignored():
    Path("steered/manifest.json").write_text(json.dumps(manifest_of("steered", **{"allocation.budget": 0.3})))
    for steps in (4, 5):
        etude.train("steered.toml", out="steered", steps=steps, allocation={"budget": 0.3})
    with pytest.raises(etude.EtudeError, match=r"allocation\.prefix is for pair"):
        etude.train("steered.toml", out="steered", allocation={"prefix": 1})


def test_a_recipe_that_now_names_its_objective_does_not_change_a_runs():
    manifest, command = upgraded_manifest(manifest_of("steered")), settings_in("chains") | {"optim.lr": "auto"}
    assert as_begun(manifest, command)["objective.use"] == "explore"
    assert as_begun(manifest, settings_in("steered.toml") | {"objective.use": "rloo"})["objective.use"] == "rloo"


def test_a_curriculum_starts_afresh_once_if_its_bank_is_now_other_rows():
    manifest = upgraded_manifest(manifest_of("roles")) | {"upgraded": {"step": 3, "has_other_bank": True}}
    for step, position in ((3, 0), (4, 5)):
        states = {"tally": {"step": step}, "curriculum": {"position": 5}}
        assert upgraded_states(manifest, states, {"curriculum": {"position": 0}})["curriculum"]["position"] == position


def test_a_search_did_not_choose_the_key_that_it_stored():
    assert "OPENAI_API_KEY" in Path("search/config.toml").read_text()
    assert load_as(SearchConfig, settings_in("search/config.toml")).proposer.key_variable is None
    named = settings_in("search.toml") | {"proposer.key_variable": "OPENAI_API_KEY"}
    assert as_begun(SearchFolder(Path("search")).manifest(), named)["proposer.key_variable"] == "OPENAI_API_KEY"


@pytest.mark.parametrize("name", ["default", "steered"])
def test_a_run_without_fingerprints_goes_on_and_gains_them(name):
    before = RunFolder(Path(name)).read_metrics()
    assert etude.train(f"{name}.toml", out=name, steps=4).metrics[:-1] == before
    Path("judges.py").write_text(Path("judges.py").read_text().replace("/ 20", "/ 10"))
    with pytest.raises(etude.EtudeError, match="the code of the reward 'digits' has changed"):
        etude.train(f"{name}.toml", out=name, steps=5)


@pytest.mark.parametrize("source", ["saved.csv", "saved.parquet"])
def test_rows_that_are_now_tidied_keep_their_earlier_digest(source):
    rows = [{"prompt": "1+1?", "answer": " 2,50", "level": 1}, {"prompt": "Total", "answer": " 2,50", "level": 1}]
    Path("saved.csv").write_text("prompt;answer;level\n1+1?; 2,50;1\nTotal; 2,50;1\n")
    if source.endswith(".parquet"):
        rows = [{"prompt": "1+1?", "info": {"a": 1, "b": None}}, {"prompt": "2+2?", "info": {"a": None, "b": 2}}]
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), source)
    inputs = read_inputs({"data.train": source})
    assert [problem.row for problem in problems_as_then(inputs, "data.train")] == rows
    assert [problem.row for problem in inputs.as_read("data.train")] != rows


def test_a_drop_in_run_keeps_its_router_loss_of_zero():
    manifest = upgraded_manifest(manifest_of("steered", **{"data.ignore": ["tools"]}))
    assert as_begun(manifest, {"objective.router_loss": 0.01})["objective.router_loss"] == 0


def test_a_run_without_fingerprints_refuses_other_rows():
    Path("sums.jsonl").write_text(Path("sums.jsonl").read_text().replace("0+1?", "0+2?"))
    with pytest.raises(etude.EtudeError, match=r"data\.train has other rows"):
        etude.train("steered.toml", out="steered", steps=4)


def test_the_model_is_the_checkpoints():
    saved = load_file("agent/checkpoints/step-000003/tensors.safetensors")
    for name, weight in AutoModelForCausalLM.from_pretrained("agent/model").named_parameters():
        assert torch.equal(weight, saved[f"learner.actor/weight/{name}"])


def test_a_search_reopens_with_its_archive_and_result(isolated):
    before = json.loads(Path("search/result.json").read_text())
    result = etude.discover("search.toml", out="search")
    assert {key: result[key] for key in ("winner", "candidates", "by_seed")}.items() <= before.items()
    assert result["interval"] == rate_interval(before["by_seed"], 64)
    assert "The winner" in Path("search/report.html").read_text()
