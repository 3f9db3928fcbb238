"""Held-out accuracy before and after a recipe, over several seeds, with 95% intervals across seeds.

    python benchmarks/learning.py chains --processes 2

Runs go to runs/learning/, and resume if the command is repeated.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from scipy import stats


def train(recipe: str, seed: int, folder: Path, threads: int) -> list[dict]:
    out = folder / f"{recipe}-{seed}"
    command = [sys.executable, "-m", "etude", "train", recipe, f"seed={seed}", f"out={out}"]
    child = subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": str(threads)}, capture_output=True, text=True)
    if child.returncode:
        sys.exit(child.stderr)
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def summary(shares: list[float]) -> str:
    half = stats.t.ppf(0.975, len(shares) - 1) * stats.sem(shares)
    return f"{100 * statistics.fmean(shares):.1f} ± {100 * half:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--out", type=Path, default=Path("runs/learning"))
    args = parser.parse_args()
    threads = max(1, (os.cpu_count() or 1) // args.processes)
    with ThreadPoolExecutor(args.processes) as pool:
        runs = list(pool.map(lambda seed: train(args.recipe, seed, args.out, threads), args.seeds))
    before, after = ([rows[index]["eval_accuracy"] for rows in runs] for index in (0, -1))
    tokens, seconds = (statistics.fmean(rows[-1][name] for rows in runs) for name in ("tokens", "seconds"))
    print("| Recipe | Before, % | After, % | Each seed | Tokens | Training, s |\n" + "|---" * 6 + "|")
    print(
        f"| `{args.recipe}` | {100 * statistics.fmean(before):.1f} | {summary(after)} "
        f"| {', '.join(f'{100 * share:.0f}' for share in after)} | {tokens:,.0f} | {seconds:.0f} |"
    )


if __name__ == "__main__":
    main()
