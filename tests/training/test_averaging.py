"""The average of a run's weights, which is the model that it evaluates and saves."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from small_runs import lay_out, save_model
from transformers import AutoModelForCausalLM

import etude
from etude.learner.averaging import RECENCY
from etude.runs.events import WENT_BACK
from etude.runs.stored import Stored
from etude.training.recovery import Recovery

TALKS = [{"prompt": f"{number}?", "completion": "+" * (1 + number % 3)} for number in range(12)]
JOB = {"data": TALKS[:9], "eval": TALKS[9:], "imitation": {"batch": 3, "lr": 3e-3}, "rollout.max_tokens": 4}
JOB |= {"optim.dtype": "float32"}
NAME = "model.norm.weight"


def saved(folder):
    return load_file(Path(folder, "model.safetensors"))[NAME]


def test_the_model_is_the_weighted_mean_of_the_steps_and_training_does_not_feel_it():
    def steps_of(model, **settings):
        seen = []
        watch = [lambda row: seen.append(model.get_parameter(NAME).detach().clone())]
        etude.train(**JOB, **settings, model=model, tokenizer="base", steps=6, callbacks=watch)
        return torch.stack(seen)

    plain, model = (AutoModelForCausalLM.from_pretrained(save_model()) for _ in range(2))
    steps = steps_of(plain, out="plain", optim={"average": False})
    assert torch.equal(steps_of(model, out="run", **{"eval.every": 1}), steps)
    shares = torch.tensor([float(torch.arange(step, step + RECENCY).prod()) for step in range(1, 7)])
    assert torch.allclose(saved("run/model"), shares @ steps / shares.sum(), atol=1e-6)
    assert not torch.allclose(saved("run/model"), steps[-1], atol=1e-4)
    assert torch.equal(saved("plain/model"), steps[-1])
    assert torch.equal(model.get_parameter(NAME), saved("run/model"))


def test_evaluations_checkpoints_exports_and_branches_all_have_the_average():
    checkpoint = {"every": 3, "model": True}
    run = etude.train(**JOB, model=save_model(), steps=6, checkpoint=checkpoint, out="run", **{"eval.every": 3})
    for step in (3, 6):
        [folder] = Path("run/checkpoints").glob(f"step-*{step}")
        loss = etude.evaluate(folder, eval=TALKS[9:])["loss"]
        assert loss == pytest.approx(run.metrics[step]["eval_loss"], rel=1e-5)
        etude.train(start_from=folder, data=TALKS[:9], eval=TALKS[9:], steps=0, out=f"branch{step}")
        [model] = folder.rglob("model.safetensors")
        assert torch.equal(saved(f"branch{step}/model"), saved(model.parent))
    assert torch.equal(saved("branch6/model"), saved("run/model"))


@pytest.mark.parametrize(("average", "kept"), [("auto", False), (True, True)])
def test_independent_draws_are_averaged_only_if_that_is_asked_for(average, kept):
    etude.train(lay_out(), steps=2, optim={"average": average})
    assert (f"average/{NAME}" in Stored.at("run").states()["learner.actor"]) == kept


@pytest.mark.parametrize("goes_back", [False, True])
def test_the_report_calls_the_model_an_average_only_if_it_is_one(goes_back, monkeypatch):
    def go_back(self, step, groups):
        self._policies.learners["actor"].slow_down()
        figures = ("trial_tokens", "damaged_reward", "restored_reward", "slowed")
        return {WENT_BACK: 0} | {f"safeguard/{name}": 1 for name in figures}

    if goes_back:
        monkeypatch.setattr(Recovery, "review_end", go_back)
    run = etude.train(lay_out(), steps=2, optim={"average": True})
    assert ("as an average" in (run.path / "report.html").read_text()) != goes_back
