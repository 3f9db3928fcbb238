"""One run of TRL's GRPOTrainer or of Etude, from a given model until its held-out accuracy reaches a target."""

import copy
import ctypes
import gc
import sys
import time
from pathlib import Path

import psutil
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

import etude
from etude.learner.schedule import Schedule
from etude.models.hardware import keep_freed_memory
from race.courses import Course, Task

# TRL is faster if it keeps the memory that it frees, but its heap then grows until two runs do not fit a machine.
MOST_KEPT_BYTES = 9 * 2**30


def starting_model(course: Course, folder: Path) -> str:
    """The task's model, after its recipe's warm start if it has one."""
    if (model := course.task().model) != "tiny":
        return model
    return str(etude.train(course.name, steps=0, out=folder / "start", device="cpu").model)


def common(task: Task) -> dict:
    usual = {"data.eval": task.held_out, "reward": task.reward, "device": "cpu", "optim.dtype": "float32"}
    return usual | {"rollout.max_tokens": task.max_tokens, "eval.reward": task.reward.__name__}


def is_over(course: Course, point: dict) -> bool:
    print(point, file=sys.stderr, flush=True)
    return point["accuracy"] >= course.target or point["seconds"] > course.patience


class Judge(TrainerCallback):
    """Times TRL's steps, and evaluates between them as Etude does, off the clock."""

    def __init__(self, course: Course, task: Task, model, tokenizer) -> None:
        self._course, self._task, self._tokenizer = course, task, tokenizer
        self._plain = copy.deepcopy(model)  # Before the trainer wraps it in mixed precision.
        self._seconds = self._started = 0.0
        self.tokens, self.curve = 0, []

    def reward(self, completions: list, completion_ids: list, **columns) -> list[float]:
        self.tokens += sum(map(len, completion_ids))
        names = self._task.train[0].keys() - {"prompt"}
        return [
            self._task.reward(own if isinstance(own, str) else own[-1]["content"], **{n: columns[n][i] for n in names})
            for i, own in enumerate(completions)
        ]

    def on_train_begin(self, *_, **__) -> None:
        self._started = time.perf_counter()

    def on_step_end(self, args, state, control, model, **_) -> None:
        self._seconds += time.perf_counter() - self._started
        if state.global_step % self._course.every == 0:
            (plain := copy.deepcopy(self._plain)).load_state_dict(model.state_dict())
            result = etude.evaluate(model=plain, tokenizer=self._tokenizer, **common(self._task))
            point = {"step": state.global_step, "tokens": self.tokens, "seconds": self._seconds}
            self.curve.append(point | {"accuracy": result["accuracy"]})
            control.should_training_stop |= is_over(self._course, self.curve[-1])
            del plain
            gc.collect()
            if psutil.Process().memory_info().rss > MOST_KEPT_BYTES:
                ctypes.CDLL(None).malloc_trim(0)
        self._started = time.perf_counter()


class WarmUp(TrainerCallback):
    """Gives TRL the rates that Etude has. Its own warm-up starts from zero, which would cost it a step."""

    def __init__(self, steps: int) -> None:
        self._steps = steps

    def on_step_begin(self, args, state, control, optimizer, **_) -> None:
        for group in optimizer.param_groups:
            group["lr"] = Schedule(args.learning_rate, args.max_steps, warmup=self._steps)(state.global_step)


def run_trl(course: Course, start: str, settings: dict, seed: int, out: Path) -> list[dict]:
    keep_freed_memory(True)  # As Etude does for itself.
    task, tokenizer, group = course.task(), AutoTokenizer.from_pretrained(start), settings["rollout.group"]
    rollouts = settings["rollout.problems"] * group
    config = GRPOConfig(
        output_dir=str(out),
        max_steps=course.most_steps,
        per_device_train_batch_size=min(rollouts, course.micro_batch),
        gradient_accumulation_steps=-(-rollouts // course.micro_batch),
        num_generations=group,
        max_completion_length=task.max_tokens,
        learning_rate=settings["optim.lr"],
        lr_scheduler_type="constant",
        seed=seed,
        # Its fastest settings on a CPU: see step_speed.py.
        activation_checkpointing=False,
        pad_to_multiple_of=None,
        bf16=course.mixed_precision and torch.cpu._is_avx512_bf16_supported(),
        use_cpu=True,
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
    )
    model = AutoModelForCausalLM.from_pretrained(start, dtype="float32")
    judge = Judge(course, task, model, tokenizer)
    GRPOTrainer(
        model=model,
        processing_class=tokenizer,
        reward_funcs=judge.reward,
        args=config,
        train_dataset=Dataset.from_list(task.train),
        callbacks=[judge, WarmUp(course.warmup_steps)],
    ).train()
    return judge.curve


def run_etude(course: Course, start: str, settings: dict, seed: int, out: Path) -> list[dict]:
    task, curve, deeds = course.task(), [], {"chose": False, "skipped": False}

    def judge(row: dict) -> bool:
        deeds["chose"] |= row.get("curriculum/chosen", 0) > 0
        deeds["skipped"] |= row.get("allocation/finished", 1) < 1
        if "eval_accuracy" not in row:
            return False
        point = {axis: row[axis] for axis in ("step", "tokens", "seconds")}
        curve.append(point | {"accuracy": row["eval_accuracy"]} | deeds)
        return is_over(course, curve[-1])

    usual = {"model": start, "data.train": task.train, "seed": seed, "out": out, "steps": course.most_steps}
    usual |= {"eval.every": course.every, "eval.at_start": False, "callbacks": [judge], "checkpoint.best": False}
    usual |= {"optim.dtype": "auto", "imitation": False}
    usual |= {"optim.warmup_steps": course.warmup_steps} if "optim.lr" in settings else {}
    etude.train(**common(task) | usual | settings)
    return curve
