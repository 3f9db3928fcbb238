"""Arms that train the pretrained model from one shared start, for set seconds of one core's processor time."""

import multiprocessing
import statistics
import tempfile
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

from filelock import FileLock
from workloads import MODEL

import etude
from etude.runs.folder import RunFolder
from etude.training.policies import Policies
from etude.types import Group
from measuring.arms import forced_settings
from measuring.examples import TINY_ROWS
from measuring.figures import Figure, mean
from measuring.options import Options, cached
from measuring.results import digest
from measuring.timing import Stopwatch

# These runs end by their marks, are evaluated only there, and are never undone or resumed.
PLAIN = {"steps": 100_000, "eval.every": 0, "eval.at_start": False, "checkpoint.every": 0, "checkpoint.best": False}
PLAIN |= {"imitation.use": False, "safeguards.recover": False}


@dataclass(frozen=True)
class Task:
    settings: dict
    warm_start: dict
    """The imitation that gives the start, as Etude's settings of that name."""


@dataclass(frozen=True)
class TimedArm:
    settings: dict = field(default_factory=dict)
    marks: tuple[float, ...] = ()
    """The seconds at which it is evaluated. It ends at the last."""


@dataclass(frozen=True)
class Runs:
    """One arm's finished runs, in the order of the seeds."""

    runs: list[dict]
    before: float
    """The start's accuracy."""

    def at(self, name: str, mark: int = -1) -> Figure:
        """An evaluation's `accuracy`, `step`, `seconds` or generated `tokens`. By default, the last one's."""
        return mean([run["curve"][mark][name] for run in self.runs])

    def accuracy(self, mark: int = -1) -> Figure:
        return self.at("accuracy", mark)

    def metric(self, name: str) -> float:
        """The mean over steps and seeds."""
        return statistics.fmean(run["means"].get(name, 0.0) for run in self.runs)

    def seconds_to(self, target: float) -> list[float | None]:
        """For each seed, when its curve first crosses the accuracy, in straight lines between evaluations."""

        def crossing(curve: list[dict]) -> float | None:
            points = [(0.0, self.before), *((point["seconds"], point["accuracy"]) for point in curve)]
            rising = (pair for pair in pairwise(points) if pair[0][1] < target <= pair[1][1])
            return next((t0 + (t1 - t0) * (target - a0) / (a1 - a0) for (t0, a0), (t1, a1) in rising), None)

        return [crossing(run["curve"]) for run in self.runs]


class Tally(etude.Callback):
    """Counts the draws of each `kind` of row, and the generated tokens of the groups whose rewards were equal."""

    def __init__(self) -> None:
        self.drawn, self.flat_tokens = Counter(), 0

    def on_batch(self, groups: Sequence[Group]) -> None:
        self.drawn.update(group.problem.row.get("kind", "sound") for group in groups)
        flat = [group for group in groups if len(set(group.rewards)) < 2]
        self.flat_tokens += sum(len(rollout.tokens) for group in flat for rollout in group.rollouts)


def _train(settings: dict, marks: tuple[float, ...]) -> dict:
    watch, tally, begin = Stopwatch(marks), Tally(), Policies.begin
    with (
        patch("etude.training.state.RunState.save", return_value=None),
        patch("etude.runs.folder.RunFolder.write_model"),
        patch.object(Policies, "begin", lambda policies: watch.start(begin(policies))),
        tempfile.TemporaryDirectory() as out,
    ):
        rows = etude.train(**settings, callbacks=[watch, tally], out=out).metrics
        suspects = [[row["prompt"], row["reason"]] for row in RunFolder(Path(out)).suspects.rows()]
    numbers = [{name: value for name, value in row.items() if type(value) in (int, float)} for row in rows]
    means = {name: statistics.fmean(row[name] for row in numbers if name in row) for name in set().union(*numbers)}
    counts = {"drawn": tally.drawn, "flat_tokens": tally.flat_tokens, "suspects": suspects}
    return {"curve": watch.curve, "means": means, "first": numbers[0], "last": numbers[-1]} | counts


def _imitate(settings: dict, folder: Path) -> float:
    """Train the start unless it is there, and return its accuracy."""

    def train() -> float:
        with patch("etude.training.state.RunState.save", return_value=None):
            return 100 * etude.train(**settings, out=folder / "run").metrics[-1]["eval_accuracy"]

    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        return cached(folder / "accuracy.json", train)


def _sized(options: Options, settings: dict) -> dict:
    few = {key: rows[:TINY_ROWS] for key, rows in settings.items() if options.tiny and isinstance(rows, list)}
    return settings | few


def shared_start(options: Options, task: Task) -> tuple[str, float]:
    """The start's folder and its accuracy. Experiments with the same demonstrations and test share it."""
    settings = {"model": MODEL} | task.settings | {f"warm_start.{key}": value for key, value in task.warm_start.items()}
    settings = _sized(options, settings | PLAIN | ({"warm_start.steps": 1} if options.tiny else {})) | {"steps": 0}
    named = repr([settings.get(key) for key in ("data.eval", "eval.problems", "warm_start.steps")] + [task.warm_start])
    folder = options.out.parents[1] / "starts" / digest(named)
    with _pool(1) as pool:
        return str(folder / "run/model"), pool.submit(_imitate, settings, folder).result()


def _pool(processes: int) -> ProcessPoolExecutor:
    """Each run has a process of its own, which gives its memory back, and is forked after the imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["etude.training.loop", "transformers.models.llama.modeling_llama", "scipy.optimize"]
    )
    return ProcessPoolExecutor(processes, context, max_tasks_per_child=1)


def train_arms(
    options: Options, case: str, task: Task, arms: dict[str, TimedArm], seeds: Sequence[int]
) -> dict[str, Runs]:
    """Train each arm on each seed. A run that any experiment has finished, for this `case` and commit, is reused."""
    model, before = shared_start(options, task)
    forced = {key: value for key, value in forced_settings(options).items() if not key.startswith("warm_start.")}
    (folder := options.out.parents[1] / "timed-runs" / options.out.name).mkdir(parents=True, exist_ok=True)
    pending: dict[str, list[Future]] = {name: [] for name in arms}
    with _pool(options.processes) as pool:
        for seed in options.seeds(seeds):
            for name, arm in arms.items():
                settings = task.settings | PLAIN | arm.settings | forced | {"model": model, "seed": seed}
                settings = {key: value for key, value in _sized(options, settings).items() if value is not None}
                run = partial(_train, settings, (0.0,) if options.tiny else arm.marks)
                pending[name].append(pool.submit(cached, folder / f"{case} {digest(repr(arm))} {seed}.json", run))
    return {name: Runs([run.result() for run in runs], before) for name, runs in pending.items()}
