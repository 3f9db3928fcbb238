"""Searches for a control task's observation and reward. They need the `discovery` extra."""

from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from statistics import fmean

from measuring.figures import difference, mean
from measuring.options import Options
from measuring.results import Table
from measuring.searches import Search, exported, in_percent, judged, leading, side_by_side

CONTROL_TASKS = Path(__file__).parents[1] / "control_tasks.py"
EPISODES = 128
# Every candidate trains once, in full, so that both modes spend the same.
EQUAL = {"search.seeds": 1, "search.target": None, "ppo.short_steps": 0, "search.in_flight": 2}
MODES = ("independent", "joint")
# Few enough steps that a task's own observation and reward are not at the ceiling.
TIGHT_STEPS = {"acrobot": 20_480, "reacher": 24_576, "pendulum": 12_288, "double_pendulum": 20_480, "hopper": 24_576}
HELD_BACK = ["pendulum", "double_pendulum", "hopper"]
SMALL_PPO = {"ppo.envs": 32, "ppo.horizon": 16, "ppo.epochs": 4, "ppo.minibatches": 4, "ppo.hidden": 64, "ppo.lr": 3e-3}
MOST_BEHIND, LEAD, UNDER_SHIFT = 5, 15, 30


def _gym_task(name: str, steps: int) -> dict:
    return SMALL_PPO | {"task.use": f"{CONTROL_TASKS}:{name}", "ppo.steps": steps}


def _both_modes(
    options: Options, work: Callable[[Search], dict], tasks: dict[str, dict], seeds: list[int], judges: int
) -> dict[str, dict[str, list[dict]]]:
    """Each task's searches, by mode."""
    cases = list(product(seeds, tasks, MODES))
    searches = (
        Search.of(options, task, None if "task.use" in tasks[task] else task, own, judges)
        for seed, task, mode in cases
        for own in [EQUAL | tasks[task] | {"search.mode": mode, "seed": seed}]
    )
    found = dict(zip(cases, side_by_side(options, work, searches), strict=True))
    return {task: {mode: [found[seed, task, mode] for seed in seeds] for mode in MODES} for task in tasks}


def _compared(found: dict[str, dict[str, list[dict]]], groups: dict[str, list[str]]) -> list[dict]:
    """A row for each task, and for each group of them, in which a seed's figure is its mean over the tasks."""

    def row(name: str, tasks: list[str]) -> dict:
        def percent(mode: str, read: Callable[[dict], float]) -> dict:
            by_seed = zip(*(found[task][mode] for task in tasks), strict=True)
            return mean([100 * fmean(map(read, searches)) for searches in by_seed])

        cells = {"Task": name}
        if "own" in found[tasks[0]]["joint"][0]:
            cells["Its own"] = percent("joint", lambda search: search["own"]["success"])["mean"]
        cells["Mean sample"] = percent("independent", lambda search: fmean(search["tried"]))["mean"]
        sampled, evolved = (percent(mode, lambda search: search["winner"]["success"]) for mode in MODES)
        cells |= {"`independent`": sampled["mean"], "`joint`": evolved["mean"]}
        return cells | {"Difference": difference(evolved, sampled), "By seed": sampled["values"] + evolved["values"]}

    whole = {name: tasks for name, tasks in groups.items() if set(tasks) <= found.keys() and tasks[1:]}
    return [row(name, tasks) for name, tasks in ({f"`{task}`": [task] for task in found} | whole).items()]


def with_the_mutator(options: Options) -> Table:
    """Five searches of 10 candidates in each mode, on six tasks, with a tight budget for training.

    What a search exports is judged by 3 policies on new seeds, as is the task's own observation and reward. The
    targets are a lead for `joint` over all, and no task on which it is 5 points behind its own. It takes an hour.
    """
    search = {"search.iterations": 10, "search.in_flight": 1, "search.episodes": 32}
    search |= {"search.finalists": 1, "search.final_seeds": 2}
    tasks = {"grid-medium": search | {"ppo.steps": 49_152}}
    tasks |= {name: search | _gym_task(name, steps) for name, steps in TIGHT_STEPS.items()}
    found = _both_modes(options, exported, options.cases(tasks), options.seeds(range(20, 25)), 3)
    rows = _compared(found, {"The three held back": HELD_BACK, "All": list(tasks)})
    missed = [f"{row['Task']} is behind its own" for row in rows if row["`joint`"] < row["Its own"] - MOST_BEHIND]
    missed += ["`joint` does not lead"] * (rows[-1]["Difference"]["mean"] <= 0)
    return Table(rows, {"Difference": "+.1f", "By seed": ".0f"}, ["By seed"], missed)


