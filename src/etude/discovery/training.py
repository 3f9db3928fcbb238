"""Training policies through an interface, and judging them by the task's own test."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from etude.config.discovery import Ppo
from etude.discovery.arena import Arena
from etude.discovery.interface import Interface
from etude.discovery.policy import Moments, Policies, first_weights
from etude.discovery.ppo import OPTIMISER, Experience, Rates, update
from etude.discovery.programs import Rejected
from etude.discovery.simulators.worlds import Array, Fields, Step
from etude.utils.seeds import derive_seed

PERIODS = 5
"""Training curves have this many points."""


class Curves:
    def __init__(self, seeds: int, terms: int) -> None:
        self.episodes, self.successes = np.zeros((2, PERIODS, seeds))
        self.rewards, self.sizes = np.zeros((2, PERIODS, 1 + terms))
        self.steps = np.zeros(PERIODS)
        self.lowest, self.highest = np.full(1 + terms, np.inf), np.full(1 + terms, -np.inf)

    def add(self, period: int, ended: Array, success: Array, rewards: Array) -> None:
        """Add a batch with axes [seeds, time, worlds]. `rewards` has a last axis over the total and its terms."""
        self.episodes[period] += ended.sum((1, 2))
        self.successes[period] += success.sum((1, 2))
        rewards = rewards.reshape(-1, rewards.shape[-1]).astype(np.float64)
        self.rewards[period] += rewards.sum(0)
        self.sizes[period] += np.abs(rewards).sum(0)
        self.steps[period] += len(rewards)
        self.lowest, self.highest = np.minimum(self.lowest, rewards.min(0)), np.maximum(self.highest, rewards.max(0))

    def success(self) -> list[float | None]:
        pairs = zip(self.successes.sum(1), self.episodes.sum(1), strict=True)
        return [float(won / played) if played else None for won, played in pairs]


def train(
    arena: Arena, interface: Interface, settings: Ppo, steps: int, seeds: int, seed: int, sparse: bool
) -> tuple[Policies, Curves]:
    """Train `seeds` policies for `steps` each. With `sparse`, the reward is 1 for success, and not the program's."""
    return next(training(arena, interface, settings, steps, seeds, seed, sparse, [steps]))


def training(
    arena: Arena,
    interface: Interface,
    settings: Ppo,
    steps: int,
    seeds: int,
    seed: int,
    sparse: bool,
    pauses: list[int],
) -> Iterator[tuple[Policies, Curves]]:
    """As `train`, with the rate's schedule for `steps`. At each pause it gives the curves since the last."""
    rng, envs, horizon = np.random.default_rng(seed), settings.envs, settings.horizon
    weights = [first_weights(interface.size, settings.hidden, arena.actions, rng) for _ in range(seeds)]
    optimiser_states = [OPTIMISER.init(seed_weights) for seed_weights in weights]
    policies, curves = Policies(weights, interface.size), Curves(seeds, len(interface.terms))
    worlds = arena.open(seeds * envs, derive_seed(seed, "worlds"))
    observations = interface.begin(worlds.reset())
    policies.moments.add(observations.reshape(seeds, envs, -1))
    policies.set_weights(weights)
    # Rewards are divided by the spread of their discounted sums, so that a program's units do not matter.
    sums, sum_moments = np.zeros((seeds, envs)), Moments(seeds, 1)
    updates, begun = math.ceil(steps / (envs * horizon)), 0
    ends = [math.ceil(pause / (envs * horizon)) for pause in pauses]
    for done in range(ends[-1]):
        rows = []
        for _ in range(horizon):
            inputs = policies.inputs(observations)
            chosen = policies.choose(inputs, rng, explores=True)
            actions = arena.actions.taken(chosen.reshape(seeds * envs, *chosen.shape[2:]))
            step = worlds.step(actions)
            observations, rewards = interface.advance(actions, step)
            rewards = step.success[:, None].astype(np.float32) if sparse else rewards
            results = [observations, rewards, step.ended, interface.is_cut_short(step), step.success]
            rows.append([inputs, chosen, *(array.reshape(seeds, envs, *array.shape[1:]) for array in results)])
        inputs, chosen, raw_observations, rewards, ended, timed_out, success = (
            np.stack(column, 1) for column in zip(*rows, strict=True)
        )
        inputs = np.concatenate([inputs, policies.inputs(observations)[:, None]], 1)
        curves.add((done - begun) * PERIODS // (ends[0] - begun), ended, success, rewards)

        running = np.empty((seeds, horizon, envs))
        for time in range(horizon):
            running[:, time] = sums * settings.gamma + rewards[:, time, :, 0]
            sums = running[:, time] * ~ended[:, time]
        sum_moments.add(running.reshape(seeds, -1, 1))
        scaled = (rewards[..., 0] / sum_moments.spread).clip(-100, 100).astype(np.float32)
        lr = settings.lr * (1 - done / updates)
        rates = Rates(lr, settings.gamma, settings.gae_lambda, settings.clip, settings.entropy)
        for index in range(seeds):
            order = rng.permuted(np.tile(np.arange(envs * horizon, dtype=np.int32), (settings.epochs, 1)), axis=1)
            experience = Experience(inputs[index], chosen[index], scaled[index], ended[index], timed_out[index])
            weights[index], optimiser_states[index] = update(
                weights[index],
                optimiser_states[index],
                experience,
                order.reshape(settings.epochs * settings.minibatches, -1),
                rates,
            )
        if not all(np.isfinite(np.asarray(seed_weights["policy_bias2"])).all() for seed_weights in weights):
            raise Rejected("Training diverged: the policy's weights are not finite.")
        policies.moments.add(raw_observations.reshape(seeds, -1, interface.size))
        policies.set_weights(weights)
        if done + 1 == ends[0]:
            while ends and done + 1 == ends[0]:
                begun = ends.pop(0)
                yield policies, curves
            curves = Curves(seeds, len(interface.terms))
            interface.begin(step.current)  # Other episodes may have gone through it meanwhile.


@dataclass(frozen=True)
class Played:
    """The results of evaluation episodes, each as [seeds, episodes]."""

    success: Array
    length: Array
    measures: dict[str, Array]


Actor = Callable[[Array | None, Step | None, dict[str, Array]], Array]
"""From the last actions and what they led to, or None at the start, and the current states, to the next actions."""


class Watcher(Protocol):
    def begin(self, first: Fields) -> None: ...

    def choosing(self, running: Array) -> None: ...

    def stepped(self, running: Array, step: Step) -> None: ...


def play(
    arena: Arena, actor: Actor, seeds: int, envs: int, episodes: int, seed: int, watcher: Watcher | None = None
) -> Played:
    """Run evaluation episodes. Only each world's first counts: taking whichever end first would favour short ones."""
    worlds, count, rounds = arena.open(seeds * envs, seed), seeds * envs, math.ceil(episodes / envs)
    success, length = np.zeros((2, rounds, count))
    measures = {name: np.zeros((rounds, count)) for name in arena.task.measures}
    for turn in range(rounds):
        running, actions = np.ones(count, bool), actor(None, None, first := worlds.reset())
        if watcher:
            watcher.begin(first)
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
            running &= ~step.ended

    def by_seed(values: Array) -> Array:
        return values.reshape(rounds, seeds, envs).swapaxes(0, 1).reshape(seeds, -1)[:, :episodes]

    return Played(by_seed(success), by_seed(length), {name: by_seed(values) for name, values in measures.items()})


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
