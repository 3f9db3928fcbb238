"""A task made ready: its simulator, the fields that programs may see, and transitions from random play."""

from copy import copy
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np

from etude.discovery.simulators.conditions import Conditions
from etude.discovery.simulators.jax_worlds import JaxSimulator
from etude.discovery.simulators.worlds import Array, Fields, Simulator, Step, Worlds, blamed_on_the_task
from etude.discovery.tasks import GymTask, JaxTask, Task
from etude.errors import EtudeError, suggestion
from etude.utils.fingerprints.code import Fingerprinter

# A field with one of these words in its name would give the answer away, or means nothing to a policy.
ALWAYS_HIDDEN = {"reward", "rewards", "success", "done", "terminated", "truncated", "discount", "metrics", "info"}
PROBE_WORLDS, PROBE_STATES = 64, 2048
MAX_STATE_BYTES = 1 << 20
SMALL_ENTRIES = 64


@dataclass(frozen=True)
class Probe:
    """Transitions under random actions, with a first axis over them."""

    before: Fields
    actions: Array
    after: Fields
    own_rewards: Array | None = None
    """A Gymnasium task's own rewards, if they are all finite numbers."""


def _rules(task: Task) -> SimpleNamespace:
    """The code that decides an episode."""
    rules = {name: getattr(task, name, None) for name in ("success", "failure", "reset", "step", "env", "state")}
    return SimpleNamespace(**rules, **{f"conditions[{at}]": _rules(each) for at, each in enumerate(task.conditions)})


class _Guarded:
    def __init__(self, worlds: Worlds) -> None:
        self._worlds = worlds

    def reset(self) -> Fields:
        with blamed_on_the_task():
            return self._worlds.reset()

    def step(self, actions: Array) -> Step:
        with blamed_on_the_task():
            return self._worlds.step(actions)


def _simulator(task: Task, physics: str, sharing: dict[str, Any]) -> Simulator:
    if isinstance(task, GymTask):
        from etude.discovery.simulators.gym_worlds import GymSimulator

        return GymSimulator(task, **sharing)
    assert isinstance(task, JaxTask)
    if hasattr(task, "robot") and (physics == "native" or (physics == "auto" and jax.default_backend() == "cpu")):
        from etude.discovery.simulators.robots import NativeSimulator

        return NativeSimulator(task, sharing.get("processes", 1))  # type: ignore[arg-type]
    return JaxSimulator(task)


