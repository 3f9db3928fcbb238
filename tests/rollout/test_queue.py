"""Sampling ahead of the learner."""

import asyncio
import signal
import threading
from pathlib import Path

import pytest
from small_runs import lay_out, outcome

import etude
from etude.runs import checkpoints

STEPS = {"steps": 8, "checkpoint.every": 4, "data.eval": None, "optim.lr": 0.01}


@pytest.mark.parametrize(("depth", "ages"), [(1, [0, 1, 1, 1]), (3, [0, 1, 2, 3])])
def test_a_batch_is_at_most_depth_updates_old_and_is_corrected_for_it(depth, ages):
    settings = STEPS | {
        "engine.queue_depth": depth,
        "allocation": "two-level",
        "curriculum": "curator",
        "curriculum.prior": 0,
    }
    rows = etude.train(lay_out(), out="whole", **settings).metrics
    assert [row["staleness"] for row in rows] == ages * 2
    assert [row["sampler_gap"] > 0.01 for row in rows] == [age > 0 for age in ages * 2]
    assert all("capped" in row for row in rows)
    for steps in (4, 8):
        etude.train("job.toml", **settings | {"steps": steps})
    assert outcome("run") == outcome("whole")


@pytest.mark.parametrize("depth", [0, 1, 3])
@pytest.mark.parametrize("fault", ["signal", "reward"])
def test_a_stop_at_any_depth_keeps_every_finished_step(depth, fault):
    finished = []

    def reward(completions, trainer_state, **_):
        if not Path("mended").exists() and trainer_state.global_step == 7:
            signal.raise_signal(signal.SIGTERM) if fault == "signal" else 1 / 0
        return [float(len(text)) for text in completions]

    settings = STEPS | {"engine.queue_depth": depth, "reward": reward, "callbacks": [finished.append]}
    with pytest.raises(KeyboardInterrupt if fault == "signal" else etude.EtudeError):
        etude.train(lay_out(), **settings)
    # A fault in a later batch waits for its step.
    assert checkpoints.steps(Path("run/checkpoints"))[-1] == len(finished) == (7 if fault == "reward" else 7 - depth)
    Path("mended").touch()
    assert [row["step"] for row in etude.train("job.toml", **settings).metrics] == list(range(1, 9))


def test_a_later_batchs_environments_work_while_the_learner_does():
    learned = threading.Event()

    class Waiting:
        begun = 0

        def reset(self, problem):
            Waiting.begun += 1
            self.waits = Waiting.begun > 6 + 12  # The trial resets, and the first batch's.

        async def step(self, reply):
            while self.waits and not learned.is_set():
                await asyncio.sleep(0.001)
            return etude.Step(len(reply), done=True)

    settings = STEPS | {"steps": 3, "reward": None, "reward.timeout": 20, "callbacks": [lambda _: learned.set()]}
    rows = etude.train(lay_out(), environment=Waiting, engine={"queue_depth": 2}, **settings).metrics
    assert [row["staleness"] for row in rows] == [0, 1, 2]


def test_dynamic_sampling_refuses_a_deep_queue():
    with pytest.raises(etude.EtudeError, match="queue_depth must be 0 or 1"):
        etude.train(lay_out(), allocation="dynamic", engine={"queue_depth": 2})
