"""A sample of the states in which episodes ended, from which the mutator guesses what success needs."""

import math

import numpy as np

from etude.discovery.arena import Arena
from etude.discovery.simulators.worlds import Array, Fields, Step
from etude.types import Row

SUCCESSES, APPROACHES, TIMEOUTS, FALLS = "successes", "approaches", "timeouts", "falls"
"""The last states of successes, the states a step before those, and the last of failures that were late or early."""
# A kind has at most so many states, and so many numbers, since they are stored with each candidate.
KEPT_STATES, KEPT_NUMBERS = 16, 2048


class Endings:
    def __init__(self, arena: Arena) -> None:
        self._names = list(arena.layout)
        self._room = min(KEPT_STATES, KEPT_NUMBERS // sum(math.prod(shape) for _, shape in arena.layout.values()))
        self.states: dict[str, list[Row]] = {kind: [] for kind in (SUCCESSES, APPROACHES, TIMEOUTS, FALLS)}
        """For each kind, its states as plain numbers."""

    def add(self, running: Array, before: Fields, step: Step) -> None:
        if not (ended := running & step.ended).any():
            return
        self._keep(SUCCESSES, step.after, ended & step.success)
        self._keep(APPROACHES, before, ended & step.success)
        self._keep(TIMEOUTS, step.after, ended & ~step.success & step.timed_out)
        self._keep(FALLS, step.after, ended & ~step.success & ~step.timed_out)

    def _keep(self, kind: str, fields: Fields, worlds: Array) -> None:
        for world in np.flatnonzero(worlds)[: self._room - len(self.states[kind])]:
            if all(np.isfinite(fields[name][world]).all() for name in self._names):
                self.states[kind].append({name: _plain(fields[name][world]) for name in self._names})


def _plain(values: Array) -> object:
    return np.char.mod("%.5g", values).astype(float).tolist() if values.dtype.kind == "f" else values.tolist()


def stacked(states: list[Row]) -> Fields:
    return {name: np.array([state[name] for state in states]) for name in states[0]}
