"""TRL's algorithm run in Etude, which is many times as fast, to choose TRL's settings for a pretrained race."""

import tempfile
from pathlib import Path
from unittest.mock import patch

import torch

from etude.learner.learner import Learner
from race.courses import Choice, Course, as_settings
from race.racers import run_etude, starting_model

AS_TRL = {"objective.use": "dapo", "curriculum.use": "uniform", "allocation.use": "full"}
accumulate = Learner.accumulate


def coasting(self: Learner, *arguments, **named) -> dict[str, float]:
    """When no group teaches, Etude makes no update, but TRL's Adam goes on by its momentum."""
    if report := accumulate(self, *arguments, **named):
        return report
    for master in self._policy.masters.values():
        master.grad = torch.zeros_like(master)
    return {"loss": 0.0}


@patch.object(Learner, "accumulate", coasting)
def accuracy_as_trl(course: Course, choice: Choice, most_rollouts: int, seed: int) -> float:
    rollouts = choice[0] * choice[1]
    settings = as_settings(choice) | AS_TRL | {"steps": most_rollouts // rollouts, "eval.every": 0}
    with tempfile.TemporaryDirectory() as folder:
        end = run_etude(course, starting_model(course, Path(folder)), settings, seed, Path(folder, "run"))[-1]
    return end["accuracy"]
