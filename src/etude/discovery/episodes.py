"""Evaluation episodes, and what they show of a policy: its success, how it failed, and what it did on seeing what."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from etude.discovery.arena import Arena
from etude.discovery.endings import Endings
from etude.discovery.interface import Interface
from etude.discovery.policy import Policies
from etude.discovery.programs import accessor
from etude.discovery.simulators.worlds import Array, Fields, Step
from etude.types import Row
from etude.utils.seeds import derive_seed

SMALL_FIELD, FIELDS_SHOWN = 8, 12
KEPT_MOVES = 4096
# A policy's choice this near a bound counts as being at it.
NEAR_BOUND = 0.98


Actor = Callable[[Array | None, Step | None, dict[str, Array]], Array]
"""A function from the last actions and their step, None at the start, and the current states, to the next actions."""


class Acting:
    """Trained policies as an `Actor`. It keeps what they last saw, were paid and chose."""

    def __init__(self, arena: Arena, interface: Interface, policies: Policies, seed: int) -> None:
        self._actions, self._interface, self._policies = arena.actions, interface, policies
        self._rng = np.random.default_rng(derive_seed(seed, "acting"))
        self.observations = self.rewards = self.chosen = np.empty(0)

    def __call__(self, actions: Array | None, step: Step | None, current: Fields) -> Array:
        if actions is None or step is None:
            self.observations = self._interface.begin(current)
        else:
            self.observations, self.rewards = self._interface.advance(actions, step)
        chosen = self._policies.choose(self._policies.inputs(self.observations), self._rng, explores=False)
        self.chosen = chosen.reshape(-1, *chosen.shape[2:])
        return self._actions.taken(self.chosen)


class Episodes:
    """A record of the episodes that `play` runs: how each ended, and a sample of the policy's moves."""

    def __init__(self, arena: Arena, actor: Acting) -> None:
        self._arena, self._actor = arena, actor
        self._small = [name for name, (_, shape) in arena.layout.items() if np.prod(shape) <= SMALL_FIELD][
            :FIELDS_SHOWN
        ]
        self._ends: list[dict[str, Array]] = []
        self._moves: list[tuple[Array, Array, Array]] = []
        self._seen, self._every = 0, 1
        self._sums: dict[str, Array] = {}

    def begin(self, first: Fields) -> None:
        self._first = self._before = first
        self._sums = {name: np.zeros(len(self._actor.chosen)) for name in ("steps", "idle", "at_bounds", "reward")}

    def choosing(self, running: Array) -> None:
        """Record what the actor chose, before the step is taken."""
        actor, self._seen = self._actor, self._seen + 1
        if not self._arena.actions.discrete:
            self._sums["at_bounds"] += (np.abs(actor.chosen) >= NEAR_BOUND).mean(1)
        if self._seen % self._every == 0:
            entries = self._arena.small_entries(self._before)
            self._moves.append((actor.observations[running], entries[running], actor.chosen[running]))
            if len(self._moves) > 1 and sum(len(chosen) for *_, chosen in self._moves) > 2 * KEPT_MOVES:
                self._moves, self._every = self._moves[::2], 2 * self._every

    def stepped(self, running: Array, step: Step) -> None:
        """Record a step, once the actor has seen it."""
        count, sums = len(running), self._sums
        moving = (name for name in self._arena.layout if name not in self._arena.clocks)
        same = [(self._before[name] == step.after[name]).reshape(count, -1).all(1) for name in moving]
        sums["steps"] += 1
        sums["idle"] += np.all(same, 0) * bool(same)
        sums["reward"] += self._actor.rewards[:, 0]
        if (ended := running & step.ended).any():
            ends = sums | {"success": step.success, "timed_out": step.timed_out}
            ends |= {f"first {name}": self._first[name] for name in self._small}
            ends |= {f"last {name}": step.after[name] for name in self._small}
            self._ends.append({name: values[ended] for name, values in ends.items()})
        self._before = step.current

    def moves(self) -> tuple[Array, Array, Array]:
        """A sample of observations, the states' small entries, and what the policy chose."""
        seen, entries, chosen = (np.concatenate(part) for part in zip(*self._moves, strict=True))
        return seen, entries, chosen

    def failures(self) -> Row | None:
        ends = {name: np.concatenate([part[name] for part in self._ends]) for name in self._ends[0]}
        if not (failed := ~ends["success"]).any():
            return None
        early, steps = failed & ~ends["timed_out"], ends["steps"][failed].sum()

        def median(values: Array) -> list[float]:
            return [float(value) for value in np.ravel(np.median(values[failed].astype(float), 0))]

        return {
            "episodes": int(failed.sum()),
            "ended_early": float(early.sum() / failed.sum()),
            "early_step": float(np.median(ends["steps"][early])) if early.any() else None,
            "idle": float(ends["idle"][failed].sum() / steps),
            "at_bounds": float(ends["at_bounds"][failed].sum() / steps),
            "reward": float(ends["reward"][failed].mean()),
            "successes": int((~failed).sum()),
            "success_reward": None if failed.all() else float(ends["reward"][~failed].mean()),
            "fields": {
                accessor(name): [median(ends[f"first {name}"]), median(ends[f"last {name}"])]
                for name in self._small
                if name not in self._arena.clocks
            },
        }


@dataclass(frozen=True)
class Played:
    """The results of evaluation episodes. Arrays are [seeds, episodes]."""

    success: Array
    length: Array
    measures: dict[str, Array]
    endings: dict[str, list[Row]]

    def summary(self) -> Row:
        return {
            "success": float(self.success.mean()),
            "by_seed": self.success.mean(1).tolist(),
            "episode_steps": float(self.length.mean()),
            "measures": {name: float(values.mean()) for name, values in self.measures.items()},
        }


def play(
    arena: Arena, actor: Actor, seeds: int, envs: int, episodes: int, seed: int, watcher: Episodes | None = None
) -> Played:
    """Run evaluation episodes. Only each world's first counts: taking whichever end first would favour short ones."""
    worlds, count, rounds = arena.open(seeds * envs, seed), seeds * envs, math.ceil(episodes / envs)
    success, length = np.zeros((2, rounds, count))
    measures = {name: np.zeros((rounds, count)) for name in arena.task.measures}
    endings = Endings(arena)
    for turn in range(rounds):
        running, actions = np.ones(count, bool), actor(None, None, current := worlds.reset())
        if watcher:
            watcher.begin(current)
        while running.any():
            if watcher:
                watcher.choosing(running)
            step = worlds.step(actions)
            success[turn] += running & step.success
            length[turn] += running
            for name, values in step.measures.items():
                measures[name][turn] += running * values / arena.max_steps
            actions = actor(actions, step, step.current)
            if watcher:
                watcher.stepped(running, step)
            endings.add(running, current, step)
            running, current = running & ~step.ended, step.current

    def by_seed(values: Array) -> Array:
        return values.reshape(rounds, seeds, envs).swapaxes(0, 1).reshape(seeds, -1)[:, :episodes]

    means = {name: by_seed(values) for name, values in measures.items()}
    return Played(by_seed(success), by_seed(length), means, endings.states)
