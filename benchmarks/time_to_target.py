"""Race Etude against TRL's GRPOTrainer to a held-out accuracy. docs/results.md has the method."""

import argparse
import json
import math
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false", TRANSFORMERS_VERBOSITY="error")

from measuring.figures import geometric_mean, text
from measuring.options import cached, seed_list
from race.courses import COURSES, Choice, Course, as_settings
from race.racers import run_etude, run_trl, starting_model

from etude.runs.tables import text_table

PLAIN = {"curriculum.use": "uniform", "allocation.use": "full"}
# Each arm changes one thing. `engine` is TRL's algorithm in Etude, `tuning` takes Etude's objective, batch and rate,
# `curator` its default curriculum, and `allocation` the rest of its defaults.
ARMS = {
    "trl": {},
    "engine": PLAIN | {"objective.use": "dapo"},
    "tuning": PLAIN,
    "curator": PLAIN | {"curriculum.use": "curator"},
    "allocation": {},
}
LABELS = {"trl": "TRL", "tuning": "+ rate and batch", "curator": "+ curriculum"}
# For each arm, the one after it, and what that one does more. A run in which it never did so is this arm's run too.
UNLESS = {"tuning": ("curator", "chose"), "curator": ("allocation", "skipped")}
TUNED_AS = {arm: "trl" if arm in ("trl", "engine") else "allocation" for arm in ARMS}
# Etude's defaults on prompts with no beginning in common. Only its first steps are run, to be timed.
UNSHARED, UNSHARED_STEPS = "unshared", 4
TUNING_SEEDS = 100, 101
# A trial that takes this many times the best so far is given up.
HOPELESS = 1.25
FORK = multiprocessing.get_context("fork")


def take_a_core(cores) -> None:
    os.sched_setaffinity(0, {cores.get()})
    os.dup2(2, 1)  # Standard output is for the result.


def run(course: Course, start: str, arm: str, choice: Choice | None, seed: int) -> list[dict]:
    settings = (as_settings(choice) if choice else {}) | ARMS.get(arm, {})
    # In a process of its own, which gives its memory back.
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, FORK) as apart:
        racer = run_trl if arm == "trl" else run_etude
        curve = apart.submit(racer, course, start, settings, seed, Path(folder, "run")).result()
    print(f"{course.name}, {arm}, {choice or 'defaults'}, seed {seed}: {curve[-1]}", file=sys.stderr, flush=True)
    return curve


def race(course: Course, start: str, arm: str, seed: int, kept: Path) -> list[dict]:
    if arm in UNLESS:
        fuller, deed = UNLESS[arm]
        if not (curve := race(course, start, fuller, seed, kept))[-1].get(deed, True):
            return curve
    if arm == "engine" and course.data:  # Its steps are TRL's small ones, and far quicker than an evaluation.
        course = replace(course, every=2 * course.every)
    if arm == UNSHARED:
        course = replace(course, numbered=True, most_steps=UNSHARED_STEPS, held_out=1, target=math.inf)
    choice = course.tuned.get(TUNED_AS.get(arm, "allocation"))
    file = kept / f"{course.name}-{arm}-{'x'.join(map(str, choice or ['defaults']))}-{seed}.json"
    return cached(file, lambda: run(course, start, arm, choice, seed))


def race_in_turn(course: Course, start: str, arms: list[str], seed: int, kept: Path) -> dict[str, list[dict]]:
    return {arm: race(course, start, arm, seed, kept) for arm in arms}


def tune(course: Course, start: str, arm: str) -> dict:
    """Every choice on one seed, and the best two on another."""
    seconds: dict[Choice, list[float]] = {choice: [] for choice in course.grid}
    choices = list(course.grid)
    for seed in TUNING_SEEDS:
        best = course.patience
        for choice in choices:
            end = run(replace(course, patience=min(course.patience, HOPELESS * best)), start, arm, choice, seed)[-1]
            seconds[choice].append(end["seconds"] if end["accuracy"] >= course.target else course.patience)
            best = min(best, seconds[choice][-1])
        choices = sorted(choices, key=lambda choice: sum(seconds[choice]))[:2]
    return {"arm": arm, "best": choices[0], "trials": [[*choice, own] for choice, own in seconds.items()]}


def summarise(course: Course, seeds: list[int], curves: dict[str, list[list[dict]]]) -> dict:
    def end(point: dict) -> dict:
        return point if point["accuracy"] >= course.target else point | {"seconds": course.patience}

    ends = {arm: [end(curve[-1]) for curve in own] for arm, own in curves.items()}

    def gain(slow: str, fast: str, axis: str = "seconds") -> dict:
        return geometric_mean([a[axis] / b[axis] for a, b in zip(ends[slow], ends[fast], strict=True)])

    arms = {
        arm: {axis: geometric_mean([end[axis] for end in own]) for axis in ("seconds", "tokens", "step")}
        | {"reached": sum(end["accuracy"] >= course.target for end in own)}
        | {"problems_group_rate": course.tuned.get(TUNED_AS[arm]), "curves": curves[arm]}
        for arm, own in ends.items()
    }
    whole = gain("trl", "allocation")
    return {
        "course": course.name,
        "target": course.target,
        "seeds": seeds,
        "speedup": whole["mean"],
        "speedup_interval": whole["interval"],
        "token_saving": gain("trl", "allocation", "tokens"),
        "gains": {fast: gain(slow, fast) for slow, fast in pairwise(curves)},
        "arms": arms,
    }


