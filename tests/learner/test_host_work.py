"""What the host does in an update must not grow with the weights, the micro-batches or the tokens."""

import sys
from dataclasses import replace

import pytest
import torch
from stand_in import H100, stand_in
from tiny_models import DEVICE, make_model, make_samples

from etude.algorithms.objectives import OBJECTIVES
from etude.learner import learner as learner_module
from etude.learner.correction import Correction, Regularisers
from etude.learner.learner import Learner
from etude.learner.optimizer import Optimizer
from etude.learner.schedule import Schedule
from etude.learner.scoring import Scorer
from etude.learner.steering import SteeredRate
from etude.models.policy import Policy
from etude.types import Rollout, Sample

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="it counts on a stand-in device")


def full_learner(policy, batch_tokens):
    """A learner with every part that reads from the device."""
    parts = OBJECTIVES["gspo"](), Scorer(policy, 0.7, batch_tokens), Optimizer(policy), Schedule(1.0, 9), 12
    options = {"correction": Correction(), "steering": SteeredRate(), "regularisers": Regularisers(0.1, entropy=0.01)}
    return Learner(policy, *parts, measures_change=True, **options)


@pytest.mark.parametrize("name", ["llama", "bloom"])
def test_an_update_waits_for_the_device_as_often_whatever_its_size(name):
    waits = []
    for layers, batch_tokens, count in ((1, 1000, 3), (2, 30, 6)):
        samples = [replace(sample, rollout=Rollout([], 0)) for sample in make_samples()[:count]]
        model = make_model(name, num_hidden_layers=layers)
        with stand_in(H100) as device:
            learner = full_learner(Policy(model.to("cuda"), torch.bfloat16, frozenset()), batch_tokens)
            learner.update(samples)
            device.syncs.clear()
            learner.update(samples).log_ratios([sample.rollout for sample in samples])
            learner.reference_logprobs(samples)
        waits.append(dict(device.syncs))
    assert waits[0] == waits[1]
    assert sum(waits[0].values()) == 6  # The report, the norm, Adam's counts, the slopes, and the two calls after.


def test_the_learner_runs_no_line_for_each_token():
    folder, lines = learner_module.__file__.removesuffix("learner.py"), []

    def trace(frame, event, _):
        lines[-1] += event == "line"
        return trace if frame.f_code.co_filename.startswith(folder) else None

    for length in (5, 50):
        mask, values = [False] + [True] * length, [-1.0] * length
        samples = [Sample([token] * (1 + length), mask, 1.0, values, token_advantages=values) for token in (1, 2)]
        learner, tracer = full_learner(Policy(make_model(), torch.float32, frozenset()), 1000), sys.gettrace()
        lines.append(0)
        sys.settrace(trace)
        try:
            learner.update(samples)
        finally:
            sys.settrace(tracer)
    assert lines[0] == lines[1] > 0
