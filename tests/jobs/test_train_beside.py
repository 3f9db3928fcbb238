"""`if_changed="new"`, which trains beside a run that had other settings, data or code."""

from pathlib import Path

import pytest
from small_runs import ROWS, contents, outcome

import etude
from etude.models.tiny import tiny_model, tiny_tokenizer

JOB = {"model": "tiny", "data": ROWS, "steps": 1, "out": "run", "objective": "rloo", "optim": {"lr": 1e-3}}
JOB |= {"rollout": {"problems": 2, "group": 4, "max_tokens": 4}, "if_changed": "new"}


def sevens(completion, **_):
    return sum(map(ord, completion)) % 7 / 7


def fives(completion, **_):
    return sum(map(ord, completion)) % 5 / 5


def test_each_change_has_a_folder_of_its_own_and_finds_it_again():
    first = etude.train(**JOB, reward=sevens)
    Path("run-2").mkdir()
    Path("run-2/notes.txt").write_text("mine")
    before = contents("run") | contents("run-2")
    assert etude.train(**JOB, reward=fives).path.name == "run-3"
    assert outcome("run-3") == outcome(etude.train(**JOB | {"out": "alone"}, reward=fives))
    longer = etude.train(**JOB | {"steps": 2}, reward=fives)
    assert (longer.path.name, longer.metrics[-1]["step"]) == ("run-3", 2)
    assert etude.train(**JOB, reward=fives, start_from=first).path.name == "run-4"
    assert contents("run") | contents("run-2") == before


def test_a_model_object_is_said_to_keep_what_it_learned(capsys):
    job = JOB | {"model": tiny_model(0), "tokenizer": tiny_tokenizer()}
    assert [etude.train(**job, reward=reward).path.name for reward in (sevens, fives)] == ["run", "run-2"]
    assert "with whatever an earlier run taught it" in capsys.readouterr().err


def test_by_default_a_change_is_refused_with_the_way_on():
    etude.train(**JOB, reward=sevens)
    with pytest.raises(etude.EtudeError, match=r'trained otherwise.*if_changed="new"'):
        etude.train(**JOB | {"if_changed": "refuse"}, reward=fives)
    with pytest.raises(etude.EtudeError, match="must be 'refuse' or 'new'"):
        etude.train(**JOB | {"if_changed": "overwrite"}, reward=fives)
