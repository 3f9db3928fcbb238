"""The races of time_to_target.py: their targets, the settings that each side may try, and those that it chose."""

from dataclasses import dataclass

Choice = tuple[int, int, float]
"""Problems a step, rollouts a problem, and the learning rate."""


def as_settings(choice: Choice) -> dict:
    return dict(zip(("rollout.problems", "rollout.group", "optim.lr"), choice, strict=True))


@dataclass(frozen=True)
class Course:
    recipe: str
    title: str
    task: str
    target: float
    max_tokens: int
    every: int
    """Steps between evaluations."""
    held_out: int
    patience: float
    """Seconds of training after which a run has failed."""
    micro_batch: int
    """TRL's."""
    grid: tuple[Choice, ...]
    tuned: dict[str, Choice]
    warmup_steps: int = 0
    stalled_after: int | None = None
    """The step after which Etude is evaluated a tenth as often."""


TINY = (16, 8, 2e-4), (16, 8, 3e-4), (8, 8, 2e-4), (8, 8, 1e-4), (16, 4, 2e-4), (32, 4, 3e-4)
PRETRAINED = (4, 4, 1e-5), (2, 4, 1e-5), (4, 4, 2e-5), (8, 4, 2e-5)
ON_CHAINS = {"trl": (8, 8, 1e-4), "allocation": (8, 8, 2e-4)}
ON_SMALLEST = {"trl": (4, 4, 1e-5), "allocation": (4, 4, 2e-5)}

COURSES = {
    course.recipe: course
    for course in (
        Course(
            "chains-wide", "A tiny model on chains-wide", "chains-wide", 0.9, 100, 5, 500, 600, 128, TINY, ON_CHAINS
        ),
        Course("chains", "A tiny model on chains", "chains", 0.95, 100, 5, 500, 600, 128, TINY, ON_CHAINS),
        Course(
            "quickstart",
            "Pretrained SmolLM2-135M",
            "smallest",
            0.6,
            16,
            2,
            128,
            1100,
            4,
            PRETRAINED,
            ON_SMALLEST,
            warmup_steps=4,
            stalled_after=48,
        ),
    )
}
