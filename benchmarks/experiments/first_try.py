"""The defaults on the five tasks of suite.py, against TRL's best route. These need the `benchmarks` extra."""

import math
import multiprocessing
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import shapes
import suite
from measuring.figures import geometric_mean, mean
from measuring.options import Options, cached
from measuring.results import Result, Table
from measuring.timing import Stopwatch, unsaved
from race.routes import Phase, Route, label, run_in_etude, run_in_trl, trl_step_seconds

import etude
from etude.training.policies import Policies

SECONDS, SEEDS, TUNING_SEED = 120, (10, 11, 12), 100
RATES, FIRST_BATCH = (1e-4, 2e-4, 4e-4), 4
# The second batch to try is half the first where that has time for fewer steps than this, and otherwise twice it.
FEW_STEPS = 50
# The batch and rate that won `race-tuning` on function calls.
GRPO = Phase(4, 2e-5, group=4)
GRPO_SHARE, TIMING_SECONDS = 1 / 3, 8
# Etude is evaluated when it passes each of these seconds, until it has reached its target, and at the end.
MARKS = (8, 12, 17, 24, 32, 40, 56, 80, SECONDS)
ACCURACY_TARGETS = {"routing": 93, "word-problems": 70, "function-calls": 88}
MOST_BEHIND, LEAST_SPEED, MEAN_SPEED = 2, 3, 10
# The winners of `first-try-tuning`.
ROUTES: dict[str, Route] = {
    "routing": (Phase(4, 1e-4),),
    "word-problems": (Phase(4, 1e-4),),
    "function-calls": (Phase(2, 5e-5),),
    "extraction": (Phase(8, 2e-4),),
    "rewriting": (Phase(4, 2e-4),),
}