class Arena:
    def __init__(self, task: Any, physics: str = "auto", **sharing: Any) -> None:
        """`sharing` says how processes share a Gymnasium task's environments: see `GymSimulator`.

        A robot's simulations are shared among as many threads.
        """
        if not isinstance(task, JaxTask | GymTask):
            raise EtudeError(f"The task is a {type(task).__name__}. Make it an etude.discovery.GymTask or JaxTask.")
        if not (isinstance(task.description, str) and task.description.strip() and callable(task.success)):
            raise EtudeError("A task needs a sentence in `description`, and a function of the state in `success`.")
        self.task = task
        if not (isinstance(task.conditions, list | tuple) and all(isinstance(each, Task) for each in task.conditions)):
            raise EtudeError("The task's `conditions` must be a list of tasks, such as replace(task, step=...).")
        self.code = Fingerprinter(_rules(task), False, {}).parts()
        """The fingerprint of the code that decides an episode, before any of it has run."""
        with blamed_on_the_task():
            self._simulator = self._alone = _simulator(task, physics, sharing)
        self.actions, self.max_steps = self._simulator.actions, self._simulator.max_steps
        self.own_space = getattr(self._simulator, "own_space", None)
        """A Gymnasium task's observation space."""
        if not (isinstance(self.max_steps, int) and self.max_steps > 0):
            raise EtudeError(f"The task's max_steps is {self.max_steps!r:.40}. It must be a positive whole number.")
        first = self.open(PROBE_WORLDS, 0).reset()
        self._shapes = {name: values.shape[1:] for name, values in first.items()}
        self.layout = {name: (first[name].dtype, first[name].shape[1:]) for name in self._visible(first)}
        """The type and shape of each field that programs see."""
        if not self.layout:
            raise EtudeError(f"Programs would see nothing of the state, whose fields are: {', '.join(first)}.")
        self.privileged = sorted(self._named(first, "privileged") & self.layout.keys())
        """The fields of `layout` that only a reward may read."""
        self.observable = {name: form for name, form in self.layout.items() if name not in self.privileged}
        """The part of `layout` that an observation may read."""
        if not self.observable:
            raise EtudeError("Every field that programs see is `privileged`, so an observation could read nothing.")
        self.clocks: set[str] = set()
        """The fields that only count steps, once `probe` has looked."""
        if sum(first[name][0].nbytes for name in self.layout) > MAX_STATE_BYTES:
            raise EtudeError(
                f"A state is over the limit of {MAX_STATE_BYTES >> 20} MiB. Name large fields in `hidden`."
            )
        if task.conditions:
            others = [
                self.variant(each, "conditions", physics, **sharing | {"reference": None}) for each in task.conditions
            ]
            if any(self._all_but_rules() != other._all_but_rules() for other in others):
                raise EtudeError(
                    "The task's `conditions` must have its kind, `max_steps`, `measures` and hidden fields."
                )
            self._simulator = Conditions([self._alone, *(other._alone for other in others)])

    def variant(self, task: Task, keyword: str, physics: str, **sharing: Any) -> "Arena":
        """The arena of a task that programs and policies for this one fit."""
        other = Arena(replace(task, conditions=()) if isinstance(task, Task) else task, physics, **sharing)
        ours, theirs = ((a.layout, a.actions.size, a.actions.start, a.actions.counts) for a in (self, other))
        if ours != theirs:
            raise EtudeError(f"The task's `{keyword}` must have the same fields and actions as the task.")
        return other

    def shifted(self, physics: str) -> "Arena | None":
        return self.variant(self.task.shifted, "shifted", physics) if self.task.shifted else None

    def _all_but_rules(self) -> tuple[Any, ...]:
        return type(self._alone), self._shapes, self.max_steps, list(self.task.measures)

    def alone(self) -> "Arena":
        """The task without its other conditions."""
        alone = copy(self)
        alone._simulator = self._alone
        return alone

    def spaces(self) -> str:
        """The actions, steps and fields in words, for telling whether a search resumes on the same task."""
        fields = {name: shape for name, (_, shape) in self.layout.items()}
        text = f"{self.actions.size} actions, {self.max_steps} steps, {fields}"
        if self.actions.start:
            text += f", actions from {self.actions.start} {self.actions.counts}"
        if self.privileged:
            text += f", {self.privileged} privileged"
        return text

    def open(self, count: int, seed: int) -> Worlds:
        with blamed_on_the_task():
            return _Guarded(self._simulator.open(count, seed))

    def _named(self, fields: Fields, keyword: str) -> set[str]:
        """The fields that the task's `hidden` or `privileged` names, or that lie within one that it does."""
        listed, found = getattr(self.task, keyword), set[str]()
        for wanted in [listed] if isinstance(listed, str) else listed:
            within = {name for name in fields if f"{name}.".startswith(f"{wanted}.")}
            # A robot's two simulators differ in the fields that they hide.
            if not within and not (keyword == "hidden" and hasattr(self.task, "robot")):
                hint = suggestion(str(wanted), fields)
                raise EtudeError(f"The task's `{keyword}` names '{wanted}', which its state lacks.{hint}")
            found |= within
        return found

    def _visible(self, fields: Fields) -> list[str]:
        hidden = self._named(fields, "hidden")
        return sorted(
            name
            for name, values in fields.items()
            if values.dtype.kind in "biuf"
            and values.size
            and name not in hidden
            and not ALWAYS_HIDDEN & set(name.lower().replace(".", "_").split("_"))
        )

    def small_entries(self, fields: Fields) -> Array:
        """The entries of the smallest fields that an observation may read, side by side."""
        parts = [fields[name].reshape(len(fields[name]), -1) for name in self.observable if name not in self.clocks]
        small = [part for part in parts if part.shape[1] <= SMALL_ENTRIES]
        nothing = np.zeros((len(next(iter(fields.values()))), 0))
        return np.concatenate([nothing, *sorted(small, key=lambda part: part.shape[1])], 1)[:, :SMALL_ENTRIES]

    def probe(self) -> Probe:
        """Transitions under random actions, taken evenly from the first 500 steps."""
        rng, worlds, steps = np.random.default_rng(0), self.open(PROBE_WORLDS, 0), max(64, min(self.max_steps, 500))
        state_bytes = sum(kind.itemsize * int(np.prod(shape)) for kind, shape in self.layout.values())
        kept = np.linspace(
            0, steps - 1, max(2, min(PROBE_STATES, (64 << 20) // state_bytes) // PROBE_WORLDS), dtype=int
        )
        current, taken = worlds.reset(), []
        for index in range(steps):
            actions = self.actions.taken(self.actions.random(rng, PROBE_WORLDS))
            step = worlds.step(actions)
            if index in kept:
                before, after = ({name: state[name] for name in self.layout} for state in (current, step.after))
                taken.append((before, actions, after, step.own_rewards))
            current = step.current
        probe = Probe(*jax.tree.map(lambda *parts: np.concatenate(parts), *taken))
        if broken := [name for name, values in probe.after.items() if not np.isfinite(values).all()]:
            raise EtudeError(f"Under random actions, the state's '{broken[0]}' is not finite. Mend it, or hide it.")
        self.clocks = {name for name, before in probe.before.items() if (probe.after[name] == before + 1).all()}
        is_paid = probe.own_rewards is not None and np.isfinite(probe.own_rewards).all()
        return probe if is_paid else replace(probe, own_rewards=None)
