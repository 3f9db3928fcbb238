"""An example on the defaults, against the best of three hand-set rates with even draws.

python benchmarks/real_tasks.py function_calls|word_problems DATA [--seeds 3,4,5] [--rates 5e-6,1e-5,2e-5]

Each run takes 10 to 30 minutes of one core. The same command resumes, and reuses the finished runs.
"""

import argparse
import runpy
from pathlib import Path

import torch

import etude
from etude.runs.comparison import comparison_text, summarise

EXAMPLES = Path(__file__).parents[1] / "examples"
PLAIN = {"curriculum": "uniform", "objective": "rloo"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("example", choices=["function_calls", "word_problems"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", default="3,4,5")
    parser.add_argument("--rates", default="5e-6,1e-5,2e-5")
    parser.add_argument("--out", type=Path, default=Path("runs/real-tasks"))
    options = parser.parse_args()
    torch.set_num_threads(1)
    task = runpy.run_path(str(EXAMPLES / options.example / "train.py"))["settings"](options.data)
    seeds, rates = list(map(int, options.seeds.split(","))), list(map(float, options.rates.split(",")))

    def train(seed: int, rate: float | None = None) -> list[dict]:
        by_hand = {"optim.lr": rate, "optim.warmup_steps": 3} | PLAIN if rate else {}
        out = options.out / options.example / f"{rate or 'defaults'}-seed-{seed}"
        return etude.train(**task | by_hand, checkpoint={"keep": 1}, seed=seed, out=out).metrics

    # Chosen on a seed that is reported, which saves a run and can only favour the hand-set rate.
    best = max(rates, key=lambda rate: train(seeds[0], rate)[-1]["eval_accuracy"])
    curves = {f"lr={best:g}": [train(seed, best) for seed in seeds], "defaults": [train(seed) for seed in seeds]}
    print(comparison_text(summarise(curves, seeds)))


if __name__ == "__main__":
    main()