def with_a_model(options: Options) -> Table:
    """Three searches of 8 candidates in each mode, on two tasks with so few steps that first replies mostly fail.

    Each waits for a language model's replies in its `mailbox`: see `proposer=folder` in docs/discovery.md, and give
    --processes 12. A search's best program is judged by 5 policies on new seeds. The target is a lead of 15 points.
    """
    search = {"search.iterations": 8, "search.episodes": 64, "proposer.use": "folder"}
    tasks = {"reacher": search | _gym_task("reacher", 2_048), "panda": search | {"ppo.steps": 16_384}}
    found = _both_modes(options, leading, options.cases(tasks), options.seeds(range(30, 33)), 5)
    rows = _compared(found, {"Both": list(tasks)})
    missed = [f"a lead of {LEAD} points"] * (rows[-1]["Difference"]["mean"] < LEAD)
    return Table(rows, {"Difference": "+.1f", "By seed": ".0f"}, ["By seed"], missed)


def paper_table(options: Options) -> Table:
    """The five bundled tasks in the paper's four modes, with one search for each cell.

    A language model proposes up to 3 candidates, or 2 on `go1`, as in `search-model`. Each sees all earlier results.
    The best is judged by 3 policies on new seeds. It takes about an hour.
    """
    search = {"seed": 40, "search.iterations": 3, "search.seeds": 1, "search.in_flight": 1, "search.tune": False}
    search |= {"search.episodes": EPISODES, "search.target": 0.95, "proposer.use": "folder"}
    steps = {"grid-easy": 262_144, "grid-medium": 262_144, "grid-hard": 524_288, "panda": 196_608}
    tasks = {task: {"ppo.steps": count, "ppo.short_steps": 0} for task, count in steps.items()}
    tasks = options.cases(tasks | {"go1": {"ppo.steps": 2_097_152, "ppo.short_steps": 0, "search.iterations": 2}})
    cases = list(product(tasks, ("joint", "observation", "reward", "sparse")))
    searches = (Search.of(options, task, task, search | tasks[task] | {"search.mode": mode}, 3) for task, mode in cases)
    rows: dict[str, dict] = {}
    for (task, mode), found in zip(cases, side_by_side(options, leading, searches), strict=True):
        row = rows.setdefault(task, {"Task": f"`{task}`", "Steps": tasks[task]["ppo.steps"]})
        row[f"`{mode}`"] = in_percent(found["winner"]["by_seed"], EPISODES)
        for share in found["winner"]["measures"].values():  # A robot's is the share of its steps within tolerance.
            rows.setdefault(f"{task} steps", {"Task": f"`{task}`, by steps"})[f"`{mode}`"] = 100 * share
    return Table(list(rows.values()), {"Steps": ",.0f"} | {f"`{mode}`": ".0f" for _, mode in cases})


def go1_shift(options: Options) -> Table:
    """One policy for each way of training Go1, through programs/go1.py, on the task's pushes and on the shift's.

    The target is 30% of episodes under the shift, without training on it. It takes 15 minutes.
    """
    arms = {
        "1 to 1.4 times, 3 times the steps": {"ppo.steps": 3 * 3_145_728},
        "1 to 1.4 times": {},
        "The task's alone": {"task.use": f"{CONTROL_TASKS}:go1_alone"},
        "Mostly the shift's, as an oracle": {"task.use": f"{CONTROL_TASKS}:go1_at_the_shift"},
    }
    arms, source = options.cases(arms), (CONTROL_TASKS.parent / "programs/go1.py").read_text()
    searches = (Search.of(options, name, "go1", own | {"seed": 50}, 1) for name, own in arms.items())
    rows = []
    for name, found in zip(arms, side_by_side(options, partial(judged, source=source), searches), strict=True):
        row = {"Pushes in training": name, "Success": 100 * found["success"]}
        row["Shifted"] = in_percent(found["shifted"]["by_seed"], EPISODES)
        rows.append(row | {"Shifted, by steps": 100 * fmean(found["shifted"]["measures"].values())})
    best = max((row["Shifted"]["mean"] for row in rows if "oracle" not in row["Pushes in training"]), default=0)
    return Table(rows, missed=[f"{UNDER_SHIFT}% under the shift"] * (best < UNDER_SHIFT))
