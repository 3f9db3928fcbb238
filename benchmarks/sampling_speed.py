"""Seconds of sampling on the two real examples, against another version of Etude.

    git worktree add /tmp/before e03317a
    python benchmarks/sampling_speed.py /tmp/before DATA [--trained function_calls=RUN/model ...]

Both sides draw the same problems, at a rate too low to change the model, and take turns. A trained model's replies
share more of their beginnings. Exits with 1 if a ratio is under the target.
"""

import argparse
import json
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
EXAMPLES = ("function_calls", "word_problems")
TARGET = 1.7


def measure_here(example: str, model: str, data: Path, steps: int) -> dict:
    import etude

    task = runpy.run_path(str(ROOT / "examples" / example / "train.py"))["settings"](data)
    task = {key: value for key, value in task.items() if not key.startswith("eval")} | {"model": model or task["model"]}
    task |= {"curriculum": "uniform", "objective": "rloo", "steps": steps + 1}
    task |= {"optim": task.get("optim", {}) | {"lr": 1e-9}}
    with tempfile.TemporaryDirectory() as out:
        first, *rows = etude.train(**task, out=out).metrics
    seconds = {part: sum(row[f"{part}_seconds"] for row in rows) / steps for part in ("sample", "update")}
    return seconds | {"tokens": (rows[-1]["tokens"] - first["tokens"]) / steps}


def measure(checkout: Path, example: str, model: str) -> dict:
    command = [sys.executable, __file__, *sys.argv[1:], "--child", example, model]
    child = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": f"{checkout}/src"})
    if child.returncode:
        sys.exit(f"{checkout} failed on {example}:\n{child.stderr[-2000:]}")
    return json.loads(child.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("before", type=Path, help="a checkout of the other version")
    parser.add_argument("data", type=Path, help="the folder with the examples' data")
    parser.add_argument("--trained", nargs="+", default=[], metavar="EXAMPLE=MODEL", help="also time these models")
    parser.add_argument("--steps", type=int, default=6, help="timed steps, after one to warm up")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        print(json.dumps(measure_here(*args.child, args.data, args.steps)))
        return
    if not (args.before / "src/etude").is_dir():
        parser.error(f"{args.before} is not a checkout of Etude")
    cases = [(example, "") for example in EXAMPLES] + [pair.partition("=")[::2] for pair in args.trained]
    if not all(example in EXAMPLES for example, _ in cases):
        parser.error(f"--trained takes EXAMPLE=MODEL, for {' or '.join(EXAMPLES)}")
    print(
        "| Example | Model | Tokens before, now | Sampling before, s | Now | Speed | The update's |\n"
        + "|---" * 7
        + "|"
    )
    speeds = []
    for example, model in cases:
        before, now = (measure(checkout, example, model) for checkout in (args.before, ROOT))
        speeds.append(before["sample"] / before["tokens"] / (now["sample"] / now["tokens"]))
        cells = [example, "trained" if model else "untrained", f"{before['tokens']:.0f}, {now['tokens']:.0f}"]
        cells += [f"{before['sample']:.2f}", f"{now['sample']:.2f}", f"{speeds[-1]:.2f}×"]
        print("|", " | ".join([*cells, f"{before['update'] / now['update']:.2f}×"]), "|", flush=True)
    sys.exit(min(speeds) < TARGET)


if __name__ == "__main__":
    main()
