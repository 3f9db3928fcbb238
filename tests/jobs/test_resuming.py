"""A job's claim to its folder."""

import shutil
from pathlib import Path

import pytest
from helpers import TESTS
from small_runs import contents, lay_out

import etude
from etude.jobs import training


def test_a_run_that_appears_between_the_checks_and_the_lock_is_left_alone(monkeypatch):
    def another_process_trains(_):
        shutil.copytree(TESTS / "format-1/team", "run")
        Path("run/.lock").touch()
        left.update(contents("run"))

    left = {}
    monkeypatch.setattr(training, "check_installed", another_process_trains)
    with pytest.raises(etude.EtudeError, match="Another process has worked in"):
        etude.train(lay_out(), steps=1)
    assert contents("run") == left
