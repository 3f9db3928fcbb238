"""How time and memory grow with the job, on the tiny model.

    python benchmarks/growth.py [sizes] [lengths]

`sizes` takes ten times the bank, the steps and the group size, with a curator and PAIR. A run of no steps is taken off
every figure. `lengths` takes ten times a reply's tokens and an episode's turns. Attention's cost grows with the square
of those, so each run is repeated with a window of one token, and the difference is counted as attention.

Exits with 1 if anything but attention grows more than 1.3 times as fast as the job.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stderr
from io import StringIO
from pathlib import Path
from unittest.mock import patch

import torch
from transformers import MistralConfig, MistralForCausalLM

import etude
from etude.models.tiny import tiny_config, tiny_tokenizer
from etude.runs.tables import text_table
from etude.tasks.chains import chain

USUAL = {"bank": 20_000, "steps": 30, "group": 8}
LENGTHS = [("reply", 100), ("reply", 200), ("turns", 10), ("turns", 20)]
TIMED_STEPS, TURN_TOKENS = 3, 4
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
        settings += ["objective=rloo"]
        process = subprocess.Popen([sys.executable, "-m", "etude", "train", *settings], stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"The run with {settings} failed.")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def sizes() -> float:
    idle, usual = cost(200, 0, 8), cost(**USUAL)
    rows, worst = [], 0.0
    for name, size in USUAL.items():
        large, row = cost(**USUAL | {name: 10 * size}), {"Ten times the": f"{name}, to {10 * size:,}"}
        for unit, own, base, least in zip(("Seconds", "MiB"), large, usual, idle, strict=True):
            worst = max(worst, ratio := (own - least) / (base - least))
            row[unit] = f"{base - least:.0f} to {own - least:.0f} ({ratio:.1f}×)"
        rows.append(row)
    print(text_table(rows))
    return worst


class Talk:
    def reset(self, seed=None, options=None):
        return f"{seed % 1000}+1?", {}

    def step(self, reply):
        return "12+34?", varied(reply), False, False, {}


class Clock(etude.Callback):
    def __init__(self):
        self.times = []

    def on_batch(self, groups):
        self.times.append(time.process_time())


def step_seconds(kind: str, length: int, window: int | None) -> float:
    """The processor time of a step of 4 problems × 4, with every reply at its limit. The first step is not timed."""
    shape = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    settings = {name: getattr(tiny_config(), name) for name in (*shape, "num_key_value_heads")}
    torch.manual_seed(0)
    model = MistralForCausalLM(MistralConfig(**settings, sliding_window=window))  # Llama, with a window.
    if kind == "reply":
        job = {"data": [{"prompt": f"{number}+1?"} for number in range(100)], "reward": varied}
    else:
        job = {"environment": {"use": Talk, "turns": length, "eval_seeds": 1}}
    with (
        tempfile.TemporaryDirectory() as folder,
        patch("etude.models.loading.stop_ids", return_value=frozenset()),
        redirect_stderr(StringIO()),
    ):
        etude.train(
            model=model,
            tokenizer=tiny_tokenizer(),
            rollout={"problems": 4, "group": 4, "max_tokens": length if kind == "reply" else TURN_TOKENS},
            steps=TIMED_STEPS + 1,
            out=f"{folder}/run",
            callbacks=[clock := Clock()],
            **job,
        )
    return (clock.times[-1] - clock.times[0]) / TIMED_STEPS


def lengths() -> float:
    rows, worst = [], 0.0
    for kind, length in LENGTHS:
        whole, rest = ([step_seconds(kind, n, window) for n in (length, 10 * length)] for window in (None, 1))
        worst = max(worst, rest[1] / rest[0])
        row = {"Ten times the": f"{kind}, from {length}"}
        for name, (short, long) in (("Seconds a step", whole), ("Without attention", rest)):
            row[name] = f"{short:.2f} to {long:.2f} ({long / short:.1f}×)"
        shares = (f"{max(0, 1 - part / total):.0%}" for part, total in zip(rest, whole, strict=True))
        rows.append(row | {"Attention's share": " to ".join(shares)})
    print(text_table(rows))
    return worst


def main() -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    parts = {"sizes": sizes, "lengths": lengths}
    if max(parts[name]() for name in sys.argv[1:] or parts) > 10 * SLACK:
        sys.exit("Something grows faster than the job.")


if __name__ == "__main__":
    main()
