"""The built-in objectives, by the names that `objective.use` takes."""

from collections.abc import Callable
from functools import partial

from etude.algorithms.objectives.cispo import Cispo
from etude.algorithms.objectives.clipped import Clipped
from etude.algorithms.objectives.distillation import Distillation
from etude.algorithms.objectives.exploring import Exploring
from etude.algorithms.objectives.maxrl import MaxRl
from etude.algorithms.objectives.soft import Sapo, Vespo
from etude.protocols import Objective

OBJECTIVES: dict[str, Callable[..., Objective]] = {
    "explore": lambda: Exploring(OBJECTIVES["rloo"]()),
    "rloo": partial(Clipped, "leave-one-out", "none", "sequence", "sequence-sum"),
    "grpo": partial(Clipped, "mean", "group", "token", "sequence-mean"),
    "dr-grpo": partial(Clipped, "mean", "none", "token", "fixed-length"),
    "dapo": partial(Clipped, "mean", "group", "token", "token-mean", clip_high=0.28),
    "gspo": partial(Clipped, "mean", "group", "geometric-mean", "sequence-mean", clip_low=3e-4, clip_high=4e-4),
    "cispo": Cispo,
    "sapo": Sapo,
    "vespo": Vespo,
    "maxrl": MaxRl,
    "distill": Distillation,
}