def apart(function, *arguments):
    """Call it in a process of its own, which gives its memory back."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def tried_routes(options: Options, name: str) -> dict[Route, dict]:
    task, ends = suite.task(options, name), {}

    def steps_of(phase: Phase) -> int:
        timing = partial(apart, trl_step_seconds, task, phase, TIMING_SECONDS)
        return math.ceil(
            SECONDS * phase.share / cached(options.out / f"{name} {phase.rows} {phase.group}.json", timing)
        )

    def attempt(*route: Phase) -> None:
        def trial() -> dict:
            return apart(run_in_etude, task, route, list(map(steps_of, route)), TUNING_SEED)

        ends[route] = cached(options.out / f"{name} {label(route)}.json", trial)

    def best() -> Phase:
        return max(ends, key=lambda route: ends[route]["accuracy"])[0]

    for rate in RATES:
        attempt(Phase(FIRST_BATCH, rate))
    if best().rate == RATES[0]:
        attempt(Phase(FIRST_BATCH, RATES[0] / 2))
    attempt(replace(best(), rows=FIRST_BATCH // 2 if ends[(best(),)]["steps"][0] < FEW_STEPS else 2 * FIRST_BATCH))
    attempt(replace(best(), share=1 - GRPO_SHARE), replace(GRPO, share=GRPO_SHARE))
    attempt(GRPO)
    return ends


def tuning(options: Options) -> Table:
    """TRL's routes on one seed, run in Etude for the steps that TRL has time for. A task takes 6 minutes.

    SFT tries three or four rates, and a second batch at the best. GRPO runs alone, and in the last third of that time.
    """
    rows = [
        {"Task": name, "Route": label(route), "Steps": end["steps"], "Accuracy": end["accuracy"]}
        | {"Etude's seconds": end["seconds"]}
        for name in options.cases(suite.TASKS)
        for route, end in tried_routes(options, name).items()
    ]
    return Table(rows, {"Steps": ".0f"})


def trls_side(options: Options) -> Table:
    """TRL's best route on each task, for 120 s and over 3 seeds. Its mean accuracy is the target of `first-try`.

    --data is as for `first-try`. A run takes under 3 minutes.
    """
    rows = []
    for name, route in options.cases(ROUTES).items():
        run = partial(apart, run_in_trl, suite.task(options, name), route, 1 if options.tiny else SECONDS)
        ends = [cached(options.out / f"{name} {seed}.json", partial(run, seed)) for seed in options.seeds(SEEDS)]
        spent = {"Steps": mean([sum(end["steps"]) for end in ends]), "Seconds": mean([end["seconds"] for end in ends])}
        rows.append({"Task": name, "Route": label(route), "Accuracy": mean([end["accuracy"] for end in ends])} | spent)
    return Table(rows, {"Steps": ".0f", "Seconds": ".0f"}, ["Seconds"])


def etudes_curve(settings: dict, target: float, marks: tuple[float, ...], seed: int) -> list[dict]:
    watch, begin = Stopwatch(marks, target), Policies.begin
    quiet = {"steps": 100_000, "eval.every": 0, "eval.at_start": False, "checkpoint.best": False}
    with (
        unsaved(),
        patch.object(Policies, "begin", lambda policies: watch.start(begin(policies))),
        tempfile.TemporaryDirectory() as out,
    ):
        etude.train(**settings | quiet, seed=seed, callbacks=[watch], out=out)
    return watch.curve


def race(options: Options) -> Table:
    """The defaults for 120 s on each task of suite.py, over 3 seeds, against the published result of `first-try-trl`.

    --data holds NAME_train.jsonl and NAME_test.jsonl for clinc, mawps, snips, restaurants and disfl, with the columns
    that suite.py reads. A run takes 3 minutes. One that never reaches TRL's accuracy counts as no faster.
    """
    trl = {row["Task"]: row for row in Result.read("first-try-trl").table.rows}
    in_etude = {(row["Task"], row["Route"]): row for row in Result.read("first-try-tuning").table.rows}
    runs, rows, missed = {}, [], []
    with ThreadPoolExecutor(options.processes) as pool:
        for name in options.cases(ROUTES):
            settings, marks = suite.task(options, name).settings | options.settings, (1,) if options.tiny else MARKS
            run = partial(shapes.apart, etudes_curve, settings, trl[name]["Accuracy"]["mean"], marks)
            files = {seed: options.out / f"{name} {seed}.json" for seed in options.seeds(SEEDS)}
            runs[name] = [pool.submit(cached, file, partial(run, seed)) for seed, file in files.items()]
    for name, futures in runs.items():
        curves, theirs, seconds = [run.result() for run in futures], trl[name]["Accuracy"], trl[name]["Seconds"]["mean"]
        firsts = [next((point for point in curve if point["accuracy"] >= theirs["mean"]), None) for curve in curves]
        ours = mean([curve[-1]["accuracy"] for curve in curves])
        sooner = geometric_mean([seconds / first["seconds"] if first else 1.0 for first in firsts])
        engine = seconds / in_etude[name, trl[name]["Route"]]["Etude's seconds"]
        row = {"Task": name, "TRL": theirs, "Etude": ours, "Target": ACCURACY_TARGETS.get(name), "Sooner": sooner}
        row |= {"Engine": engine, "Imitation": sooner["mean"] / engine, "Reached": sum(map(bool, firsts))}
        rows.append(row | {"Sampled by then": sum(first["step"] - first["imitated"] for first in firsts if first)})
        missed += [f"{name}'s accuracy"] * (ours["mean"] < max(row["Target"] or 0, theirs["mean"] - MOST_BEHIND))
        missed += [f"{name}'s speed"] * (sooner["mean"] < LEAST_SPEED)
    whole = {"Sooner": statistics.geometric_mean(row["Sooner"]["mean"] for row in rows)}
    whole |= {part: statistics.geometric_mean(row[part] for row in rows) for part in ("Engine", "Imitation")}
    missed += ["the mean speed"] * (whole["Sooner"] < MEAN_SPEED)
    counts = ["Reached", "Sampled by then"]
    return Table(
        [*rows, {"Task": "**Geometric mean**"} | whole], dict.fromkeys(["Target", *counts], ".0f"), counts, missed
    )
