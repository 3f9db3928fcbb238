"""Time and memory at ten times the bank, the steps and the group size, on the tiny model with a curator and PAIR.

    python benchmarks/growth.py

Exits with 1 if either grows more than 1.3 times as fast as the job. A run of no steps is taken off every figure.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from etude.runs.tables import text_table
from etude.tasks.chains import chain

USUAL = {"bank": 20_000, "steps": 30, "group": 8}
SLACK = 1.3


def varied(completion: str, **_) -> float:
    return sum(map(ord, completion)) % 2


def cost(bank: int, steps: int, group: int) -> tuple[float, float]:
    """The whole process's seconds of processor time, and its peak MiB."""
    rng = random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "bank.jsonl")
        with data.open("w") as file:
            file.writelines(json.dumps(chain(rng, rng.randint(1, 24))) + "\n" for _ in range(bank))
        settings = ["model=tiny", f"data={data}", f"reward={__file__}:varied", f"out={folder}/run", f"steps={steps}"]
        settings += [f"rollout.group={group}", "rollout.max_tokens=32", "curriculum=curator", "allocation=two-level"]
        process = subprocess.Popen([sys.executable, "-m", "etude", "train", *settings], stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"The run with {settings} failed.")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main() -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    idle, usual = cost(200, 0, 8), cost(**USUAL)
    rows, worst = [], 0.0
    for name, size in USUAL.items():
        large, row = cost(**USUAL | {name: 10 * size}), {"Ten times the": f"{name}, to {10 * size:,}"}
        for unit, own, base, least in zip(("Seconds", "MiB"), large, usual, idle, strict=True):
            worst = max(worst, ratio := (own - least) / (base - least))
            row[unit] = f"{base - least:.0f} to {own - least:.0f} ({ratio:.1f}×)"
        rows.append(row)
    print(text_table(rows))
    if worst > 10 * SLACK:
        sys.exit("Something grows faster than the job.")


if __name__ == "__main__":
    main()
