"""The papers' methods against their controls, on SmolLM2-135M-Instruct and the examples' tasks.

python benchmarks/pretrained_methods.py TRIAL DATA [--seeds 0,1,2] [--arms A,B] [key=value ...]

Each run takes about ten minutes of one core. The same command resumes, and reuses the finished runs.
"""

import argparse
import json
import runpy
import shutil
import statistics
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import torch

import etude
from etude.config.sources import flatten, parse_overrides
from etude.runs.comparison import Curves, comparison_text, estimate, summarise
from etude.utils.files import write_text

EXAMPLES = Path(__file__).parents[1] / "examples"
sys.path.insert(0, str(EXAMPLES / "word_problems"))  # The team imports the one agent's script.
SCRIPTS = "word_problems/train.py", "word_problems/team.py", "function_calls/train.py"
one_agent, team, function_calls = (runpy.run_path(str(EXAMPLES / name))["settings"] for name in SCRIPTS)


def curator_arms(data: Path) -> dict[str, dict]:
    task = one_agent(data, wide=True) | {"eval.every": 10}
    return {name: task | {"curriculum.use": name} for name in ("uniform", "curator", "guided")}


def allocation_arms(task: dict, budget: float) -> dict[str, dict]:
    # Exploration's weights would bias the adaptive designs.
    full = task | {"curriculum.use": "uniform", "objective.use": "rloo", "allocation.use": "full", "steps": 30}
    two_level = {"allocation.use": "two-level", "allocation.budget": budget, "allocation.prefix": 0}
    fewer = {"rollout.problems": round(task["rollout.problems"] / 3)}
    return {"full": full, "two-level": full | two_level, "fewer": full | fewer}


def short_reply_arms(data: Path) -> dict[str, dict]:
    return allocation_arms(flatten(one_agent(data, wide=True)) | {"rollout.problems": 12}, budget=0.33)


def long_reply_arms(data: Path) -> dict[str, dict]:
    """Function calls, in one bank with GSM8K, which the model answers at length and seldom gets right."""
    task = flatten(function_calls(data))
    gsm8k = {"use": str(data / "gsm8k_train.jsonl"), "reward": "math"}
    mixed = {"data.train": [{"use": task["data.train"], "name": "calls"}, gsm8k], "rollout.max_tokens": 128}
    arms = allocation_arms(task | mixed | {"eval.every": 10, "eval.problems": 256}, budget=0.25)
    arms["full"]["steps"] = 20  # The others' 30 then take under 70% of its time.
    return arms


def team_arms(data: Path) -> dict[str, dict]:
    return {method: team(data, method) for method in ("at-grpo", "grpo", "single")}


TRIALS: dict[str, Callable[[Path], dict[str, dict]]] = {
    "curator": curator_arms,
    "short-replies": short_reply_arms,
    "long-replies": long_reply_arms,
    "team": team_arms,
}


def metrics_of(settings: dict, out: Path) -> list[dict]:
    """Only the metrics of a finished run are kept, since its folder takes gigabytes."""
    kept = out.with_name(f"{out.name}.json")
    if not kept.exists():
        lean = {"checkpoint.keep": 1, "checkpoint.best": False, "eval.at_start": False}
        write_text(kept, json.dumps(etude.train(**lean | settings, out=out).metrics))
        shutil.rmtree(out)
    return json.loads(kept.read_text())


def seconds_to(target: float, rows: list[dict]) -> float | None:
    """Interpolated between evaluations. If the first is past the target already, its time is taken."""
    points = [(row["seconds"], row["eval_accuracy"]) for row in rows if "eval_accuracy" in row]
    if points[0][1] >= target:
        return points[0][0]
    for (start, low), (end, high) in pairwise(points):
        if high >= target:
            return start + (end - start) * (target - low) / (high - low)
    return None


def arrivals(curves: Curves) -> str:
    """Each arm's time to the first arm's mean final accuracy, as a share of the time of that arm's whole run."""
    first, controls = next(iter(curves.items()))
    target = statistics.fmean(rows[-1]["eval_accuracy"] for rows in controls)
    lines = [f"Seconds to {target:.1%}, in % of {first}'s whole run:"]
    for name, runs in curves.items():
        times = [seconds_to(target, rows) for rows in runs]
        shares = [time and 100 * time / rows[-1]["seconds"] for time, rows in zip(times, controls, strict=True)]
        lines.append(f"  {name}: {', '.join(f'{share:.0f}' if share else 'never' for share in shares)}")
        if all(shares) and len(shares) > 1:
            lines[-1] += "; mean {mean:.0f} ± {margin:.0f}".format(**estimate(shares))
    return "\n".join(lines)


@contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        sys.exit(f"There is no {error.filename}. The example's README says how to make it.")
    except (OSError, etude.EtudeError) as error:
        sys.exit(str(error))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trial", choices=TRIALS)
    parser.add_argument("data", type=Path, help="the folder with the example's data files")
    parser.add_argument("settings", nargs="*", help="for every arm")
    parser.add_argument("--seeds", default="0,1,2")
    parser.add_argument("--arms", help="all by default; the others are compared with the first")
    parser.add_argument("--out", type=Path, default=Path("runs/pretrained-methods"))
    options = parser.parse_intermixed_args()
    torch.set_num_threads(1)
    arms = TRIALS[options.trial](options.data)
    curves: Curves = {name: [] for name in (options.arms.split(",") if options.arms else arms)}
    if not curves.keys() <= arms.keys():
        parser.error(f"--arms takes some of {', '.join(arms)}")
    seeds, changes = list(map(int, options.seeds.split(","))), parse_overrides(options.settings)
    for seed in seeds:  # Seed by seed, so that all arms meet the machine's drift alike.
        for name, runs in curves.items():
            out = options.out / "-".join([options.trial, name, *options.settings, f"seed-{seed}"])
            runs.append(metrics_of(flatten(arms[name]) | changes | {"seed": seed}, out))
    print(comparison_text(summarise(curves, seeds)))
    print(arrivals(curves))


if __name__ == "__main__":
    with plain_errors():
        main()
