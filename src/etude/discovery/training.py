"""Training policies through an interface, with PPO."""

import math
from collections.abc import Iterator

import numpy as np

from etude.config.discovery import Ppo
from etude.discovery.arena import Arena
from etude.discovery.interface import Interface
from etude.discovery.policy import Moments, Policies, first_weights
from etude.discovery.ppo import OPTIMISER, Experience, Rates, update
from etude.discovery.programs import Rejected
from etude.discovery.simulators.worlds import Array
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
    arena: Arena, interface: Interface, settings: Ppo, steps: int, seeds: int, seed: int
) -> tuple[Policies, Curves]:
    """Train `seeds` policies for `steps` each."""
    return next(training(arena, interface, settings, steps, seeds, seed, [steps]))


def training(
    arena: Arena, interface: Interface, settings: Ppo, steps: int, seeds: int, seed: int, pauses: list[int]
) -> Iterator[tuple[Policies, Curves]]:
    """Train with the rate's schedule for `steps`, and at each pause yield the policies and the latest curves."""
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
