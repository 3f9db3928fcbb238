"""Faults of the machine, and input past the limits."""

import math
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import TESTS
from small_runs import lay_out, outcome

import etude
from etude import EtudeError
from etude.learner.scoring import Scorer
from etude.runs import checkpoints


@pytest.fixture
def whole():
    return outcome(etude.train(lay_out(), out="whole").path)


def saved_step():
    return checkpoints.load_latest(Path("run/checkpoints"))["tally"]["step"]


def spoil_passes(monkeypatch, numbers, spoil):
    """Each update of job.toml takes one pass."""
    score, passes = Scorer.__call__, iter(range(1, 100))
    monkeypatch.setattr(
        Scorer, "__call__", lambda *given: (spoil if next(passes) in numbers else abs)(1) * score(*given)
    )


@pytest.mark.slow
def test_fifty_kills_at_random_moments_change_nothing():
    result = subprocess.run([sys.executable, TESTS / "killing.py", "train", "50"], capture_output=True, text=True)
    assert "50 kills" in result.stdout, result.stderr[-3000:]


@pytest.mark.parametrize(("room", "done"), [(500, 0), (4000, 2), (10**6, 2), (10**5, 6), (2 * 10**6, 4)])
def test_a_full_disk_is_an_error_and_the_run_resumes(whole, room, done, capsys):
    """The room runs out in the settings, a log, a checkpoint, the model, or the report."""
    if done:
        etude.train("job.toml", steps=done)
        shutil.rmtree("run/model")
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, usual[1]))
    try:
        with pytest.raises(EtudeError, match=r"Cannot (use|write).*too large"):
            etude.train("job.toml")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert not done or saved_step() >= done
    assert outcome(etude.train("job.toml").path) == whole


@pytest.mark.parametrize("file", ["tensors.safetensors", "state.json"])
def test_a_truncated_checkpoint_gives_way_to_the_one_before(whole, file):
    os.truncate(f"whole/checkpoints/step-000006/{file}", 100)
    assert outcome(etude.train("job.toml", out="whole").path) == whole
    for path in Path("whole/checkpoints").glob("step-*"):
        os.truncate(path / file, 0)
    with pytest.raises(EtudeError, match="no older one is whole"):
        etude.train("job.toml", out="whole")


def test_one_nan_gradient_is_skipped(monkeypatch, capsys):
    spoil_passes(monkeypatch, {2}, lambda _: math.nan)
    rows = etude.train(lay_out()).metrics
    assert [row["step"] for row in rows[1:] if row["grad_norm"] is None] == [2]
    assert "Step 2's gradient was not finite" in capsys.readouterr().err
    assert all(torch.tensor(weight).isfinite().all() for weight in outcome("run")[2].values())


@pytest.mark.parametrize(
    ("numbers", "spoil", "message", "step"),
    [
        ({3, 4, 5}, lambda _: math.nan, "not finite 3 times in a row", 4),
        (range(4, 99), lambda _: torch.empty(1 << 50), "Out of memory. Lower optim.micro_batch_tokens", 3),
        ({4}, lambda _: bytearray(1 << 60), "Out of memory", 3),
    ],
)
def test_a_fault_in_an_update_leaves_the_last_checkpoint_whole(monkeypatch, numbers, spoil, message, step):
    with monkeypatch.context() as patch:
        spoil_passes(patch, numbers, spoil)
        with pytest.raises(EtudeError, match=message):
            etude.train(lay_out())
    assert saved_step() == step
    assert [row["step"] for row in etude.train("job.toml", optim={"micro_batch_tokens": 9}).metrics] == list(range(7))


def test_a_second_run_on_one_folder_is_refused_and_harms_nothing(whole, monkeypatch):
    def intrude(_):
        with pytest.raises(EtudeError, match="Another process is working"):
            etude.train("job.toml")
        return 1

    spoil_passes(monkeypatch, {3}, intrude)
    assert outcome(etude.train("job.toml").path) == whole


def endless(path):
    with path.open("wb") as file:
        file.truncate(8 << 30)  # Sparse.


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        ("a.jsonl", endless, "line 1 is over the limit"),
        ("a.csv", endless, "line 1 is over the limit"),
        ("a.csv", 'prompt\n"' + ("x" * 99 + "\n") * 200_000, "line 2 is not valid CSV"),
        ("a.csv", "prompt," + ",".join(map(str, range(500_000))) + ",7\n", "two columns named '7'"),
        ("a.jsonl", '{"prompt": "p", "x": ' + "[" * 5_000_000, "nested too deeply"),
        ("a.jsonl", '{"prompt": "p", "answer": ' + "9" * 5_000_000 + "}", "too long a number"),
        ("a.toml", endless, "over the limit of 1 MiB"),
        ("a.toml", "a." * 400_000 + "a = 1", "over 1000 dots"),
        ("a.toml", "a = " + "[" * 400_000, "not valid TOML"),
        ("a.py", endless, "over the limit"),
    ],
    ids=lambda value: str(value)[:12] if isinstance(value, str) else "endless",
)
def test_input_past_a_limit_is_refused_under_a_cap_on_memory_and_time(name, make, message):
    make(Path(name)) if callable(make) else Path(name).write_text(make)
    words = {"a.toml": ["train"], "a.py": ["discover", "grid-easy", "--try"]}.get(name, ["inspect"])
    capped = ["sh", "-c", 'ulimit -v 1000000 -t 20; exec "$@"', "sh", sys.executable, "-m", "etude", *words, name]
    result = subprocess.run(capped, capture_output=True, text=True, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"})
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert message in result.stderr
    Path(name).unlink()


def test_a_huge_row_from_python_is_refused_before_it_is_tokenised():
    with pytest.raises(EtudeError, match="row 1 is over the limit"):
        etude.train(model="tiny", data=[{"prompt": "1" * 20_000_000}])
