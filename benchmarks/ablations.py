"""The defaults against the defaults without one rule, on SmolLM2-135M-Instruct.

python benchmarks/ablations.py DATA [--seeds 10,11,12,13,14]

The measure is greedy accuracy on held-out problems after a fixed number of steps, paired by seed. A rule is worth
keeping if the mean over all its pairs is at least a point lower without it, or if a test shows a failure that it
prevents. The runs on the defaults also count the steps in which each safeguard acted.

A seed takes about 11 minutes of one core. The same command reuses the finished runs.
"""

import argparse
import json
import math
import runpy
import shutil
import subprocess
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import torch

import etude
from etude.config import read_settings
from etude.config.sources import flatten
from etude.runs.comparison import estimate

ROOT = Path(__file__).parents[1]
ARMS = {
    "defaults": nullcontext(),
    "no step multiplier": patch("etude.learner.steering.MAX_MULTIPLIER", 1.0),
    "no limit on one step": patch("etude.learner.steering.STEP_SHARE", math.inf),
    "no rarity weight": patch("etude.algorithms.objectives.exploring.rarity", lambda group: 1.0),
    "no unlikelihood loss": patch("etude.algorithms.objectives.exploring.UNLIKELIHOOD_WEIGHT", 0.0),
    "no wait for evidence": patch("etude.algorithms.curricula.control.EVIDENCE", -math.inf),
    "no payoffs": patch("etude.algorithms.curricula.curator.Curator._payoffs", lambda *_: None),
}
# Each task has the arms whose rules acted in a trial run of it, or of a task like it, with seed 100.
ON_BOTH = ["no limit on one step", "no rarity weight", "no unlikelihood loss", "no wait for evidence"]
TASKS = {"quickstart": ON_BOTH, "word problems": ["no step multiplier", *ON_BOTH], "wide bank": ["no payoffs"]}
ACTS = {
    "unlikelihood loss": lambda row: row.get("safeguard/doubted", 0) > 0,
    "curator chose": lambda row: row.get("curriculum/chosen", 0) > 0,
    "curator gave up": lambda row: "curriculum/gave_up" in row,
    "allocator skipped": lambda row: row.get("allocation/finished", 1) < 1,
    "recovery held a trial": lambda row: "safeguard/trial_tokens" in row,
}


def task_settings(data: Path) -> dict[str, dict]:
    word_problems = runpy.run_path(str(ROOT / "examples/word_problems/train.py"))["settings"]
    return {
        "quickstart": read_settings("quickstart") | {"steps": 12},
        "word problems": flatten(word_problems(data)) | {"steps": 30},
        "wide bank": flatten(word_problems(data, wide=True)) | {"steps": 40},
    }


def metrics_of(settings: dict, arm: str, out: Path) -> list[dict]:
    """Train one run, of which only the metrics are kept."""
    kept = out.with_suffix(".json")
    if not kept.exists():
        shutil.rmtree(out, ignore_errors=True)
        lean = {"eval.at_start": False, "eval.every": 0, "checkpoint.best": False}
        with ARMS[arm], patch("etude.training.loop.Trainer._save"), patch("etude.runs.folder.RunFolder.write_model"):
            kept.write_text(json.dumps(etude.train(**settings | lean | {"out": out}).metrics))
        shutil.rmtree(out)
    return json.loads(kept.read_text())


def summary(runs: dict[str, list[list[dict]]]) -> dict:
    """One task's figures, from each arm's metrics by seed."""
    accuracy = {arm: [rows[-1]["eval_accuracy"] for rows in by_seed] for arm, by_seed in runs.items()}
    steps = [row for rows in runs["defaults"] for row in rows]
    return {
        "steps": steps[-1]["step"],
        "accuracy": {arm: estimate(values) for arm, values in accuracy.items()},
        "difference": {
            arm: estimate([ours - usual for ours, usual in zip(values, accuracy["defaults"], strict=True)])
            for arm, values in accuracy.items()
            if arm != "defaults"
        },
        "default_steps": len(steps),
        "default_steps_with": {name: sum(map(acted, steps)) for name, acted in ACTS.items()},
        "share_of_tokens_generated": [rows[-1].get("allocation/spent_so_far", 1.0) for rows in runs["defaults"]],
    }


def provenance() -> dict:
    def output(*command: str) -> str:
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.strip()

    name = output("sed", "-n", "/^model name/{s/.*: //p;q}", "/proc/cpuinfo")
    processor = f"{name}, {torch.backends.cpu.get_cpu_capability()}"
    return {"commit": output("git", "rev-parse", "--short", "HEAD"), "processor": processor}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder with the word problems' data files")
    parser.add_argument("--seeds", default="10,11,12,13,14")
    parser.add_argument("--out", type=Path, default=Path("runs/ablations"))
    options = parser.parse_args()
    torch.set_num_threads(1)
    settings, seeds = task_settings(options.data), list(map(int, options.seeds.split(",")))
    runs = {task: {arm: [] for arm in ["defaults", *arms]} for task, arms in TASKS.items()}
    file = ROOT / "benchmarks/results/ablations.json"
    file.parent.mkdir(exist_ok=True)
    for done, seed in enumerate(seeds, 1):  # Seed by seed, so that an experiment that is stopped has every arm.
        for task, arms in runs.items():
            for arm, by_seed in arms.items():
                out = options.out / f"{task} {arm} {seed}".replace(" ", "-")
                by_seed.append(metrics_of(settings[task] | {"seed": seed}, arm, out))
        tasks = {task: summary(arms) for task, arms in runs.items()}
        file.write_text(json.dumps(provenance() | {"seeds": seeds[:done], "tasks": tasks}, indent=2) + "\n")


if __name__ == "__main__":
    main()
