"""Steps of TRL's GRPOTrainer on a workload."""

import torch
from datasets import Dataset
from measuring.timing import clocks, spans
from peft import LoraConfig
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from workloads import GROUP, LEARNING_RATE, Workload, reward


class StepClock(TrainerCallback):
    def __init__(self):
        self.marks = []

    def mark(self, *_, **__):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.marks.append(clocks())

    on_train_begin = on_step_end = mark


def run(model, tokenizer, workload: Workload, rows, problems, steps, dtype, out, settings) -> dict:
    # transformers 5.17, which Etude supports, does not know this setting's newer name.
    chosen = {"per_device_train_batch_size": GROUP, "gradient_checkpointing": False}
    chosen |= {"generation_kwargs": {"min_new_tokens": workload.new_tokens}} | settings
    config = GRPOConfig(
        output_dir=out,
        max_steps=steps,
        gradient_accumulation_steps=problems * GROUP // chosen["per_device_train_batch_size"],
        num_generations=GROUP,
        max_completion_length=workload.new_tokens,
        learning_rate=LEARNING_RATE,
        shuffle_dataset=False,
        bf16=dtype == "bfloat16",
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
        **chosen,
    )
    rank = workload.lora_rank
    clock = StepClock()
    GRPOTrainer(
        model=model,
        processing_class=tokenizer,
        reward_funcs=reward,
        args=config,
        train_dataset=Dataset.from_list(rows),
        peft_config=LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear") if rank else None,
        callbacks=[clock],
    ).train()
    return spans(clock.marks)
