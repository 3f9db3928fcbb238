"""One side's steps on a workload, timed in a process of their own."""

import importlib
import os
import resource
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import shapes
import torch
import workloads
from transformers import AutoModelForCausalLM, AutoTokenizer
from workloads import Workload

# Etude tells glibc to reuse freed memory. TRL is given the same.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}


def time_steps(side: str, workload: Workload, dtype: str, gsm8k: Path | None, out: Path, one_thread: bool) -> dict:
    """Each clock's seconds for each step after the first, and the peak GiB. `side` is `trl` or `etude`."""
    count, model = (workload.steps + 1) * workload.problems, workloads.MODEL
    if workload.shape:
        if not ((model := out / workload.shape) / "tokenizer.json").exists():
            shapes.apart(shapes.save_checkpoint, workload.shape, model)
        rows = shapes.random_rows(workload.shape, count, workloads.RANDOM_PROMPT_TOKENS)
    else:
        rows = workloads.questions(gsm8k, count)
    rows = [row | {"flat": workload.half_flat and index % 2 == 1} for index, row in enumerate(rows)]
    with patch.dict(
        os.environ, ALLOCATOR | {"OMP_NUM_THREADS": "1"} | ({} if workload.compiles else {"ETUDE_NO_KERNEL": "1"})
    ):
        if not one_thread:
            del os.environ["OMP_NUM_THREADS"]
        return shapes.apart(_time_here, side, workload, dtype, str(model), rows)


def _time_here(side: str, workload: Workload, dtype: str, name: str, rows: list[dict]) -> dict:
    # Only weights that are trained need fp32.
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype if workload.lora_rank else workload.trl_masters)
    settings = {"pad_to_multiple_of": None, "per_device_train_batch_size": workload.trl_micro_batch}
    run, tokenizer = importlib.import_module(f"{side}_side").run, AutoTokenizer.from_pretrained(name)
    with tempfile.TemporaryDirectory() as out:
        sizes = workload.problems, workload.steps + 1
        result = run(model, tokenizer, workload, rows, *sizes, dtype, out, settings if side == "trl" else {})
    return {clock: seconds[1:] for clock, seconds in result.items()} | {"gib": peak_gib()}


def peak_gib() -> float:
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return (torch.cuda.max_memory_allocated() if torch.cuda.is_available() else resident) / 2**30
