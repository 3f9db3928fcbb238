"""Where there is only a reward: today's defaults, against those of the last release, at equal seconds."""

import json
import os
import pickle
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import suite
from measuring.examples import example
from measuring.figures import difference, mean
from measuring.options import Options, cached
from measuring.release import RELEASE, released_source
from measuring.results import ROOT, Table

# By task: its seconds and seeds. On the last three the untrained model is hardly ever right, so one seed will do.
BUDGETS = {
    "word-problems": (300, (10, 11, 12)),
    "function-calls": (90, (10, 11, 12)),
    "routing": (60, (10,)),
    "extraction": (60, (10,)),
    "rewriting": (60, (10,)),
}
LEAST_GAINS = {"word-problems": 10}


def train(source: Path, settings: dict, seconds: float, more: dict[str, list[dict]]) -> dict:
    paths = os.pathsep.join(map(str, (source, ROOT / "benchmarks", ROOT / "examples")))
    command, job = [sys.executable, ROOT / "benchmarks/race/for_seconds.py"], pickle.dumps((settings, seconds, more))
    done = subprocess.run(
        command, input=job, stdout=subprocess.PIPE, env=os.environ | {"PYTHONPATH": paths}, check=True
    )
    return json.loads(done.stdout.splitlines()[-1])


def reach(options: Options) -> Table:
    """Each task of suite.py with no imitation, on one thread. The models of word problems are also tested on SVAMP.

    --data is as for `first-try`, with svamp.jsonl. It needs the project's git history, and takes an hour of a core.
    """
    today = {"imitation": False, "safeguards.dead_after": 0} | options.settings
    sides = {"today": (ROOT / "src", today), RELEASE: (released_source(options.out / RELEASE), {})}
    rows, missed, runs = [], [], {}
    with ThreadPoolExecutor(options.processes) as pool:
        for name, (seconds, seeds) in options.cases(BUDGETS).items():
            task, more = suite.task(options, name).settings, {}
            if name == "word-problems":
                harder = example("word_problems.train").problems(options.data / "svamp.jsonl")
                more["SVAMP"] = random.Random(0).sample(harder, task["eval.problems"])
            for seed in options.seeds(seeds):
                for side, (source, own) in sides.items():
                    run = partial(train, source, task | own | {"seed": seed}, 1 if options.tiny else seconds, more)
                    file = options.out / f"{name} {side} {seed}.json"
                    runs.setdefault(name, {}).setdefault(side, []).append(pool.submit(cached, file, run))
    for name, by_side in runs.items():
        for test in by_side["today"][0].result()["accuracies"]:
            ours, theirs = (mean([100 * run.result()["accuracies"][test] for run in own]) for own in by_side.values())
            shown, gain = name if test == "held-out" else f"the same, on {test}", difference(ours, theirs)
            rows.append({"Task": shown, "Seconds": BUDGETS[name][0], RELEASE: theirs, "Today": ours, "Gain": gain})
            missed += [shown] * (gain["mean"] < LEAST_GAINS.get(shown, 0))
    return Table(rows, {"Seconds": ".0f", "Gain": "+.1f"}, missed=missed)
