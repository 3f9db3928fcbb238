"""What the curator adds to a step: on SmolLM2-135M, and with a small and a large bank.

    python benchmarks/curator_cost.py step --gsm8k PATH/train.jsonl [--model sentence-transformers/all-MiniLM-L6-v2]
    python benchmarks/curator_cost.py bank

The curator's part is timed inside each step, with its embedding, rescoring and training.
"""

import argparse
import random
import statistics
import tempfile
import time
import zlib

import etude
from etude.runs.comparison import estimate
from etude.runs.tables import text_table
from etude.tasks.chains import WIDE_LEVELS, chain


def train(config: str | None, **settings) -> list[dict]:
    with tempfile.TemporaryDirectory() as out:
        return etude.train(config, out=out, **settings).metrics


def step_seconds(row: dict) -> float:
    return row["sample_seconds"] + row["update_seconds"]


def made_up_reward(completions, **_):
    """Every group teaches, which leaves the most to rescore. This model gets almost none of GSM8K right."""
    return [zlib.crc32(text.encode()) / 2**32 for text in completions]


def step(args: argparse.Namespace) -> list[dict[str, str]]:
    added, seconds = [], []
    for seed in range(args.seeds):
        rows = train(
            "gsm8k",
            data={"train": args.gsm8k, "eval": None},
            reward=made_up_reward,
            rollout={"problems": args.problems, "max_tokens": args.max_tokens},
            curriculum={"use": "curator", "model": args.model, "warmup_steps": 0},
            steps=args.steps,
            seed=seed,
        )
        own, whole = sum(row["curriculum/seconds"] for row in rows), sum(map(step_seconds, rows))
        added.append(own / (whole - own))
        seconds.append(whole / len(rows))
    value = estimate(added)
    share = f"{100 * value['mean']:.1f} ± {100 * value['margin']:.1f}%"
    return [
        {"Embedding": args.model or "hashed counts", "A step, s": f"{statistics.fmean(seconds):.1f}", "Added": share}
    ]


def bank(args: argparse.Namespace) -> list[dict[str, str]]:
    table = []
    for size in (10_000, 1_000_000):
        rng = random.Random(0)
        problems = [chain(rng, rng.randint(1, WIDE_LEVELS)) for _ in range(size)]
        started = time.perf_counter()
        rows = train("chains-wide", data={"train": problems, "eval": None}, curriculum="curator", steps=args.steps)
        table.append(
            {
                "Problems": f"{size:,}",
                "A step, ms": f"{1000 * statistics.fmean(map(step_seconds, rows)):.0f}",
                "The curator's part, ms": f"{1000 * statistics.fmean(row['curriculum/seconds'] for row in rows):.0f}",
                "Loading and saving, s": f"{time.perf_counter() - started - rows[-1]['seconds']:.0f}",
            }
        )
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    of_step, of_bank = commands.add_parser("step"), commands.add_parser("bank")
    of_step.add_argument("--gsm8k", required=True)
    of_step.add_argument("--model", help="An encoder for the curator's head")
    for name, default in {"--problems": 4, "--max-tokens": 48, "--steps": 2, "--seeds": 5}.items():
        of_step.add_argument(name, type=int, default=default)
    of_step.set_defaults(measure=step)
    of_bank.add_argument("--steps", type=int, default=60)
    of_bank.set_defaults(measure=bank)
    args = parser.parse_args()
    print(text_table(args.measure(args)))


if __name__ == "__main__":
    main()
