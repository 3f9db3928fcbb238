"""A run that was given keys, from its start to its uses."""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import etude
from etude.config import load_config
from etude.jobs.comparing import make_arms
from etude.jobs.parallel import _output_to
from etude.jobs.reporting import report_job
from etude.runs import trackers
from etude.utils.secrets import HIDDEN

CODE = """
class Env:
    def __init__(self, api_key, url):
        assert api_key.startswith("FAKE") and "FAKE" in url
        self.key = api_key

    def reset(self, seed=None, options=None):
        return f"1? {self.key}", {}

    def step(self, reply):
        if self.key == "FAKE-revoked-3":
            raise PermissionError(f"{self.key} is not valid")
        return "", sum(map(ord, reply)) % 2, True, False, {}

class Notifier:
    def __init__(self, token):
        self.header = f"Bearer {token}"

    def on_step(self, metrics):
        assert "FAKE" in self.header

    def state(self):
        return vars(self)

    def restore(self, state):
        assert state == vars(self)
"""


def train(key, steps, host="a"):
    arguments = {"api_key": key, "url": f"postgres://me:{key}@{host}/db"}
    return etude.train(
        model="tiny",
        environment={"use": "keyed.py:Env", "eval_seeds": 2, "args": arguments},
        callbacks=[{"use": "keyed.py:Notifier", "token": f"{key}-hook"}],
        rollout={"problems": 1, "group": 2, "max_tokens": 2},
        steps=steps,
        out="run",
    )


def leaks():
    return [file for file in Path("run").rglob("*") if file.is_file() and b"FAKE" in file.read_bytes()]


def test_keys_are_stored_nowhere_may_be_rotated_and_are_asked_for_again(capfd, monkeypatch):
    Path("keyed.py").write_text(CODE)
    train("FAKE-first-1", 1)
    assert train("FAKE-second-2", 2).metrics[-1]["step"] == 2
    with pytest.raises(etude.EtudeError, match=f"{HIDDEN}@a/db.*{HIDDEN}@b/db"):
        train("FAKE-second-2", 3, host="b")
    with pytest.raises(etude.EtudeError, match=f"{HIDDEN} is not valid"):
        train("FAKE-revoked-3", 3)
    lacking = r"environment.args.api_key and environment.args.url. Give them again"
    for use in (
        lambda: etude.evaluate("run"),
        lambda: etude.train("run/config.toml"),
        lambda: etude.train(start_from="run", out="branch"),
    ):
        with pytest.raises(etude.EtudeError, match=lacking):
            use()
    assert etude.evaluate("run", **{"environment.args.api_key": "FAKE-4", "environment.args.url": "FAKE"})
    assert etude.export("run").is_dir()
    assert not leaks()
    assert "FAKE" not in "".join(capfd.readouterr())

    # Earlier releases stored keys as they were given.
    for file in Path("run").glob("*.*"):
        if file.suffix in (".toml", ".json", ".jsonl"):
            file.write_text(file.read_text().replace(HIDDEN, "FAKE-stored-5"))
    monkeypatch.setattr("etude.utils.secrets.scrubbing._known", ())
    assert "FAKE" not in report_job([Path("run")], None).read_text()
    assert train("FAKE-third-6", 3).metrics[-1]["step"] == 3
    assert "FAKE" not in Path("run/config.toml").read_text() + Path("run/report.html").read_text()


def test_a_tracker_sees_no_key_in_the_settings_or_on_the_command_line(monkeypatch):
    def init(**given):
        seen.append(json.dumps([given, sys.argv]))
        return SimpleNamespace(id=None, define_metric=lambda *_, **__: None)

    seen, words = [], ["etude", "train", "judge.args.api_key=FAKE-1234"]
    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(init=init, run=None))
    monkeypatch.setattr(sys, "argv", words)
    trackers.Trackers(load_config({"tracker.use": "wandb", "judge.args.api_key": "FAKE-1234"}), 0)
    assert (seen[0].count(HIDDEN), "FAKE" in seen[0], sys.argv) == (2, False, words)


def test_a_comparisons_names_and_logs_hold_no_key(capfd):
    arms = make_arms([], ["agent.args.token=FAKE-one-1,FAKE-two-2"])
    assert [arm["agent.args.token"] for arm in arms.values()] == ["FAKE-one-1", "FAKE-two-2"]
    assert "FAKE" not in " ".join(arms)
    with capfd.disabled(), _output_to(Path("log.txt")):
        os.write(2, b"Using FAKE-one-1\n")
    assert Path("log.txt").read_text() == f"Using {HIDDEN}\n"
