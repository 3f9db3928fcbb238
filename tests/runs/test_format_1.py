"""format-1/ holds runs as commits 9b65553, e03317a (`default`, `curator` and `roles`) and 9dd025b (`steered`)
wrote them.

Every later version must open them. Never make them again.
Their pages were deleted, and their paths were rewritten to /project, as if the folder had been moved.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import TESTS
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import etude
from etude.jobs.reporting import report_job
from etude.runs.folder import RunFolder


@pytest.fixture(autouse=True)
def project(scratch):
    shutil.copytree(TESTS / "format-1", ".", dirs_exist_ok=True)


@pytest.mark.parametrize("name", ["agent", "team", "default", "curator", "roles"])
def test_a_run_resumes_as_the_version_that_wrote_it_would_have(name):
    before = RunFolder(Path(name)).read_metrics()
    assert "3 steps" in report_job([Path(name)], None).read_text()
    rows = etude.train(f"{name}.toml", out=name, steps=4).metrics
    assert rows[:-1] == before
    expected = json.loads(Path(f"{name}-step-4.json").read_text())
    assert {key: rows[-1][key] for key in expected} == pytest.approx(expected, rel=1e-3)
    assert etude.evaluate(name)["length"] == rows[-1]["eval_length"]


def test_a_run_on_the_earlier_defaults_takes_up_no_new_one():
    etude.train("default.toml", out="default", steps=4)
    settings = RunFolder(Path("default")).settings()
    wanted = {"optim.lr": 1e-6, "curriculum.use": "guided", "safeguards.explore": False, "safeguards.recover": False}
    wanted["allocation.length_power"] = 1
    assert settings.items() >= wanted.items()
    with pytest.raises(etude.EtudeError, match=r"optim\.lr was 1e-06 and is now 'auto'"):
        etude.train("default.toml", out="default", steps=5, optim={"lr": "auto"})


@pytest.mark.parametrize("name", ["default", "steered"])
def test_a_run_without_fingerprints_goes_on_and_gains_them(name):
    before = RunFolder(Path(name)).read_metrics()
    assert etude.train(f"{name}.toml", out=name, steps=4).metrics[:-1] == before
    Path("judges.py").write_text(Path("judges.py").read_text().replace("/ 20", "/ 10"))
    with pytest.raises(etude.EtudeError, match="the code of the reward 'digits' has changed"):
        etude.train(f"{name}.toml", out=name, steps=5)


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
    assert "The winner" in Path("search/report.html").read_text()
