"""A curriculum against even draws on `chains-wide`, with rewards shaped as users shape them.

python benchmarks/shaped_rewards.py [--rewards plain,noise] [--curricula curator,pcl] [--seeds 0,1,2] [key=value ...]
"""

import argparse
import random
import tempfile
from collections.abc import Callable
from difflib import SequenceMatcher
from pathlib import Path

import torch

import etude
from etude.config.sources import parse_overrides
from etude.runs.comparison import estimate
from etude.runs.tables import text_table
from etude.tasks import TASKS
from etude.utils.console import hushed

Shape = Callable[[str, str], float]


def prefix_share(reply: str, answer: str) -> float:
    return sum(reply[:end] == answer[:end] for end in range(1, len(answer) + 1)) / len(answer)


def four_rewards(reply: str, answer: str) -> float:
    ends_well = reply[-2:-1] == "#"
    return 2 * (reply == answer) + 0.5 * ends_well + 0.5 * (reply[-1:] == answer[-1]) - 0.005 * len(reply)


SHAPES: dict[str, Shape] = {
    "plain": lambda reply, answer: float(reply == answer),
    "length": lambda reply, answer: (reply == answer) - 0.01 * len(reply),
    "prefix credit": prefix_share,
    "long penalty": lambda reply, answer: (reply == answer) - 1.0 * (len(reply) > 50),
    "last digit credit": lambda reply, answer: 0.7 * (reply == answer) + 0.3 * (reply[-1:] == answer[-1]),
    "outliers": lambda reply, answer: -5.0 if random.random() < 0.003 else float(reply == answer),
    "noise": lambda reply, answer: (reply == answer) + random.gauss(0, 0.2),
    "four summed": four_rewards,
    # As with a reward model, whose scores can be compared only among replies to one prompt.
    "offset by problem": lambda reply, answer: (reply == answer) + len(answer) / 30,
    "likeness": lambda reply, answer: SequenceMatcher(None, reply, answer).ratio(),
}


def accuracy(shape: Shape, curriculum: str, seed: int, settings: dict) -> float:
    def shaped(completion: str, answer: str, **row: object) -> dict[str, float]:
        return {"score": shape(completion, answer), "acc": completion == answer}

    with tempfile.TemporaryDirectory() as out, hushed(True):
        given = {"steps": 40, "optim.lr": 2e-4, "eval.every": 0, "checkpoint.every": 0} | settings
        run = etude.train("chains-wide", reward=shaped, curriculum=curriculum, seed=seed, out=Path(out), **given)
    return 100 * run.metrics[-1]["eval_accuracy"]


def bank(name: str, rows: int | None) -> dict:
    return {"data.train": TASKS[name].rows("train")[:rows] if rows else name}


def figure(values: list[float], sign: str = "") -> str:
    result = estimate(values)
    return f"{result['mean']:{sign}.1f}" + (f" ± {result['margin']:.1f}" if result["margin"] is not None else "")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rewards", default=",".join(SHAPES))
    parser.add_argument("--curricula", default="curator")
    parser.add_argument("--seeds", default="0,1,2,3,4")
    parser.add_argument("--bank", default="chains-wide", choices=["chains-wide", "chains"])
    parser.add_argument("--rows", type=int, help="train on only so many of the bank's problems")
    parser.add_argument("settings", nargs="*")
    options = parser.parse_args()
    torch.set_num_threads(1)
    seeds, settings = list(map(int, options.seeds.split(","))), parse_overrides(options.settings)
    settings = bank(options.bank, options.rows) | settings
    table = []
    for name in options.rewards.split(","):
        even = [accuracy(SHAPES[name], "uniform", seed, settings) for seed in seeds]
        table.append({"Reward": name, "uniform": figure(even)})
        for curriculum in options.curricula.split(","):
            gains = [
                accuracy(SHAPES[name], curriculum, s, settings) - base for s, base in zip(seeds, even, strict=True)
            ]
            table[-1][f"{curriculum}, gain"] = figure(gains, "+")
    print(text_table(table))
