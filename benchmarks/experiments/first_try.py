"""The defaults on the five tasks of suite.py, against TRL's best route. Both experiments need the `benchmarks` extra."""

import math
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial

import suite
from measuring.options import Options, cached
from measuring.results import Table
from race.routes import Phase, Route, label, run_in_etude, trl_step_seconds

SECONDS, SEEDS, TUNING_SEED = 120, (10, 11, 12), 100
RATES, FIRST_BATCH, OTHER_BATCH = (1e-4, 2e-4, 4e-4), 4, 8
# The batch and rate that won `race-tuning` on function calls.
GRPO = Phase(4, 2e-5, group=4)
GRPO_SHARE, TIMING_SECONDS = 1 / 3, 8


def apart(function, *arguments):
    """Call it in a process of its own, which gives its memory back."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def tried_routes(options: Options, name: str) -> dict[Route, dict]:
    task, timed = suite.task(options, name), [Phase(FIRST_BATCH, 1e-5), Phase(OTHER_BATCH, 1e-5), GRPO]
    measured = cached(options.out / f"{name}.json", partial(apart, trl_step_seconds, task, timed, TIMING_SECONDS))
    costs, ends = {(phase.rows, phase.group): cost for phase, cost in zip(timed, measured, strict=True)}, {}

    def attempt(*route: Phase) -> None:
        steps = [math.ceil(SECONDS * phase.share / costs[phase.rows, phase.group]) for phase in route]
        trial = partial(apart, run_in_etude, task, route, steps, TUNING_SEED)
        ends[route] = cached(options.out / f"{name} {label(route)}.json", trial)

    def best() -> Phase:
        return max(ends, key=lambda route: ends[route]["accuracy"])[0]

    for rate in RATES:
        attempt(Phase(FIRST_BATCH, rate))
    attempt(replace(best(), rows=OTHER_BATCH))
    attempt(replace(best(), share=1 - GRPO_SHARE), replace(GRPO, share=GRPO_SHARE))
    attempt(GRPO)
    return ends


def tuning(options: Options) -> Table:
    """TRL's routes on one seed, run in Etude for the steps that TRL has time for. A task takes 6 minutes.

    SFT tries three rates, and a second batch at the best. GRPO runs alone, and for the last third of that SFT's time.
    """
    rows = [
        {"Task": name, "Route": label(route), "Steps": end["steps"], "Accuracy": end["accuracy"]}
        | {"Etude's seconds": end["seconds"]}
        for name in options.cases(suite.TASKS)
        for route, end in tried_routes(options, name).items()
    ]
    return Table(rows, {"Steps": ".0f"})
