"""The defaults against the defaults without one rule, on SmolLM2-135M-Instruct.

python benchmarks/ablations.py DATA [--seeds 0,1,2]

The measure is greedy accuracy on held-out problems after a fixed number of steps, paired by seed. A rule is worth
keeping if the mean over all its pairs is at least a point lower without it, or if a test shows a failure that it
prevents. The runs on the defaults also count the steps in which each safeguard acted.

A seed takes about 11 minutes of one core. The same command at the same commit reuses the finished runs. The arms
are patches and not settings, so they train in this process and not through run.py.
"""

import argparse
import json
import math
import shutil
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import torch
from measuring import results
from measuring.examples import example
from measuring.figures import difference, mean
from measuring.options import seed_list
from measuring.timing import unsaved

import etude
from etude.config import read_settings
from etude.config.sources import flatten

SEEDS = [10, 11, 12, 13, 14]
ARMS = {
    "defaults": nullcontext(),
    "no step multiplier": patch("etude.learner.steering.MAX_MULTIPLIER", 1.0),
    "no limit on one step": patch("etude.learner.steering.STEP_SHARE", math.inf),
    "no rarity weight": patch("etude.algorithms.objectives.exploring.rarity", lambda group: 1.0),
    "no unlikelihood loss": patch("etude.algorithms.objectives.exploring.UNLIKELIHOOD_WEIGHT", 0.0),
    "no wait for evidence": patch("etude.algorithms.curricula.control.EVIDENCE", -math.inf),
    "no payoffs": patch("etude.algorithms.curricula.curator.POWER", 0),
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
    word_problems = example("word_problems.train").settings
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
        lean = {"eval.at_start": False, "eval.every": 0, "checkpoint.best": False, "imitation.use": False}
        with ARMS[arm], unsaved():
            kept.write_text(json.dumps(etude.train(**settings | lean | {"out": out}).metrics))
        shutil.rmtree(out)
    return json.loads(kept.read_text())


def table_of(runs: dict[str, dict[str, list[list[dict]]]]) -> results.Table:
    """A row of accuracies for the defaults, and one of differences for each arm, from the metrics by task and arm."""
    rows = {arm: {"Arm": arm} for arm in ARMS}
    for task, arms in runs.items():
        accuracy = {arm: mean([100 * run[-1]["eval_accuracy"] for run in by_seed]) for arm, by_seed in arms.items()}
        for arm, figure in accuracy.items():
            rows[arm][task] = figure if arm == "defaults" else difference(figure, accuracy["defaults"])
    for arm in ARMS.keys() - {"defaults"}:
        rows[arm]["All pairs"] = mean([gap for task in runs if task in rows[arm] for gap in rows[arm][task]["values"]])
    steps = [row for arms in runs.values() for run in arms["defaults"] for row in run]
    counts = {"Steps": len(steps)} | {name: sum(map(acted, steps)) for name, acted in ACTS.items()}
    rows["defaults"] |= counts
    return results.Table(list(rows.values()), dict.fromkeys(counts, "d"), details=list(counts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder with the word problems' data files")
    parser.add_argument("--seeds", type=seed_list, default=SEEDS, help="other seeds, whose result is only printed")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks/ablations"))
    options, commit = parser.parse_args(), results.commit()
    torch.set_num_threads(1)
    settings = task_settings(options.data)
    runs = {task: {arm: [] for arm in ["defaults", *arms]} for task, arms in TASKS.items()}
    for seed in options.seeds:  # Seed by seed, so that an experiment that is stopped has every arm.
        for task, arms in runs.items():
            for arm, by_seed in arms.items():
                out = options.out / commit / f"{task} {arm} {seed}".replace(" ", "-")
                by_seed.append(metrics_of(settings[task] | {"seed": seed}, arm, out))
    result = results.Result(command="ablations.py", commit=commit, processor=results.processor(), table=table_of(runs))
    print(result.for_terminal())
    if options.seeds == SEEDS:
        result.write(results.RESULTS / "ablations.json")
        results.write_page()


if __name__ == "__main__":
    main()
