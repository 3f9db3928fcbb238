"""Searches for a control task's observation and reward. They need the `discovery` extra."""

import statistics
from pathlib import Path

from measuring.figures import Figure, difference
from measuring.options import Options
from measuring.results import Table

import etude
from etude.discovery.rates import rate_interval

CONTROL_TASKS = Path(__file__).parents[1] / "control_tasks.py"
EPISODES = 256
"""How many episodes each of a winner's seeds is judged on, by default."""
TINY = {"proposer.use": "mutator", "search.iterations": 1, "search.seeds": 1, "search.final_seeds": 1}
TINY |= {"search.episodes": 4, "ppo.envs": 4, "ppo.horizon": 4, "ppo.steps": 16, "ppo.short_steps": 0}


def search(options: Options, name: str, recipe: str | None, settings: dict) -> dict:
    """A search's result. One that was stopped goes on from its folder."""
    forced = (TINY if options.tiny else {}) | options.settings
    return etude.discover(recipe, **settings | forced, out=options.out / name)


def success(result: dict | None) -> Figure | None:
    """The share of episodes that a trained agent wins, in %, with its interval over the training seeds."""
    return result and _in_percent(result["by_seed"], result["interval"])


def success_over(searches: list[dict]) -> Figure:
    """The mean success of several searches' winners, in %, with its interval over the searches."""
    rates = [result["success"] for result in searches]
    return _in_percent(rates, rate_interval(rates, EPISODES))


def _in_percent(rates: list[float], interval: list[float]) -> Figure:
    values = [100 * rate for rate in rates]
    return {"mean": statistics.fmean(values), "interval": [100 * end for end in interval], "values": values}


def with_a_model(options: Options) -> Table:
    """One search on `grid-hard`, and one on `go1`, which takes about an hour.

    Each waits for a language model's replies in its folder: see `proposer=folder` in docs/discovery.md. The published
    winners are in benchmarks/programs, and `etude discover go1 --try benchmarks/programs/go1.py` trains on one.
    """
    rows, cases = [], {"grid-hard": {"search.target": 0.95}, "go1": {"search.iterations": 2, "search.finalists": 1}}
    for task, settings in options.cases(cases).items():
        result = search(options, task, task, settings | {"proposer.use": "folder"})
        shifted, untrained = result["shifted"], result["untrained"].values()
        row = {"Task": f"`{task}`", "Candidates": result["candidates"], "Success": success(result)}
        row |= {"Shifted": 100 * shifted["success"], "Untrained": 100 * max(own["success"] for own in untrained)}
        rows.append(row)
        for measure, share in result["measures"].items():  # A robot's is the share of its steps within tolerance.
            row = {"Task": f"`{task}`, by steps", "Success": 100 * share, "Shifted": 100 * shifted["measures"][measure]}
            rows.append(row | {"Untrained": 100 * max(own["measures"][measure] for own in untrained)})
    return Table(rows, {"Candidates": ".0f"})


def with_the_mutator(options: Options) -> Table:
    """Five searches on `grid-easy`, and one each on `panda` and two Gymnasium tasks.

    The baseline trains on the task's own observation and reward. It takes about half an hour.
    """
    outside = {"search.iterations": 12, "search.target": 0.99}
    cases = {
        "grid-easy": ("grid-easy", {}, range(10, 11 if options.tiny else 15)),
        "panda": ("panda", {"search.target": 0.9}, [10]),
        "Acrobot": (None, outside | {"task.use": f"{CONTROL_TASKS}:acrobot"}, [0]),
        "Reacher": (None, outside | {"task.use": f"{CONTROL_TASKS}:reacher"}, [0]),
    }
    rows = []
    for name, (recipe, settings, seeds) in options.cases(cases).items():
        found = [search(options, f"{name}-{seed}", recipe, settings | {"seed": seed}) for seed in seeds]
        row = {"Task": name, "Success": success_over(found) if found[1:] else success(found[0])}
        rows.append(
            row | {"Baseline": success(found[0]["baseline"]), "Candidates": [own["candidates"] for own in found]}
        )
    return Table(rows, {"Candidates": ".0f"}, ["Candidates"])


def modes(options: Options) -> Table:
    """Searches of 16 candidates on `grid-medium` with the mutator, which samples or evolves them, over 5 seeds."""
    seeds, found = options.seeds(range(10, 15)), {}
    for mode in ("independent", "joint"):
        settings = {"search.mode": mode, "search.iterations": 16, "search.target": None}
        searches = [search(options, f"{mode}-{seed}", "grid-medium", settings | {"seed": seed}) for seed in seeds]
        found[mode] = success_over(searches)
    rows = [{"Mode": f"`{mode}`", "Success": figure} for mode, figure in found.items()]
    rows[-1]["Difference"] = difference(found["joint"], found["independent"])
    return Table(rows, {"Difference": "+.0f"})
