"""The peak that `etude plan` foresees, against that of two real steps, on random models of real shapes.

Every reply runs to its limit, and every group teaches. Each case has a cap on its memory. On a CPU the peak is the
growth of the process's resident memory, and on a GPU what torch allocated.
The experiment `memory-plan` runs the CPU's cases, and `make gpu` the GPU's.
"""

import json
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from unittest.mock import patch

import psutil
import shapes
import torch
from step_speed import peak_gib
from workloads import reward

import etude
from etude.jobs.planning import plan_job

TOLERANCE = 0.2
LORA = {"optim.lora_rank": 16}
QLORA = LORA | {"optim.quantize": "nf4"}


@dataclass(frozen=True)
class Case:
    shape: str
    prompt: int
    new: int
    settings: dict = field(default_factory=dict)
    gigabytes: float = 8


SMALL = {"rollout.problems": 2, "rollout.group": 4}
WARM = SMALL | LORA | {"rollout.max_tokens": 2, "optim.gradient_checkpointing": True}
CPU_CASES = {
    "all weights": Case("SmolLM2-135M", 128, 64, SMALL, 4.5),
    "LoRA, long prompts": Case("SmolLM2-135M", 1024, 32, SMALL | LORA, 4),
    "checkpointing": Case("SmolLM2-135M", 1024, 32, SMALL | LORA | {"optim.gradient_checkpointing": True}, 4),
    "all weights with KL": Case("Gemma-3-270M", 128, 64, SMALL | {"objective.kl": 0.01}, 9),
    "LoRA": Case("Qwen3-0.6B", 128, 64, SMALL | LORA, 6),
    "hybrid": Case("Qwen3.5-0.8B", 128, 64, SMALL | LORA),
}
GPU_CASES = {
    "the defaults on 16 GB": Case("Qwen3-0.6B", 256, 256, {}, 16),
    "fp16 on 16 GB": Case("Qwen3-0.6B", 256, 256, {"optim.dtype": "float16"}, 16),
    "QLoRA on 16 GB": Case("Qwen2.5-1.5B", 256, 256, QLORA, 16),
    "LoRA and long replies on 24 GB": Case("Qwen2.5-1.5B", 256, 1024, LORA, 24),
    "hybrid on 24 GB": Case("Qwen3.5-0.8B", 256, 256, {}, 24),
}


def peaks(case: Case, folder: str) -> tuple[float, float]:
    """Planned and measured GiB."""
    cap = {"optim.memory_gib": case.gigabytes * 1e9 / 2**30} if shapes.DEVICE == "cpu" else {}
    if shapes.DEVICE == "cuda":
        total = torch.cuda.get_device_properties().total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, (case.gigabytes * 1e9 - 2**29) / total))
    data = Path(folder, "rows.jsonl")
    data.write_text("\n".join(map(json.dumps, shapes.random_rows(case.shape, 64, case.prompt))))
    settings = {"model": folder, "data.train": str(data), "rollout.max_tokens": case.new, "curriculum.use": "uniform"}
    settings |= case.settings | cap
    planned = plan_job(settings | {"reward.use": f"{Path(__file__).parent}/workloads.py:reward"})
    # Libraries are no part of the plan, so a tiny run loads them first.
    etude.train(
        model="tiny", data=[{"prompt": "1?", "flat": False}], reward=reward, steps=1, out=f"{folder}/tiny", **WARM
    )
    before = psutil.Process().memory_info().rss / 2**30 if shapes.DEVICE == "cpu" else 0
    with patch("etude.models.loading.stop_ids", return_value=frozenset()):
        etude.train(**settings, reward=reward, steps=2, out=f"{folder}/run")
    return planned["peak"] / 2**30, peak_gib() - before


def measure(case: Case) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        shapes.apart(shapes.save_checkpoint, case.shape, folder)
        planned, measured = shapes.apart(peaks, case, folder)
    passed = abs(planned - measured) <= TOLERANCE * measured
    return {"shape": case.shape, "planned_gib": planned, "measured_gib": measured, "passed": passed}
