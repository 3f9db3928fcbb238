"""The work that both trainers are timed on: the same prompts, rewards and sizes."""

import json
from dataclasses import dataclass
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUP = 8
LEARNING_RATE = 1e-6
RANDOM_PROMPT_TOKENS = 96  # About as many as a question of GSM8K has in the pretrained model's template.


@dataclass(frozen=True)
class Workload:
    title: str
    target: float | None = None
    half_flat: bool = False
    lora_rank: int = 0
    new_tokens: int = 64
    shape: str | None = None
    """A random model's, with random prompts. Without one, it is the pretrained model on GSM8K."""
    problems: int = 2
    steps: int = 1
    """Those that are timed, after one to warm up."""
    trl_micro_batch: int = 4
    trl_masters: str = "float32"
    """The type in which TRL keeps the weights that it trains."""
    compiles: bool = True


WORKLOADS = {
    "informative": Workload("SmolLM2-135M", 6, steps=3),
    "half-flat": Workload("The same, half the groups flat", half_flat=True, steps=3),
    "no-compiler": Workload("The same, no compiler", 3, steps=3, compiles=False),
    "bf16-masters": Workload("The same, TRL's weights in bf16", steps=3, trl_masters="bfloat16"),
    "long": Workload("The same, 8 × 1,024 tokens", 5, new_tokens=1024, problems=1, trl_micro_batch=1),
    "360M": Workload("SmolLM2-360M", 5, shape="SmolLM2-360M"),
    "1.7B": Workload("SmolLM2-1.7B, LoRA", 5, lora_rank=16, shape="SmolLM2-1.7B"),
    "gemma": Workload("Gemma 3 270M", 4, shape="Gemma-3-270M"),
    "hybrid": Workload("Qwen3.5-0.8B, LoRA", 3, lora_rank=16, shape="Qwen3.5-0.8B"),
}


def questions(gsm8k: Path, count: int) -> list[dict]:
    """The first `count`. Both trainers take them in this order."""
    lines = gsm8k.read_text(encoding="utf-8").splitlines()[:count]
    return [{"prompt": [{"role": "user", "content": json.loads(line)["question"]}]} for line in lines]


def reward(completions, flat, **_):
    """Alternates within a group, so that every rollout of an informative group has an advantage."""
    return [0.0 if is_flat else float(index % 2) for index, is_flat in enumerate(flat)]


def alternating(completions, **_):
    """A reward that makes every group informative, for rows with no `flat` column."""
    return reward(completions, [False] * len(completions))


def coin(completion, **_) -> float:
    """A reward that is as good as random, but the same for the same reply."""
    return float(sum(map(ord, str(completion))) % 2)
