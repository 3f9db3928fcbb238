"""The races of time_to_target.py: their targets, the settings that each side may try, and those that it chose."""

from dataclasses import dataclass

Choice = tuple[int, int, float]
"""Problems a step, rollouts a problem, and the learning rate."""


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
    grid: tuple[Choice, ...] = ()
    tuned: dict[str, Choice] | None = None


TINY = (16, 8, 2e-4), (16, 8, 3e-4), (8, 8, 2e-4), (8, 8, 1e-4), (16, 4, 2e-4), (32, 4, 3e-4)
PRETRAINED = (2, 4, 1e-5), (2, 4, 5e-6), (1, 4, 1e-5), (4, 4, 1e-5)

COURSES = {
    course.recipe: course
    for course in (
        Course("chains-wide", "A tiny model on chains-wide", "chains-wide", 0.9, 100, 5, 500, 400, TINY),
        Course("chains", "A tiny model on chains", "chains", 0.95, 100, 5, 500, 400, TINY),
        Course("quickstart", "Pretrained SmolLM2-135M", "smallest", 0.6, 16, 4, 128, 800, PRETRAINED),
    )
}
