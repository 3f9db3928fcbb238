"""The race against TRL on function calls, and the choice of TRL's settings. Both need the `benchmarks` extra."""

from dataclasses import replace
from functools import partial

import time_to_target
from measuring.figures import mean
from measuring.options import Options, cached
from measuring.results import PAGE, Table
from race.courses import COURSES, Course
from race.tuning import accuracy_as_trl

LABELS = {
    "trl": "TRL",
    "engine": "Etude, with TRL's loss, batch and rate",
    "tuning": "+ its objective, batch and steered rate",
    "allocation": "+ its curriculum and allocator: the defaults",
}
TUNING_ROLLOUTS = 256


def _course(options: Options, name: str) -> Course:
    if options.tiny:
        return replace(COURSES["chains"], every=1, most_steps=2, held_out=4, grid=COURSES["chains"].grid[:1])
    return replace(COURSES[name], data=None if COURSES[name].built_in else options.data)


def race(options: Options) -> Table:
    """`time_to_target.py --course function-calls --seeds 0,1,2 --skip curator`, which also draws docs/race.svg.

    --data holds the files of examples/function_calls. A seed takes about an hour, and TRL 9 GB.
    """
    course, seeds = _course(options, "function-calls"), options.seeds(range(3))
    result = time_to_target.run_race(course, seeds, list(LABELS), options.processes, options.out)
    if not options.is_trial:
        from race.plot import draw

        draw(result, PAGE.with_name("race.svg"))
    rows = [
        {"Arm": label, "Seconds": own["seconds"], "Gain": result["gains"].get(arm), "Reached": own["reached"]}
        for label, (arm, own) in zip(LABELS.values(), result["arms"].items(), strict=True)
    ]
    whole = {"mean": result["speedup"], "interval": result["speedup_interval"]}
    rows.append({"Arm": "**In all**", "Gain": whole})
    rows.append({"Arm": "Of that, from the prompts' common beginning", "Gain": result.get("common_beginning_gain")})
    stalled = [f"{row['Arm']} stalled" for row in rows if row.get("Reached", len(seeds)) < len(seeds)]
    return Table(rows, {"Seconds": ",.0f", "Gain": ".3g", "Reached": ".0f"}, ["Reached"], stalled)


def tuning(options: Options) -> Table:
    """TRL's algorithm, run in Etude, with each batch and rate of a pretrained race's grid, for 256 rollouts.

    Small batches make a run a lottery, so a choice needs more seeds than TRL itself has time for. Its seconds follow
    its rollouts, so its best choice is the one that gets furthest on a given number. --data holds the examples' files.
    """
    rows, seeds = [], options.seeds(time_to_target.TUNING_SEEDS)
    for name in options.cases(dict.fromkeys(["function-calls", "word-problems", "quickstart"])):
        course = _course(options, name)
        for choice in course.grid:
            trial, label = partial(accuracy_as_trl, course, choice, TUNING_ROLLOUTS), "{} × {} at {:g}".format(*choice)
            ends = [cached(options.out / f"{name} {label} {seed}.json", partial(trial, seed)) for seed in seeds]
            rows.append({"Course": name, "Problems × group": label, "Accuracy": mean([100 * end for end in ends])})
    return Table(rows)
