"""How time and memory grow with the job, on the tiny model."""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
import workloads
from measuring.options import Options, cached
from measuring.results import Table
from measuring.timing import StepClock
from transformers import MistralConfig, MistralForCausalLM
from workloads import coin

import etude
from etude.models.tiny import tiny_config, tiny_tokenizer
from etude.tasks.chains import chain

USUAL = {"bank": 20_000, "steps": 30, "group": 8}
LENGTHS = {f"{kind}, from {n}": (kind, n) for kind, n in [("reply", 100), ("reply", 200), ("turns", 10), ("turns", 20)]}
TIMED_STEPS, TURN_TOKENS = 3, 4
SLACK = 1.3


def cost(bank: int, steps: int, group: int) -> tuple[float, float]:
    """The whole process's seconds of processor time, and its peak MiB."""
    rng = random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "bank.jsonl")
        with data.open("w") as file:
            file.writelines(json.dumps(chain(rng, rng.randint(1, 24))) + "\n" for _ in range(bank))
        settings = [
            "model=tiny",
            f"data={data}",
            f"reward={workloads.__file__}:coin",
            f"out={folder}/run",
            f"steps={steps}",
        ]
        settings += [f"rollout.group={group}", "rollout.max_tokens=32", "curriculum=curator", "allocation=two-level"]
        settings += ["objective=rloo"]
        process = subprocess.Popen([sys.executable, "-m", "etude", "train", *settings], stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise etude.EtudeError(f"The run with {settings} failed.")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def size_row(options: Options, name: str) -> dict:
    usual = {"bank": 200, "steps": 1, "group": 2} if options.tiny else USUAL
    runs = {"idle": {"bank": 200, "steps": 0, "group": 8}, "usual": usual, name: usual | {name: 10 * usual[name]}}
    idle, *sizes = (cached(options.out / f"{label}.json", partial(cost, **run)) for label, run in runs.items())
    seconds, memory = ([size[unit] - idle[unit] for size in sizes] for unit in range(2))
    return {"Time": seconds[1] / seconds[0], "Memory": memory[1] / memory[0], "Seconds": seconds, "MiB": memory}


class Talk:
    def reset(self, seed=None, options=None):
        return f"{seed % 1000}+1?", {}

    def step(self, reply):
        return "12+34?", coin(reply), False, False, {}


def step_seconds(kind: str, length: int, window: int | None) -> float:
    """The processor time of a step of 4 problems × 4, with every reply at its limit."""
    shape = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    settings = {name: getattr(tiny_config(), name) for name in (*shape, "num_key_value_heads")}
    torch.manual_seed(0)
    model = MistralForCausalLM(MistralConfig(**settings, sliding_window=window))  # Llama, with a window.
    if kind == "reply":
        job = {"data": [{"prompt": f"{number}+1?"} for number in range(100)], "reward": coin}
    else:
        job = {"environment": {"use": Talk, "turns": length, "eval_seeds": 1}}
    with (
        tempfile.TemporaryDirectory() as folder,
        patch("etude.models.loading.stop_ids", return_value=frozenset()),
    ):
        etude.train(
            model=model,
            tokenizer=tiny_tokenizer(),
            rollout={"problems": 4, "group": 4, "max_tokens": length if kind == "reply" else TURN_TOKENS},
            steps=TIMED_STEPS + 2,
            out=f"{folder}/run",
            callbacks=[clock := StepClock()],
            **job,
        )
    return statistics.fmean(clock.steps()["processor_seconds"])


def length_row(options: Options, kind: str, length: int) -> dict:
    length = 1 if options.tiny else length
    whole, rest = ([step_seconds(kind, n, window) for n in (length, 10 * length)] for window in (None, 1))
    return {"Time": whole[1] / whole[0], "Time without attention": rest[1] / rest[0], "Seconds": whole}


def growth(options: Options) -> Table:
    """How many times the processor time and the peak memory grow when one size of the job grows ten times.

    The bank, steps and group grow from 20,000, 30 and 8, with the curator and `two-level`, and a run of no steps is
    taken off. Attention's cost grows with the square of a reply's tokens and an episode's turns, so those runs are
    repeated with a window of one token. Each figure is of one run. The target is 13 times, for all but attention.
    """
    rows = [
        {"Ten times the": name} | (length_row(options, *length) if length else size_row(options, name))
        for name, length in options.cases(dict.fromkeys(USUAL) | LENGTHS).items()
    ]

    def worst(row: dict) -> float:
        return row.get("Time without attention") or max(row["Time"], row["Memory"])

    missed = [row["Ten times the"] for row in rows if worst(row) > 10 * SLACK]
    return Table(rows, {"Time": ".3g", "Seconds": ".3g", "MiB": ".0f"}, ["Seconds", "MiB"], missed)
