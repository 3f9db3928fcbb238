"""Where a step's time goes on one core.

python benchmarks/step_profile.py RECIPE [key=value ...]
"""

import argparse
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from unittest.mock import patch

import torch

import etude
from etude.config.sources import parse_overrides
from etude.engines.local import LocalEngine
from etude.learner.optimizer import Optimizer
from etude.learner.scoring import Scorer
from etude.runs.tables import text_table
from etude.training.loop import Trainer

PARTS = {
    "Sampling": (LocalEngine, "generate"),
    "Forward": (Scorer, "__call__"),
    "Backward": (Optimizer, "backward"),
    "Adam": (Optimizer, "step"),
}
# These touch the optimiser's memory for the first time.
WARMUP_STEPS = 3
PROMPT = "Ana has 12 pens and buys 5 more. How many pens does she have? Let us think step by step."


def parts(options: argparse.Namespace) -> list[dict[str, str]]:
    seconds: Counter[str] = Counter()

    def timed(name: str, method):
        def call(self, *arguments, **options):
            if name == "Step" and self._state.tally.step == WARMUP_STEPS:
                seconds.clear()
            started = time.perf_counter()
            result = method(self, *arguments, **options)
            seconds[name] += time.perf_counter() - started
            return result

        return call

    with ExitStack() as stack:
        for name, (owner, method) in (PARTS | {"Step": (Trainer, "_step")}).items():
            stack.enter_context(patch.object(owner, method, timed(name, getattr(owner, method))))
        settings = {"data.eval": None, "curriculum.use": None, "device": "cpu"} | parse_overrides(options.settings)
        out = stack.enter_context(tempfile.TemporaryDirectory())
        rows = etude.train(options.recipe, out=out, **settings).metrics[WARMUP_STEPS:]
    whole = seconds.pop("Step")
    seconds["Methods"] = sum(row["curriculum/seconds"] + row.get("allocation/seconds", 0) for row in rows)
    seconds["The rest"] = whole - seconds.total()
    return [{"Step, s": f"{whole / len(rows):.2f}"} | {name: f"{own / whole:.0%}" for name, own in seconds.items()}]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("settings", nargs="*")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(text_table(parts(options)))
