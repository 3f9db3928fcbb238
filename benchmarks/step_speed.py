"""A step's processor time and peak memory, Etude against TRL's GRPOTrainer, each with one thread in its own process.

    python benchmarks/step_speed.py --gsm8k PATH/gsm8k_train.jsonl

It takes about 20 minutes. TRL's results are kept in --out and used again. Exits with 1 if a target is missed.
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
from dataclasses import replace
from pathlib import Path

import workloads
import xxhash

# Etude tells glibc to reuse freed memory. TRL is given the same.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}
ONE_THREAD = {"OMP_NUM_THREADS": "1"}


def measure_here(args: argparse.Namespace) -> dict:
    import shapes
    from transformers import AutoModelForCausalLM, AutoTokenizer

    workload = workloads.WORKLOADS[args.work[0]]
    steps, name = workload.steps + 1, workloads.MODEL
    if workload.shape:
        if not ((name := args.out / workload.shape) / "tokenizer.json").exists():
            shapes.apart(shapes.save_checkpoint, workload.shape, name)
        rows = shapes.random_rows(workload.shape, steps * workload.problems, workloads.RANDOM_PROMPT_TOKENS)
    else:
        rows = workloads.questions(args.gsm8k, steps * workload.problems)
    rows = [row | {"flat": workload.half_flat and index % 2 == 1} for index, row in enumerate(rows)]
    # Only weights that are trained need fp32.
    model = AutoModelForCausalLM.from_pretrained(name, dtype=args.dtype if workload.lora_rank else args.masters)
    settings = {"pad_to_multiple_of": None, "per_device_train_batch_size": workload.trl_micro_batch}
    settings = settings | args.trl_settings if args.side == "trl" else {}
    run, tokenizer = importlib.import_module(f"{args.side}_side").run, AutoTokenizer.from_pretrained(name)
    with tempfile.TemporaryDirectory() as out:
        result = run(model, tokenizer, workload, rows, workload.problems, steps, args.dtype, out, settings)
    return {clock: seconds[1:] for clock, seconds in result.items()} | {"gib": peak_gib()}


def peak_gib() -> float:
    import torch

    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return (torch.cuda.max_memory_allocated() if torch.cuda.is_available() else resident) / 2**30


def measure(side: str, work: str, variables: dict[str, str] | None = None) -> dict:
    command = [sys.executable, __file__, *sys.argv[1:], "--side", side, "--work", work]
    compiler = {} if workloads.WORKLOADS[work].compiles else {"ETUDE_NO_KERNEL": "1"}
    variables = os.environ | ALLOCATOR | compiler | (variables or {})
    child = subprocess.run(command, capture_output=True, text=True, env=variables)
    if child.returncode:
        sys.exit(f"{side} failed on '{work}':\n{child.stderr[-2000:]}")
    result = json.loads(child.stdout.splitlines()[-1])
    print(side, work, json.dumps(result), file=sys.stderr, flush=True)
    return result


def measure_trl(work: str, args: argparse.Namespace) -> dict:
    """TRL does the same work whatever the rewards are, and uses no compiler."""
    alike = replace(workloads.WORKLOADS[work], title="", target=None, half_flat=False, compiles=True)
    key = xxhash.xxh3_64_hexdigest(repr((alike, args.dtype, args.masters, args.trl_settings)).encode())
    if not (kept := args.out / f"trl-{key}.json").exists():
        kept.write_text(json.dumps(measure("trl", work, ONE_THREAD)))
    return json.loads(kept.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gsm8k", type=Path, default=Path(__file__).parents[2] / "shared/data/gsm8k_train.jsonl")
    parser.add_argument("--work", nargs="+", choices=workloads.WORKLOADS, default=list(workloads.WORKLOADS))
    types = ["float32", "bfloat16"]
    parser.add_argument("--dtype", choices=types, default="bfloat16", help="what both sides compute in")
    parser.add_argument("--masters", choices=types, default="float32", help="what TRL keeps trained weights in")
    parser.add_argument("--trl-settings", type=json.loads, default={}, help="GRPOConfig arguments, as JSON")
    parser.add_argument("--out", type=Path, default=Path("runs/step-speed"), help="for random models and TRL's results")
    parser.add_argument("--side", choices=["trl", "etude"], help="time one side on one workload, and print JSON")
    args = parser.parse_args()
    if not args.gsm8k.is_file():
        parser.error(f"there is no file {args.gsm8k}; give GSM8K's train.jsonl with --gsm8k")
    args.out.mkdir(parents=True, exist_ok=True)
    if args.side:
        print(json.dumps(measure_here(args)))
        return

    print("| Work | TRL, s | Etude, s | Speed | Target | TRL, GiB | Etude, GiB |")
    print("|---" * 7 + "|")
    missed = []
    for work in args.work:
        workload = workloads.WORKLOADS[work]
        trl, ours = measure_trl(work, args), measure("etude", work, ONE_THREAD)
        their_seconds, our_seconds = (statistics.median(side["processor_seconds"]) for side in (trl, ours))
        speed = their_seconds / our_seconds
        target = f"{workload.target}×" if workload.target else ""
        cells = [workload.title, f"{their_seconds:.1f}", f"{our_seconds:.1f}", f"{speed:.1f}×", target]
        print("|", " | ".join([*cells, f"{trl['gib']:.1f}", f"{ours['gib']:.1f}"]), "|", flush=True)
        if speed < (workload.target or 0) or ours["gib"] > trl["gib"]:
            missed.append(work)
    if missed:
        sys.exit(f"Missed a speed or memory target: {', '.join(missed)}")


if __name__ == "__main__":
    main()
