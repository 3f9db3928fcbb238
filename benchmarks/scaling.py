"""Two one-thread processes on one run, against one such process, and against two runs that share nothing.

    python benchmarks/scaling.py --gsm8k PATH/train.jsonl

Every run gets the same problems, and each process as many in a step: the run of two takes them in half the steps.
A made-up reward makes every group teach.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from etude.runs.tables import text_table

TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]


def alternating(completions: list, **_) -> list[float]:
    return [float(place % 2) for place in range(len(completions))]


def tokens_a_second(launcher: list[str], problems: int, runs: int, args: argparse.Namespace) -> float:
    """Of all the runs together, after the first problems, which warm up."""
    warm = 2 * args.problems // problems
    settings = [f"data.train={args.gsm8k}", "data.eval=", f"reward={__file__}:alternating", "optim.lora_rank=16"]
    settings += [
        "curriculum=uniform",
        f"rollout.problems={problems}",
        f"rollout.max_tokens={args.tokens}",
        f"steps={warm * (args.steps + 1)}",
    ]
    with tempfile.TemporaryDirectory() as folder:
        outs = [Path(folder, str(number)) for number in range(runs)]
        command = [sys.executable, *launcher, "-m", "etude", "train", "gsm8k", *settings]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        processes = [subprocess.Popen([*command, f"out={out}"], env=environment) for out in outs]
        if any([process.wait() for process in processes]):  # noqa: C419 - all must end first.
            sys.exit("A run failed.")
        curves = [[json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()] for out in outs]
    return sum(
        (rows[-1]["tokens"] - rows[warm - 1]["tokens"]) / (rows[-1]["seconds"] - rows[warm - 1]["seconds"])
        for rows in curves
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gsm8k", required=True)
    for name, default in {"problems": 2, "tokens": 32, "steps": 2, "rounds": 2}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    sides = {
        "one process": ([], args.problems, 1),
        "two processes, one run": (TORCHRUN, 2 * args.problems, 1),
        "two independent runs": ([], args.problems, 2),
    }
    rounds = [{name: tokens_a_second(*side, args) for name, side in sides.items()} for _ in range(args.rounds)]
    rows = [
        {
            "Side": name,
            "Tokens a second": f"{statistics.fmean(own[name] for own in rounds):.1f}",
            "Against one, by round": ", ".join(f"{own[name] / own['one process']:.2f}×" for own in rounds),
        }
        for name in sides
    ]
    print(text_table(rows))


if __name__ == "__main__":
    main()
