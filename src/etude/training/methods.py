"""The curriculum, allocator, objective and callbacks that a run's settings name."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from etude.algorithms.built_in import point_out_odd_settings
from etude.algorithms.curricula.mixture import Mixture
from etude.algorithms.registry import Registry
from etude.config import Config
from etude.config.section import AUTO
from etude.errors import EtudeError
from etude.models.source import ModelSource
from etude.protocols import Allocator, Callback, Curriculum, Objective, Run
from etude.training.teacher import Teacher
from etude.types import Problem
from etude.utils import plugins

Source = Callable[[str], Any]
"""Maps a setting's key to what it points at: an object, a name, or None."""


@dataclass(frozen=True)
class Methods:
    curriculum: Curriculum
    allocator_for: Callable[[str], Allocator]
    """Makes the allocator for a role."""
    objective: Objective
    callbacks: Mapping[str, Callback]
    allocation: str
    """The allocator's name. For `auto` it is what that became: `skipping` or `full`."""


def make_objective(
    config: Config,
    source: Source,
    bank: list[Problem],
    students: Sequence[ModelSource],
    registry: Registry | None = None,
) -> Objective:
    def load_teacher(model: Any) -> Teacher:
        is_the_settings = isinstance(model, str) and model == config.objective.teacher
        return Teacher(source("objective.teacher") if is_the_settings else model, students, config)

    return (registry or Registry()).objective(source("objective.use"), Run(config, bank, load_teacher))


def _make_curriculum(registry: Registry, entry: Any, run: Run) -> Curriculum:
    weights = run.config.data.train_weights
    if not weights:
        return registry.curriculum(entry, run)
    banks = {name: [problem for problem in run.problems if problem.source == name] for name in weights}
    if empty := [name for name, bank in banks.items() if not bank]:
        raise EtudeError(f"The source '{empty[0]}' has no problem left, since all its prompts are too long.")
    runs = {name: replace(run, problems=bank) for name, bank in banks.items()}
    return Mixture({name: registry.curriculum(copy.deepcopy(entry), runs[name]) for name in banks}, weights)


def make_methods(config: Config, source: Source, bank: list[Problem], students: Sequence[ModelSource]) -> Methods:
    """Make each method once, so that a mistake shows before the model loads."""
    registry, run = Registry(), Run(config, bank)
    objective = make_objective(config, source, bank, students, registry)
    point_out_odd_settings(config, objective)
    curriculum = _make_curriculum(registry, source("curriculum.use"), run)
    run = replace(run, curriculum=curriculum, objective=objective)
    unused = [registry.allocator(source("allocation.use"), run)]

    def allocator_for(role: str) -> Allocator:
        return unused.pop() if unused else registry.allocator(source("allocation.use"), run)

    allocation = config.allocation.use
    if allocation == AUTO:
        allocation = "skipping" if plugins.overrides(unused[0], Allocator, "probabilities") else "full"
    return Methods(curriculum, allocator_for, objective, registry.callbacks(source("callbacks"), run), allocation)
