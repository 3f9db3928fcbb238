"""Whether the two examples learn as well in bf16 as in fp32, on the defaults and the same seeds, with one thread.

    python benchmarks/precision.py DATA

It takes about 25 minutes. The same command goes on from the runs that have finished. Exits with 1 if on either example
bf16's mean accuracy is more than MARGIN points behind, or the 95% interval of its lead lies below zero.
"""

import argparse
import gc
import json
import runpy
import statistics
import sys
import time
from pathlib import Path

import etude_side
import torch

import etude

EXAMPLES = Path(__file__).parents[1] / "examples"
STEPS, HELD_OUT, SEEDS, MARGIN = 24, 256, (6, 7, 8), 3
T_FOR_THREE = 4.303


def train(task: dict, dtype: str, seed: int, out: Path) -> dict:
    if not (kept := out.with_suffix(".json")).exists():
        gc.collect()  # The last run's model.
        marks: list[float] = []
        settings = {"steps": STEPS, "eval.problems": HELD_OUT, "eval.at_start": False, "optim.dtype": dtype}
        with etude_side.unsaved():
            rows = etude.train(
                **task | settings, callbacks=[lambda _: marks.append(time.process_time())], seed=seed, out=out
            ).metrics
        steps = [row for row in rows if row["step"]]
        result = {
            "accuracy": 100 * steps[-1]["eval_accuracy"],
            "training reward": 100 * statistics.mean(row["reward"] for row in steps),
            "seconds a step": (marks[-2] - marks[-STEPS]) / (STEPS - 2),  # The last one also evaluates.
        }
        kept.write_text(json.dumps(result))
    return json.loads(kept.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/precision"))
    options = parser.parse_args()
    torch.set_num_threads(1)
    is_behind = False
    for example in ("function_calls", "word_problems"):
        task = runpy.run_path(str(EXAMPLES / example / "train.py"))["settings"](options.data)
        pairs = [
            [train(task, dtype, seed, options.out / f"{example}-{dtype}-{seed}") for dtype in ("bfloat16", "float32")]
            for seed in SEEDS
        ]
        for figure in pairs[0][0]:
            half, whole = ([run[figure] for run in runs] for runs in zip(*pairs, strict=True))
            leads = [ours - theirs for ours, theirs in zip(half, whole, strict=True)]
            lead, spread = statistics.mean(leads), T_FOR_THREE * statistics.stdev(leads) / len(leads) ** 0.5
            means = f"fp32 {statistics.mean(whole):.2f}, bf16 {statistics.mean(half):.2f}"
            print(f"{example}, {figure}: {means}, lead {lead:+.2f} ± {spread:.2f}", flush=True)
            is_behind |= figure == "accuracy" and lead < -min(MARGIN, spread)
    sys.exit(is_behind)


if __name__ == "__main__":
    main()
