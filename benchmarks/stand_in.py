"""Choose TRL's settings for the pretrained race by running its algorithm in Etude, which is ten times as fast.

Small batches make a run a lottery, so a choice needs more seeds than TRL itself has time for. Its seconds follow its
rollouts, so the choice that needs the fewest is its best.
"""

import argparse
import os
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false", TRANSFORMERS_VERBOSITY="error")

import torch
from courses import COURSES, Choice, as_settings
from racers import run_etude, starting_model

from etude.learner.learner import Learner

AS_TRL = {"objective.use": "dapo", "curriculum.use": "uniform", "allocation.use": "full"}
GRID = (4, 4, 5e-6), (4, 4, 1e-5), (8, 4, 1e-5), (8, 4, 2e-5)
ROLLOUTS_BETWEEN_EVALUATIONS, MOST_ROLLOUTS = 64, 448
accumulate = Learner.accumulate


def coasting(self: Learner, *arguments, **named) -> dict[str, float]:
    """When no group teaches, Etude makes no update, but TRL's Adam goes on by its momentum."""
    if report := accumulate(self, *arguments, **named):
        return report
    for master in self._policy.masters.values():
        master.grad = torch.zeros_like(master)
    return {"loss": 0.0}


@patch.object(Learner, "accumulate", coasting)
def trial(choice: Choice, seed: int) -> str:
    rollouts = choice[0] * choice[1]
    course = replace(COURSES["quickstart"], every=ROLLOUTS_BETWEEN_EVALUATIONS // rollouts)
    settings = as_settings(choice) | AS_TRL | {"steps": MOST_ROLLOUTS // rollouts}
    with tempfile.TemporaryDirectory() as folder:
        end = run_etude(course, starting_model(course, Path(folder)), settings, seed, Path(folder, "run"))[-1]
    return f"{choice}, seed {seed}: {end['accuracy']:.0%} after {end['step'] * rollouts} rollouts"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="+", type=int)
    for seed in parser.parse_args().seeds:
        for choice in GRID:
            print(trial(choice, seed), flush=True)