def sharing_gain(shared: list[list[dict]], unshared: list[list[dict]]) -> dict:
    """How many times as long the same steps take without a common beginning."""
    ends = [list(zip(*curves, strict=False))[-1] for curves in zip(shared, unshared, strict=True)]
    return geometric_mean([slow["seconds"] / fast["seconds"] for fast, slow in ends])


def as_text(result: dict) -> str:
    rows = [
        {
            "Arm": LABELS.get(arm, f"+ {arm}"),
            "Reached": f"{own['reached']} of {len(result['seeds'])}",
            "Seconds": text(own["seconds"]),
            "Tokens": text(own["tokens"], ",.0f"),
            "Steps": f"{own['step']['mean']:.0f}",
            "Gain": text(result["gains"].get(arm), ".2f"),
        }
        for arm, own in result["arms"].items()
    ]
    speedup = text({"mean": result["speedup"], "interval": result["speedup_interval"]})
    verdict = f"On {result['course']}, Etude reaches {result['target']:.0%} this many times sooner: {speedup}."
    if sharing := result.get("common_beginning_gain"):
        verdict += f"\nA factor of {text(sharing, '.2f')} is from running the prompts' common beginning once."
    return f"{text_table(rows)}\n\n{verdict}\nA run that did not reach the target counts at the time limit."


@contextmanager
def on_own_cores(course: Course, processes: int) -> Iterator[tuple[ProcessPoolExecutor, str, Path]]:
    """A pool whose processes each have a core, the model that the course starts from, and a temporary folder."""
    cores, free = FORK.SimpleQueue(), sorted(os.sched_getaffinity(0))[:processes]
    for core in free:
        cores.put(core)
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(len(free), FORK, take_a_core, [cores]) as pool:
        yield pool, pool.submit(starting_model, course, Path(folder)).result(), Path(folder)


def run_race(course: Course, seeds: list[int], arms: list[str], processes: int, keep: Path | None) -> dict:
    arms = arms + [UNSHARED] * bool(course.data)
    with on_own_cores(course, processes) as (pool, start, folder):
        # Seed by seed, so that all arms meet the machine's drift alike.
        runs = [
            pool.submit(race_in_turn, course, start, side, seed, keep or folder)
            for seed in seeds
            for side in (arms[:1], arms[1:])
        ]
        curves = {arm: [run.result()[arm] for run in runs if arm in run.result()] for arm in arms}
    unshared = curves.pop(UNSHARED, None)
    result = summarise(course, seeds, curves)
    if unshared:
        result["common_beginning_gain"] = sharing_gain(curves["allocation"], unshared)
    return result


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=seed_list, default="0,1,2,3,4", help="default: %(default)s")
    parser.add_argument("--course", choices=COURSES, default="chains-wide", help="default: %(default)s")
    parser.add_argument("--data", type=Path, help="the folder with an example's data files: see its README")
    parser.add_argument("--json", action="store_true", help="print only JSON")
    parser.add_argument("--skip", nargs="+", choices=list(ARMS)[1:-1], default=[], help="arms to leave out")
    parser.add_argument("--tune", nargs="+", choices=set(TUNED_AS.values()), help="search the grid instead of racing")
    parser.add_argument("--processes", type=int, default=2, help="runs at once, each on a core of its own")
    parser.add_argument(
        "--keep", type=Path, help="a folder of finished runs, from which a stopped race goes on; with --data, runs/race"
    )
    options = parser.parse_args()
    if bool(options.data) == bool(COURSES[options.course].built_in):
        parser.error(f"--course {options.course} {'takes no --data' if options.data else 'needs --data FOLDER'}")
    options.keep = options.keep or (options.data and Path("runs/race"))
    if options.processes < 1:
        parser.error(f"--processes must be 1 or more, not {options.processes}")
    if options.keep:
        try:
            options.keep.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            parser.error(f"--keep cannot make the folder {options.keep}: {error.strerror}")
    return options


def main() -> None:
    options = read_options()
    course = replace(COURSES[options.course], data=options.data)
    try:
        course.task()
    except OSError as error:
        sys.exit(f"Cannot read {error.filename}: {error.strerror}. The example's README says how to make it.")
    if options.tune:
        with on_own_cores(course, options.processes) as (pool, start, _):
            for search in [pool.submit(tune, course, start, arm) for arm in options.tune]:
                print(json.dumps(search.result()))
        return
    arms = [arm for arm in ARMS if arm not in options.skip]
    result = run_race(course, options.seeds, arms, options.processes, options.keep)
    print(json.dumps(result) if options.json else as_text(result))


if __name__ == "__main__":
    main()
