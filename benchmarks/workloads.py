"""The work that both trainers are timed on: the same prompts, rewards and sizes."""

import json
from dataclasses import dataclass
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUP = 8
FEW_SHOT_TOKENS = 512
LEARNING_RATE = 1e-6


@dataclass(frozen=True)
class Workload:
    title: str
    target: float | None = None
    half_flat: bool = False
    few_shot: bool = False
    lora_rank: int = 0
    new_tokens: int = 64


WORKLOADS = {
    "informative": Workload("every group informative", 4),
    "half-flat": Workload("half the groups with equal rewards", 5, half_flat=True),
    "few-shot": Workload("few-shot prompts of 512 tokens", 7, few_shot=True),
    "lora": Workload("every group informative, LoRA rank 16", lora_rank=16),
}


def rows(workload: Workload, gsm8k: Path, count: int, tokenizer) -> list[dict]:
    """The first `count` questions. Both trainers take them in this order."""
    source = [json.loads(line) for line in gsm8k.read_text(encoding="utf-8").splitlines()]
    made = []
    for index, row in enumerate(source[:count]):
        text = row["question"]
        if workload.few_shot:
            # Each problem has its own examples, so that prompts share no more than the template.
            text = with_examples(text, source[count + 10 * index :][:10], tokenizer)
        made.append({"prompt": [{"role": "user", "content": text}], "flat": workload.half_flat and index % 2 == 1})
    return made


def with_examples(question: str, examples: list[dict], tokenizer) -> str:
    shots = "".join(f"Question: {row['question']}\nAnswer: {row['answer']}\n\n" for row in examples)
    ending = f"\n\nQuestion: {question}\nAnswer:"
    bare = tokenizer.apply_chat_template(
        [{"role": "user", "content": ending}], add_generation_prompt=True, return_dict=False
    )
    return tokenizer.decode(tokenizer.encode(shots)[: FEW_SHOT_TOKENS - len(bare)]) + ending


def reward(completions, flat, **_):
    """Alternates within a group, so that every rollout of an informative group has an advantage."""
    return [0.0 if is_flat else float(index % 2) for index, is_flat in enumerate(flat)]
