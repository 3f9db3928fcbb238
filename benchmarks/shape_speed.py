"""Seconds a step, Etude against TRL's GRPOTrainer, on a random model of a real shape. It needs no download.

    python benchmarks/shape_speed.py --shape Qwen3.5-0.8B --target 2

Exits with 1 if the target is missed. Run it on a quiet machine.
"""

import argparse
import importlib
import json
import os
import statistics
import sys
import tempfile
from dataclasses import asdict, dataclass, fields

import shapes
import torch
from step_speed import ALLOCATOR, peak_gib
from transformers import AutoModelForCausalLM, AutoTokenizer
from workloads import Workload


@dataclass(frozen=True)
class Race:
    shape: str = "Qwen3.5-0.8B"
    target: float = 2.0
    problems: int = 2
    prompt: int = 128
    new: int = 64
    steps: int = 2
    lora_rank: int = 0
    trl_micro_batch: int = 4


def time_side(race: Race, folder: str, side: str, settings: dict) -> dict:
    dtype, steps = "float32" if shapes.DEVICE == "cpu" else "bfloat16", race.steps + 1
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    workload = Workload(race.shape, lora_rank=race.lora_rank, new_tokens=race.new)
    rows = shapes.random_rows(race.shape, steps * race.problems, race.prompt)
    tokenizer, run = AutoTokenizer.from_pretrained(folder), importlib.import_module(f"{side}_side").run
    with tempfile.TemporaryDirectory() as out:
        result = run(model, tokenizer, workload, rows, race.problems, steps, dtype, out, settings)
    return {"seconds": statistics.median(result["seconds"][1:]), "gib": peak_gib()}  # The first step warms up.


def measure(race: Race, with_vllm: bool = False) -> dict:
    """With `with_vllm`, TRL samples with a vLLM in its own process."""
    settings = {"per_device_train_batch_size": race.trl_micro_batch}
    if with_vllm:
        settings |= {"use_vllm": True, "vllm_mode": "colocate", "generation_kwargs": {"ignore_eos": True}}
    with tempfile.TemporaryDirectory() as folder:
        shapes.apart(shapes.save_checkpoint, race.shape, folder)
        ours = shapes.apart(time_side, race, folder, "etude", {})
        theirs = shapes.apart(time_side, race, folder, "trl", settings)
    speed = theirs["seconds"] / ours["seconds"]
    return asdict(race) | {"etude": ours, "trl": theirs, "speed": speed, "passed": speed >= race.target}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for field in fields(Race):
        choices = shapes.SHAPES if field.name == "shape" else None
        parser.add_argument(
            f"--{field.name.replace('_', '-')}", type=field.type, default=field.default, choices=choices
        )
    os.environ.update(ALLOCATOR)
    result = measure(Race(**vars(parser.parse_args())))
    print(json.dumps(result))
    sys.exit(not result["passed"])
