"""Makes the curriculum, allocator, objective or callback that a setting names, be it built in or a user's own."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import ModuleType
from typing import Any, TypeVar

import numpy as np

from etude.algorithms.built_in import ALLOCATORS, CURRICULA
from etude.algorithms.guarded import Guarded
from etude.algorithms.objectives import OBJECTIVES
from etude.algorithms.objectives.exploring import Exploring
from etude.errors import EtudeError
from etude.protocols import Allocator, Callback, Component, Curriculum, Objective, Run
from etude.types import Row
from etude.utils import plugins

Kind = TypeVar("Kind", bound=Component)

AVERAGES = ("sequence-sum", "sequence-mean", "token-mean", "fixed-length")


class Registry:
    def __init__(self) -> None:
        self._modules: dict[str, ModuleType] = {}
        """The files already run, so that two classes from one file share its state."""

    def curriculum(self, entry: Any, run: Run) -> Curriculum:
        curriculum = self._open(Curriculum, CURRICULA, entry, run.config.curriculum.args, "curriculum", run)
        curriculum.setup(run)
        plugins.require(curriculum, Curriculum, "draw")
        return curriculum

    def allocator(self, entry: Any, run: Run) -> Allocator:
        if run.config.team.use and not isinstance(entry, str | type):
            entry = plugins.guarded("Copying the allocator for a role", None, copy.deepcopy, entry)
        allocator = self._open(Allocator, ALLOCATORS, entry, run.config.allocation.args, "allocation", run)
        allocator.setup(run)
        prefix, oversampling = allocator.prefix, allocator.oversampling
        if not (prefix is None or _is_count(prefix, 0)) or not _is_count(oversampling, 1):
            raise EtudeError(
                f"{plugins.place_of(allocator)} has prefix={prefix!r:.40} and oversampling={oversampling!r:.40}. The "
                "first must be None or a whole number of tokens, and the second a whole number from 1."
            )
        return allocator

    def objective(self, entry: Any, run: Run) -> Objective:
        built_in = {name: partial(_with_arguments, make) for name, make in OBJECTIVES.items()}
        objective = self._open(Objective, built_in, entry, run.config.objective.args, "objective", run)
        if run.config.safeguards.explore:
            objective = Exploring(objective)
        objective.setup(run)
        if objective.average not in AVERAGES:
            raise EtudeError(
                f"{plugins.place_of(objective)} has average={objective.average!r:.40}. It must be one of: "
                f"{', '.join(AVERAGES)}."
            )
        return objective

    def callbacks(self, entries: Sequence[Any], run: Run) -> dict[str, Callback]:
        """Make the callbacks, each under a name that is the same when the run resumes."""
        callbacks: dict[str, Callback] = {}
        for entry in entries:
            arguments = {key: value for key, value in entry.items() if key != "use"} if isinstance(entry, dict) else {}
            arguments = (
                arguments["args"] if list(arguments) == ["args"] and isinstance(arguments["args"], dict) else arguments
            )
            found = self._find(entry["use"] if isinstance(entry, dict) else entry, "callbacks")
            if callable(found) and not inspect.isclass(found) and not plugins.methods_of(found, Callback):
                found, arguments = EachStep(found, arguments), {}
            callback = self._open(Callback, {}, found, arguments, "callbacks", run)
            callback.setup(run)
            name = plugins.name_of(callback)
            callbacks[f"{name}.{sum(key.startswith(f'{name}.') for key in callbacks)}"] = callback
        return callbacks

    def _find(self, entry: Any, section: str) -> Any:
        return (
            plugins.load(entry, section.removesuffix("s"), self._modules, "class") if isinstance(entry, str) else entry
        )

    def _open(
        self,
        protocol: type[Kind],
        built_in: Mapping[str, Callable[[Run], Kind]],
        entry: Any,
        arguments: Mapping[str, Any],
        section: str,
        run: Run,
    ) -> Kind:
        if isinstance(entry, str) and entry in built_in:
            return built_in[entry](run)
        found = self._find(entry, section)
        if inspect.isclass(found):
            found = plugins.construct(found, copy.deepcopy(arguments), section + ".args" * bool(built_in))
        elif arguments:
            raise EtudeError(f"{section} has arguments, which are for a class, and an object that is already made.")
        return found if isinstance(found, EachStep) else Guarded(found, protocol, arguments)  # type: ignore[return-value]


def _with_arguments(make: Any, run: Run) -> Any:
    arguments = run.config.objective.args
    return plugins.construct(make, arguments, "objective.args") if arguments else make()


def _is_count(value: Any, least: int) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool) and bool(value >= least)


class EachStep(Callback):
    """A plain function as a callback."""

    def __init__(self, function: Callable[..., Any], arguments: Mapping[str, Any]) -> None:
        self.__name__ = getattr(function, "__name__", type(function).__name__)
        self._function = partial(function, **arguments)

    def on_step(self, metrics: Row) -> Any:
        name, place = f"The callback {self.__name__}", f"step {metrics['step']}"
        return plugins.not_async(plugins.guarded(name, place, self._function, metrics), name)
