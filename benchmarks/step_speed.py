"""Seconds a step and peak memory, Etude against TRL's GRPOTrainer, each in a process of its own.

    python benchmarks/step_speed.py --gsm8k PATH/gsm8k_train.jsonl

Exits with 1 if a target is missed. Run it on a quiet machine.
"""

import argparse
import importlib
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import workloads

# TRL's fastest settings on two cores. `--trl-settings` tries others; docs/results.md lists those that were.
TRL_SETTINGS = {"pad_to_multiple_of": None, "per_device_train_batch_size": 4}
# Etude tells glibc to reuse freed memory. TRL is given the same.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}


def measure_here(args: argparse.Namespace) -> dict:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    workload = workloads.WORKLOADS[args.work[0]]
    tokenizer = AutoTokenizer.from_pretrained(workloads.MODEL)
    model = AutoModelForCausalLM.from_pretrained(workloads.MODEL, dtype=torch.float32)
    steps = args.steps + 1
    rows = workloads.rows(workload, args.gsm8k, steps * args.problems, tokenizer)
    settings = TRL_SETTINGS | args.trl_settings if args.side == "trl" else {}
    with tempfile.TemporaryDirectory() as out:
        side = importlib.import_module(f"{args.side}_side")
        result = side.run(model, tokenizer, workload, rows, args.problems, steps, args.dtype, out, settings)
    return result | {"seconds": result["seconds"][1:], "gib": peak_gib()}  # The first step warms up.


def peak_gib() -> float:
    import torch

    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return (torch.cuda.max_memory_allocated() if torch.cuda.is_available() else resident) / 2**30


def measure(side: str, work: str) -> dict:
    command = [sys.executable, __file__, *sys.argv[1:], "--side", side, "--work", work]
    child = subprocess.run(command, capture_output=True, text=True, env=os.environ | ALLOCATOR)
    if child.returncode:
        sys.exit(f"{side} failed on '{work}':\n{child.stderr[-2000:]}")
    result = json.loads(child.stdout.splitlines()[-1])
    print(side, work, json.dumps(result), file=sys.stderr, flush=True)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gsm8k", type=Path, default=Path(__file__).parents[2] / "shared/data/gsm8k_train.jsonl")
    parser.add_argument("--work", nargs="+", choices=workloads.WORKLOADS, default=list(workloads.WORKLOADS))
    parser.add_argument("--problems", type=int, default=2, help="groups in a step (an even number)")
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one to warm up")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--trl-settings", type=json.loads, default={}, help="GRPOConfig arguments, as JSON")
    parser.add_argument("--side", choices=["trl", "etude"], help="time one side on one workload, and print JSON")
    args = parser.parse_args()
    if not args.gsm8k.is_file():
        parser.error(f"there is no file {args.gsm8k}; give GSM8K's train.jsonl with --gsm8k")
    if args.side:
        print(json.dumps(measure_here(args)))
        return

    print("| Work | TRL, s | Etude, s | Speed | Target | TRL, GiB | Etude, GiB | Sampling | Update |")
    print("|---" * 9 + "|")
    missed = []
    for work in args.work:
        workload = workloads.WORKLOADS[work]
        trl, ours = measure("trl", work), measure("etude", work)
        their_seconds, our_seconds = (statistics.median(side["seconds"]) for side in (trl, ours))
        speed = their_seconds / our_seconds
        target = f"{workload.target}×" if workload.target else "none"
        cells = [workload.title, f"{their_seconds:.1f}", f"{our_seconds:.1f}", f"{speed:.1f}×", target]
        cells += [f"{trl['gib']:.1f}", f"{ours['gib']:.1f}", *(f"{share:.0%}" for share in ours["shares"].values())]
        print("|", " | ".join(cells), "|", flush=True)
        if speed < (workload.target or 0) or ours["gib"] > trl["gib"]:
            missed.append(work)
    print("\nSampling and Update are shares of the machine's matrix-product rate, measured after each workload.")
    if missed:
        sys.exit(f"Missed a speed or memory target: {', '.join(missed)}")


if __name__ == "__main__":
    main()
