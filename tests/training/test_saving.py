"""Checkpoints that are written while training goes on, and the room that they take."""

import shutil
import signal
import threading
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from small_runs import lay_out, outcome

import etude
from etude.jobs.planning import plan_job
from etude.runs import checkpoints, fallbacks
from etude.training.writing import BackgroundWriter

SAVED = Path("run/checkpoints")


@pytest.fixture(autouse=True)
def without_reports(monkeypatch):
    for module in ("loop", "callbacks"):
        monkeypatch.setattr(f"etude.training.{module}.write_report", lambda _: None)


def train(**settings):
    return etude.train(lay_out(), **{"data.eval": None, "steps": 5, "checkpoint.keep": 9} | settings)


def as_on_a_gpu(monkeypatch):
    make = BackgroundWriter.__init__
    monkeypatch.setattr(BackgroundWriter, "__init__", lambda self, p: make(self, p) or setattr(self, "_is_gpu", True))


def hold_step_2(monkeypatch, until, then=lambda: None):
    """A reward which lets that checkpoint's write begin only once `until` steps are done and the next is sampled."""
    released, save = threading.Event(), checkpoints.save

    def held(folder, step, *rest):
        if step == 2 and not released.is_set():
            assert released.wait(20), "training waited for the write"
            then()
        save(folder, step, *rest)

    def reward(completions, trainer_state):
        if trainer_state.global_step == until:
            released.set()
        return list(map(hash_of, completions))

    monkeypatch.setattr(checkpoints, "save", held)
    return reward


def hash_of(completion):
    return sum(map(ord, completion)) % 7


@pytest.mark.parametrize("until", [2, 3], ids=["in place, while sampling", "from a copy, past an update"])
def test_training_goes_on_during_a_write_which_holds_its_own_step(until, monkeypatch):
    train(out="short", steps=2, reward=hash_of)
    if until == 3:
        as_on_a_gpu(monkeypatch)
    train(reward=hold_step_2(monkeypatch, until))
    ours, theirs = (checkpoints.load(folder, 2)["learner.actor"] for folder in (SAVED, Path("short/checkpoints")))
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


def test_a_callback_hears_of_a_whole_checkpoint_before_the_next_update_even_after_a_fault(monkeypatch):
    heard = []

    class Listener:
        def on_batch(self, groups):
            heard.append("batch")

        def on_checkpoint(self, step, folder):
            heard.append((checkpoints.load(folder.parent, step)["tally"]["step"], (folder / "config.json").exists()))

    as_on_a_gpu(monkeypatch)
    reward = hold_step_2(monkeypatch, 2)

    def failing(completions, trainer_state):
        return [value / (4 - trainer_state.global_step) for value in reward(completions, trainer_state)]

    with pytest.raises(etude.EtudeError, match="ZeroDivisionError"):
        train(reward=failing, callbacks=Listener(), **{"checkpoint.model": True, "checkpoint.keep": 1})
    assert heard == ["batch", "batch", (2, True), "batch", "batch", (4, True)]
    assert [path.name for path in SAVED.iterdir()] == ["step-000004"]


def run_out_of_room():
    raise OSError(28, "No space left on device")


def interrupt_twice():
    for _ in range(2):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        threading.Event().wait(0.05)


@pytest.mark.parametrize(("then", "error"), [(run_out_of_room, etude.EtudeError), (interrupt_twice, KeyboardInterrupt)])
def test_a_fault_during_a_write_stops_the_run_and_loses_no_step(then, error, monkeypatch):
    reward = hold_step_2(monkeypatch, 2, then)
    with pytest.raises(error):
        train(reward=reward)
    assert [path.name for path in SAVED.iterdir()] == ["step-000002"]
    assert outcome(train(reward=reward).path) == outcome(train(reward=reward, out="whole").path)


def test_the_fallback_shares_a_checkpoints_bytes_and_shrinks_when_that_goes(monkeypatch):
    monkeypatch.setattr("etude.training.recovery.NO_FALL_P", -1)
    train(steps=3)
    fallback, tensors = Path("run/fallback.safetensors"), SAVED / "step-000002" / checkpoints.TENSORS
    assert fallback.samefile(tensors)
    stored = load_file(tensors).items()
    weights = {key.replace("learner.actor/weight", "actor"): v.clone() for key, v in stored if ".actor/weight" in key}
    torch.testing.assert_close(fallbacks.read(fallback), weights, atol=0, rtol=0)
    train(steps=4, **{"checkpoint.keep": 1})
    torch.testing.assert_close(load_file(fallback), weights, atol=0, rtol=0)


def test_a_disk_without_hard_links_gets_a_copy_of_the_weights(monkeypatch):
    monkeypatch.setattr("etude.training.recovery.NO_FALL_P", -1)
    monkeypatch.setattr("os.link", lambda *_: run_out_of_room())
    train(steps=3)
    assert fallbacks.stored_step(fallback := Path("run/fallback.safetensors")) == 2
    assert load_file(fallback).keys() == fallbacks.read(SAVED / "step-000002" / checkpoints.TENSORS).keys()


def test_the_planned_room_is_what_a_run_takes_and_a_smaller_disk_is_refused_with_advice_that_works(monkeypatch):
    # The curator's examples, at most 3 MB a checkpoint, are not planned for, and only the tiny model is as small.
    settings = {"steps": 4, "checkpoint.every": 1, "curriculum.use": "uniform"}
    planned, sizes, save = (
        plan_job(etude.config.read_settings(Path(lay_out())) | settings)["disk"],
        [],
        checkpoints._delete,
    )

    def taken():
        return sum({file.stat().st_ino: file.stat().st_size for file in Path("run").rglob("*.safetensors")}.values())

    monkeypatch.setattr(checkpoints, "_delete", lambda old: sizes.append(taken()) or save(old))
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=int(0.9 * planned) - taken()))
    with pytest.raises(etude.EtudeError, match=r"there is room for .* or set checkpoint.keep=1, which"):
        etude.train("job.toml", **settings)
    assert not Path("run").exists()
    etude.train("job.toml", **settings | {"steps": 3, "checkpoint.keep": 1})
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=planned - taken()))
    etude.train("job.toml", **settings | {"steps": 5})  # What it holds already counts as room.
    assert 0.8 * planned < max(sizes) <= 1.02 * planned
