"""TRL counts the optimiser's steps, and Etude counts batches of rollouts."""

import math
from dataclasses import dataclass
from typing import Any

from etude.trl.config import BadConfig, OnlineConfig


@dataclass(frozen=True)
class StepPlan:
    problems: int
    """The number of problems in one of Etude's batches."""
    minibatches: int
    passes: int
    updates: int
    """The number of updates in the whole run: TRL's `max_steps`."""
    updates_an_epoch: int

    @classmethod
    def of(cls, args: OnlineConfig, rows: int) -> "StepPlan":
        assert args.generation_batch_size
        assert args.steps_per_generation
        prompts, passes = args.generation_batch_size // args.num_generations, args.num_iterations
        generated, accumulated = args.steps_per_generation, args.gradient_accumulation_steps
        if generated % accumulated and (accumulated % generated or passes > 1):
            raise BadConfig(
                f"With steps_per_generation={generated} and gradient_accumulation_steps={accumulated}, an update would "
                "span two generations. Make the first a multiple of the second."
            )
        if rows < prompts:
            raise BadConfig(f"train_dataset has {rows} rows, and one generation takes {prompts} prompts.")
        an_epoch = math.ceil(rows // prompts * generated * passes / accumulated)
        updates = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * an_epoch)
        return cls(
            prompts * max(1, accumulated // generated), max(1, generated // accumulated), passes, updates, an_epoch
        )

    @property
    def updates_a_batch(self) -> int:
        return self.minibatches * self.passes

    def batches(self, updates: int) -> int:
        return math.ceil(updates / self.updates_a_batch)

    def interval(self, strategy: Any, steps: float | None) -> int:
        """The updates between two events, or 0 for none. A number under 1 is a share of the run."""
        if strategy == "epoch":
            return self.updates_an_epoch
        if strategy != "steps" or not steps:
            return 0
        return math.ceil(steps * self.updates) if steps < 1 else int(steps)
