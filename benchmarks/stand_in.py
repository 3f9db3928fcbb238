"""Choose TRL's settings for a pretrained race by running its algorithm in Etude, which is many times as fast.

Small batches make a run a lottery, so a choice needs more seeds than TRL itself has time for. Its seconds follow its
rollouts, so its best choice is the one that gets furthest on a given number of them.
"""

import argparse
import os
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false", TRANSFORMERS_VERBOSITY="error")

import torch
from courses import COURSES, Choice, Course, as_settings
from racers import run_etude, starting_model

from etude.learner.learner import Learner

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
def trial(course: Course, choice: Choice, seed: int, most_rollouts: int) -> str:
    rollouts = choice[0] * choice[1]
    settings = as_settings(choice) | AS_TRL | {"steps": most_rollouts // rollouts, "eval.every": 0}
    with tempfile.TemporaryDirectory() as folder:
        end = run_etude(course, starting_model(course, Path(folder)), settings, seed, Path(folder, "run"))[-1]
    return f"{choice}, seed {seed}: {end['accuracy']:.0%} after {end['step'] * rollouts} rollouts"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="+", type=int)
    parser.add_argument("--course", choices=COURSES, default="quickstart")
    parser.add_argument("--data", type=Path, help="the folder with an example's data files")
    parser.add_argument("--rollouts", type=int, default=256, help="after which a trial is evaluated")
    options = parser.parse_args()
    course = replace(COURSES[options.course], data=options.data)
    for seed in options.seeds:
        for choice in course.grid:
            print(trial(course, choice, seed, options.rollouts), flush=True)
