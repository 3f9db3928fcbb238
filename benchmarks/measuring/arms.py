"""Arms of training runs, trained, resumed and summarised by the code of `etude compare`."""

import json
import re
import shutil
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from etude import EtudeError
from etude.config.sources import flatten
from etude.jobs.comparing import compare_job
from measuring.figures import Figure, mean
from measuring.options import Options
from measuring.results import Table

LEAN = {"checkpoint.keep": 1, "checkpoint.best": False}
TINY = {"steps": 2, "rollout.problems": 2, "rollout.group": 4, "rollout.max_tokens": 4, "eval.problems": 2}
TINY |= {"warm_start.steps": 1, "warm_start.batch": 2, "warm_start.until": None, "warm_start.cache": False}


@dataclass(frozen=True)
class Arm:
    """One arm's finished runs, in the order of the seeds."""

    summary: dict
    """Its entry in comparison.json."""
    folders: list[Path]
    metrics: list[list[dict]]

    def percent(self, key: str) -> Figure | None:
        """One of the summary's shares, in %. The first arm has no differences."""
        return self.summary[key] and mean([100 * value for value in self.summary[key]["values"]])

    def evaluations(self) -> list[list[dict]]:
        return [[row for row in rows if "eval_accuracy" in row] for rows in self.metrics]

    @property
    def accuracy(self) -> Figure:
        return self.percent("accuracy")

    @property
    def accuracy_before(self) -> float:
        return 100 * statistics.fmean(rows[0]["eval_accuracy"] for rows in self.evaluations())


def tiny_model(options: Options) -> str:
    """A random model of one narrow layer, which takes any prompt."""
    import shapes

    if not ((folder := options.out / "tiny-model") / "tokenizer.json").exists():
        shapes.save_checkpoint("tiny", folder)
    return str(folder)


def forced_settings(options: Options) -> dict:
    """The settings that override both an experiment's and its arms'."""
    return (TINY | {"model": tiny_model(options)} if options.tiny else {}) | options.settings


def compare(
    options: Options, recipe: str | None, task: dict, arms: dict[str, dict], seeds: Sequence[int], case: str = "runs"
) -> dict[str, Arm]:
    """Train each arm on each seed. A run that an earlier call finished, under the same `case` and name, is reused."""
    forced, out = forced_settings(options), options.out / _folder_name(case)
    shared = LEAN | flatten(task) | forced | {"out": str(out)}
    own = {
        _folder_name(name): {key: value for key, value in flatten(arm).items() if key not in forced}
        for name, arm in arms.items()
    }
    result, finished = compare_job(recipe, shared, own, list(seeds), options.processes), {}
    for name, summary in zip(arms, result["arms"], strict=True):
        if summary["accuracy"] is None:
            raise EtudeError(f"Not every run in {out} has a held-out accuracy, which this experiment compares.")
        folders = [out / summary["name"] / f"seed-{seed}" for seed in seeds]
        finished[name] = Arm(summary, folders, list(map(read_metrics, folders)))
        for folder in folders:  # A pretrained model's checkpoint takes gigabytes, and a finished run needs none.
            shutil.rmtree(folder / "checkpoints", ignore_errors=True)
    return finished


def best_rate(
    options: Options, recipe: str | None, task: dict, rates: Sequence[float], seed: int, case: str = "runs"
) -> float:
    """The learning rate that ends with the highest accuracy on one seed. Its arm is named as `lr=2e-05`."""
    rates = rates[:1] if options.tiny else rates
    arms = compare(options, recipe, task, {f"lr={rate:g}": {"optim.lr": rate} for rate in rates}, [seed], case)
    return max(zip(rates, arms.values(), strict=True), key=lambda pair: pair[1].accuracy["mean"])[0]


def arms_table(arms: dict[str, Arm], shown: Sequence[str] = (), more: dict[str, dict] | None = None) -> Table:
    """A row for each arm, with its accuracy and its difference from the first, and its own cells from `more`.

    The page has the other columns only if `shown` names them.
    """
    first_tokens = next(iter(arms.values())).summary["tokens"]["mean"]
    rows = [
        {
            "Arm": name,
            "Accuracy": arm.accuracy,
            "Difference": arm.percent("accuracy_difference"),
            "Steps": arm.summary["step"]["mean"],
            "Seconds": arm.summary["seconds"]["mean"],
            "Tokens": arm.summary["tokens"]["mean"],
            "Tokens, %": 100 * arm.summary["tokens"]["mean"] / first_tokens,
            "At equal tokens": arm.percent("equal_tokens_accuracy"),
        }
        | (more or {}).get(name, {})
        for name, arm in arms.items()
    ]
    formats = {"Difference": "+.1f", "Steps": ".0f", "Seconds": ",.0f", "Tokens": ",.0f", "Tokens, %": ".0f"}
    return Table(rows, formats, [key for key in list(rows[0])[3:] if key not in shown])


def read_metrics(run: Path) -> list[dict]:
    return list(map(json.loads, (run / "metrics.jsonl").read_text(encoding="utf-8").splitlines()))


def _folder_name(name: str) -> str:
    return re.sub(r"[^\w.=]+", "-", name).strip("-.")
