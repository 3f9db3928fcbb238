"""What an allocator saves on SmolLM2-135M and GSM8K, against finishing every rollout of the same problems.

    python benchmarks/allocation_speed.py --gsm8k PATH/train.jsonl

The sides take turns, seed by seed. The predictor's warm-up step is left out of both. Exits with 1 if it takes
over 65% of the seconds.
"""

import argparse
import sys
import tempfile

import etude
from etude.config.methods import without_foreign
from etude.runs.comparison import estimate
from etude.runs.tables import text_table

WARMUP_STEPS = 1
TARGET = 0.65


def train(allocation: str, seed: int, args: argparse.Namespace) -> dict[str, float]:
    design = {"allocation.use": allocation, "allocation.budget": args.budget, "allocation.warmup_steps": WARMUP_STEPS}
    with tempfile.TemporaryDirectory() as out:
        rows = etude.train(
            "gsm8k",
            data={"train": args.gsm8k, "eval": None},
            rollout={"problems": args.problems},
            curriculum="uniform",
            objective="explore" if allocation in ("auto", "full", "dynamic") else "rloo",
            **without_foreign(design),
            steps=WARMUP_STEPS + args.steps,
            seed=seed,
            out=out,
        ).metrics
    totals = {name: rows[-1][name] - rows[WARMUP_STEPS - 1][name] for name in ("tokens", "seconds")}
    parts = ("sample_seconds", "allocation/seconds", "informative")
    return totals | {name: sum(row.get(name, 0) for row in rows[WARMUP_STEPS:]) for name in parts}


def percent(shares: list[float]) -> str:
    value = estimate(shares)
    return f"{100 * value['mean']:.3g} ± {100 * value['margin']:.2g}%"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gsm8k", required=True)
    parser.add_argument("--allocation", default="two-level")
    parser.add_argument("--budget", type=float, default=0.5)
    parser.add_argument("--problems", type=int, default=8)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    pairs = [(train("full", seed, args), train(args.allocation, seed, args)) for seed in range(args.seeds)]
    steps = args.seeds * args.steps
    row = {
        "Tokens": percent([ours["tokens"] / full["tokens"] for full, ours in pairs]),
        "Seconds": percent([ours["seconds"] / full["seconds"] for full, ours in pairs]),
        "Sampling seconds": percent([ours["sample_seconds"] / full["sample_seconds"] for full, ours in pairs]),
        "Predictor and solver, of a step": percent([ours["allocation/seconds"] / ours["seconds"] for _, ours in pairs]),
        "A full step, s": f"{sum(full['seconds'] for full, _ in pairs) / steps:.1f}",
        "Groups whose rewards differ": f"{sum(full['informative'] for full, _ in pairs) / steps:.0%}",
    }
    print(text_table([row]))
    sys.exit(sum(ours["seconds"] for _, ours in pairs) > TARGET * sum(full["seconds"] for full, _ in pairs))


if __name__ == "__main__":
    main()
