"""TRL's routes through a task of suite.py: `SFTTrainer`, `GRPOTrainer`, or one and then the other.

A route runs in TRL for the race. To choose among routes, the same steps run in Etude, which is several times as fast.
"""

import random
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from unittest.mock import patch

import torch
from datasets import Dataset
from measuring.timing import unsaved, user_seconds
from suite import Task
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

import etude
from etude.learner.learner import Learner
from etude.models.hardware import keep_freed_memory
from race.tuning import AS_TRL, coasting

WARMUP_SHARE = 0.1
# More rows than TRL gets through, so that it need not tokenise the whole file.
MOST_ROWS = 2000
# TRL's fastest settings on a CPU. Padding to a few lengths lets oneDNN reuse its kernels.
FASTEST = {"gradient_checkpointing": False, "bf16": torch.cpu._is_avx512_bf16_supported(), "use_cpu": True}
FASTEST |= {"pad_to_multiple_of": 8, "save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
GRPO_MICRO_BATCH = 4
DTYPE = "bfloat16" if FASTEST["bf16"] else "auto"


@dataclass(frozen=True)
class Phase:
    """One trainer's part of a route."""

    rows: int
    """Rows in a step."""
    rate: float
    group: int = 0
    """GRPO's rollouts of each row. It is 0 for SFT."""
    share: float = 1.0
    """Its share of the route's seconds."""

    def __str__(self) -> str:
        return (
            f"GRPO {self.rows} × {self.group} at {self.rate:g}" if self.group else f"SFT {self.rows} at {self.rate:g}"
        )

    def rate_share(self, progress: float) -> float:
        """SFT's rate warms up, and then falls to zero. GRPO has too few steps for a schedule."""
        return 1.0 if self.group else max(0.0, min(progress / WARMUP_SHARE, (1 - progress) / (1 - WARMUP_SHARE)))


Route = tuple[Phase, ...]


def label(route: Route) -> str:
    return ", then ".join(map(str, route))


def load(task: Task, trained=None):
    """The model, or a copy of a `trained` one, since a trainer leaves wrappers on it that would slow the next.

    Eager attention is TRL's fastest on a CPU.
    """
    model = AutoModelForCausalLM.from_pretrained(task.model, dtype="float32", attn_implementation="eager")
    if trained:
        model.load_state_dict(trained.state_dict())
    return model


def accuracy(task: Task, model) -> float:
    held_out = {key: value for key, value in task.settings.items() if key != "data.train"}
    given = held_out | {"model": load(task, model), "tokenizer": task.model, "optim.dtype": DTYPE}
    return 100 * etude.evaluate(**given)["accuracy"]


class OnTheClock(TrainerCallback):
    """Sets TRL's rate by the share of its seconds that has gone, and ends it with the step that passes them."""

    def __init__(self, phase: Phase, seconds: float) -> None:
        self._phase, self._limit = phase, seconds
        self.steps, self.seconds = 0, 0.0

    def on_train_begin(self, *_, **__) -> None:
        self._started = user_seconds()

    def on_step_begin(self, args, state, control, optimizer, **_) -> None:
        middle = self.seconds + (self.seconds / self.steps if self.steps else 1.0) / 2
        for group in optimizer.param_groups:
            group["lr"] = self._phase.rate * self._phase.rate_share(middle / self._limit)

    def on_step_end(self, args, state, control, **_) -> None:
        self.steps, self.seconds = state.global_step, user_seconds() - self._started
        control.should_training_stop |= self.seconds >= self._limit


def trl_reward(task: Task) -> Callable[..., list[float]]:
    def reward(completions: list, row: list[int], **_) -> list[float]:
        return [task.score(own[-1]["content"], number) for own, number in zip(completions, row, strict=True)]

    return reward


def run_phase(task: Task, model, phase: Phase, seconds: float, seed: int) -> OnTheClock:
    keep_freed_memory(True)  # As Etude does for itself.
    clock, rows = OnTheClock(phase, seconds), task.demonstrations()
    drawn = random.Random(seed).sample(range(len(rows)), min(MOST_ROWS, len(rows)))
    usual = FASTEST | {"max_steps": 10**6, "learning_rate": phase.rate, "lr_scheduler_type": "constant", "seed": seed}
    with tempfile.TemporaryDirectory() as out:
        given = {"model": model, "processing_class": AutoTokenizer.from_pretrained(task.model), "callbacks": [clock]}
        if phase.group:
            batch = {"per_device_train_batch_size": GRPO_MICRO_BATCH, "num_generations": phase.group}
            batch |= {"gradient_accumulation_steps": phase.rows * phase.group // GRPO_MICRO_BATCH}
            config = GRPOConfig(out, max_completion_length=task.settings["rollout.max_tokens"], **batch, **usual)
            data = Dataset.from_list([{"prompt": rows[number]["prompt"], "row": number} for number in drawn])
            GRPOTrainer(args=config, train_dataset=data, reward_funcs=trl_reward(task), **given).train()
        else:
            config = SFTConfig(out, per_device_train_batch_size=phase.rows, **usual)
            SFTTrainer(args=config, train_dataset=Dataset.from_list([rows[n] for n in drawn]), **given).train()
    return clock


def run_in_trl(task: Task, route: Route, seconds: float, seed: int) -> dict:
    model, clocks = None, []
    for phase in route:
        clocks.append(run_phase(task, model := load(task, model), phase, phase.share * seconds, seed))
    spent = {"steps": [clock.steps for clock in clocks], "seconds": sum(clock.seconds for clock in clocks)}
    as_saved = accuracy(task, model)
    for weight in model.parameters():
        weight.data = weight.data.bfloat16().float()
    # Mixed precision trains the weights as rounded to bf16, and a user may load them either way. The better counts.
    return spent | {"accuracy": max(as_saved, accuracy(task, model))}


def trl_step_seconds(task: Task, phase: Phase, seconds: float) -> float:
    """The time of the phase's step in TRL, from running it for so many seconds."""
    clock = run_phase(task, load(task), phase, seconds, 0)
    return clock.seconds / clock.steps


class AsScheduled(etude.Callback):
    """Gives Etude a phase's rates, and times its steps."""

    def __init__(self, phase: Phase, steps: int) -> None:
        self._phase, self._steps = phase, steps
        self._marks: list[float] = []

    def rate_share(self) -> float:
        return self._phase.rate_share((len(self._marks) + 0.5) / self._steps)

    def on_step(self, metrics: dict) -> bool:
        self._marks.append(user_seconds())
        return len(self._marks) == self._steps

    @property
    def seconds(self) -> float:
        return self._steps * (self._marks[-1] - self._marks[0]) / max(1, self._steps - 1)


@patch.object(Learner, "accumulate", coasting)
def run_in_etude(task: Task, route: Route, steps: list[int], seed: int) -> dict:
    """The route's own algorithm, for as many steps as TRL has time for."""
    model, seconds = load(task), 0.0
    for phase, count in zip(route, steps, strict=True):
        if phase.group:
            given = {key: value for key, value in task.settings.items() if key != "data.eval"} | AS_TRL
            given |= {"rollout.problems": phase.rows, "rollout.group": phase.group, "optim.lr": phase.rate}
            given |= {"safeguards.dead_after": 0}
        else:
            given = {"data": task.demonstrations(), "reward": "none"}
            given |= {"imitation.batch": phase.rows, "imitation.lr": phase.rate}
        given |= {"model": model, "tokenizer": task.model, "seed": seed, "steps": count + 1}
        given |= {"optim.dtype": DTYPE, "safeguards.recover": False}
        with unsaved(), tempfile.TemporaryDirectory() as out:
            etude.train(**given, callbacks=[clock := AsScheduled(phase, count)], out=out)
        seconds += clock.seconds
    return {"steps": steps, "seconds": seconds, "accuracy": accuracy(task, model)}
