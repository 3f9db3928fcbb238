"""Stopping, resuming and extending a run."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from small_runs import ROWS, lay_out, outcome
from tiny_models import make_learner, make_policy, make_samples

import etude
from etude import EtudeError
from etude.algorithms.curricula.uniform import Uniform
from etude.learner.optimizer import Optimizer
from etude.runs import checkpoints
from etude.training.policies import Policies
from etude.training.writing import BackgroundWriter

COMMAND = [sys.executable, "-m", "etude", "train", "job.toml"]


@pytest.fixture
def job():
    return lay_out()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"optim": {"lr": "auto"}},
        {"optim": {"lr": "auto", "lora_rank": 2, "dtype": "bfloat16", "epochs": 2, "minibatches": 2}},
        {"objective": {"use": "dapo", "kl": 0.1}, "optim": {"epochs": 2, "minibatches": 2}},
        {"optim": {"lora_rank": 2, "dtype": "bfloat16"}, "objective": {"kl": 0.1}},
        {"warm_start": {"data": ROWS, "steps": 3, "lr": 1e-3}, "objective": {"kl": 0.1}},
    ],
)
def test_an_extended_run_equals_an_unbroken_one(job, settings):
    etude.train(job, out="whole", **settings)
    for steps in (0, 2, 2, 4, 6):  # Two steps are exactly one pass over the data.
        etude.train(job, steps=steps, **settings)
    assert outcome("run") == outcome("whole")


@pytest.mark.slow
def test_a_crash_at_each_rename_changes_nothing(job, monkeypatch):
    """Renames are the only moments at which a file of the run appears or disappears."""
    etude.train(job, out="whole")
    rename, states = Path.replace, []

    def photograph(source, target):
        for moment in ("before", "after"):
            states.append(shutil.copytree("run", f"crash-{len(states)}"))
            moved = rename(source, target) if moment == "before" else None
        return moved

    with monkeypatch.context() as patch:
        patch.setattr(BackgroundWriter, "submit", lambda _, write: write())  # A folder must hold still to be copied.
        patch.setattr(Path, "replace", photograph)
        etude.train(job, steps=4)
        etude.train(job)
    assert len(states) > 20
    for state in states:
        assert outcome(etude.train(job, out=state).path) == outcome("whole"), state


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_ctrl_c_saves_first(job, name):
    stopped = subprocess.run(
        COMMAND, env=os.environ | {"STOP_AT": "4", "STOP_WITH": name}, capture_output=True, text=True
    )
    assert stopped.returncode == 130
    assert "Saved step 4" in stopped.stderr
    assert "Traceback" not in stopped.stderr
    assert etude.evaluate("run")["length"] == etude.train(job, out="whole").metrics[4]["eval_length"]
    assert outcome(etude.train(job).path) == outcome("whole")


@pytest.mark.parametrize(
    ("owner", "method", "call", "saved"), [(Optimizer, "step", 3, 3), (Policies, "evaluate", 3, 4)]
)
def test_ctrl_c_in_an_update_or_an_evaluation_loses_no_step(job, monkeypatch, owner, method, call, saved):
    original, calls = getattr(owner, method), []

    def interrupted(*args):
        calls.append(args)
        if len(calls) == call:
            signal.raise_signal(signal.SIGINT)
        return original(*args)

    monkeypatch.setattr(owner, method, interrupted)
    with pytest.raises(KeyboardInterrupt):
        etude.train(job)
    assert checkpoints.steps(Path("run/checkpoints"))[-1] == saved
    assert outcome(etude.train(job).path) == outcome(etude.train(job, out="whole").path)


def test_a_reward_that_fails_late_keeps_the_finished_steps(job):
    def score(completions, trainer_state):
        return [len(text) / (3 - trainer_state.global_step) for text in completions]

    with pytest.raises(EtudeError, match="ZeroDivisionError"):
        etude.train(job, reward=score)
    assert checkpoints.steps(Path("run/checkpoints")) == [2, 3]


def test_changed_settings_are_refused_by_name_and_nothing_is_touched(job):
    etude.train(job, steps=2)
    before = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    for settings, message in [
        ({"optim": {"lr": 0.5}, "seed": 1}, "optim.lr was 0.001 and is now 0.5; seed was 0 and is now 1"),
        ({"data": ROWS[:5]}, "data.train has other rows"),
        ({"reward": "exact"}, "reward.use was"),
        ({"steps": 1}, "already at step 2"),
    ]:
        with pytest.raises(EtudeError, match=re.escape(message)):
            etude.train(job, **settings)
    assert before == {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}


def test_a_resumed_run_may_be_evaluated_more_often_and_learns_the_same(job):
    etude.train(job, steps=2)
    rows = etude.train(job, eval={"every": 1}).metrics
    assert [row["step"] for row in rows if "eval_accuracy" in row] == [0, 2, 3, 4, 5, 6]
    assert outcome("run")[1:] == outcome(etude.train(job, out="whole").path)[1:]


def test_a_project_that_was_moved_resumes(job, monkeypatch):
    etude.train(job, steps=2)
    etude.train(job, out="whole")
    monkeypatch.chdir(shutil.copytree(".", "moved", ignore=shutil.ignore_patterns("moved")))
    assert outcome(etude.train(job).path) == outcome("whole")


def test_other_peoples_folders_are_left_alone(job):
    Path("run/model").mkdir(parents=True)
    with pytest.raises(EtudeError, match="its model would be lost"):
        etude.train(job)
    Path("busy").mkdir()
    Path("busy/manifest.json").write_text('{"format": 2}')
    with pytest.raises(EtudeError, match="has format 2"):
        etude.train(job, out="busy")


def test_two_policies_each_get_their_own_weights_back():
    policies = {"coder": make_policy(), "tester": make_policy()}
    learners = {name: make_learner(policy) for name, policy in policies.items()}
    for seed, learner in enumerate(learners.values()):
        learner.update(make_samples(seed))
    checkpoints.save(Path("saved"), 1, *checkpoints.split({name: each.state() for name, each in learners.items()}), 1)
    for name, policy in policies.items():
        fresh = make_policy()
        make_learner(fresh).restore(checkpoints.load_latest(Path("saved"))[name])
        assert all(torch.equal(fresh.masters[key], weight) for key, weight in policy.masters.items())


def test_uniform_sees_each_problem_once_a_pass_and_resumes_anywhere():
    whole = Uniform(range(5), seed=0).draw(20)
    passes = [whole[start : start + 5] for start in range(0, 20, 5)]
    assert all(sorted(order) == list(range(5)) for order in passes)
    assert len(set(map(tuple, passes))) > 1
    for stop in range(20):
        first, second = Uniform(range(5), seed=0), Uniform(range(5), seed=0)
        first.draw(stop)
        second.restore(first.state())
        assert second.draw(20 - stop) == whole[stop:]
