"""One three-seed candidate on a grid task: Etude's split, beside one `jit` of program, simulator and PPO together.

Run it on one core, as with `taskset -c 0`. Each candidate is new, as in a search, and each side is warmed up first.
"""

import argparse
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np

from etude.config import read_settings
from etude.discovery import ppo
from etude.discovery.opening import assessing
from etude.discovery.policy import first_weights, forward
from etude.discovery.programs import Program
from etude.sandbox.inside.state_view import StateView, fields_of_state

PROGRAM = """
import jax.numpy as jnp

AHEAD = jnp.array([[-1, 0], [0, 1], [1, 0], [0, -1]])

def offsets(s):
    masks = [(s.grid == jnp.array(thing)).all(-1) for thing in ((5, 5), (4, 2))]
    return [m.any() * (jnp.stack(jnp.unravel_index(m.argmax(), m.shape)) - s.agent.position) for m in masks]

def get_observation(s):
    frame = jnp.stack([AHEAD[s.agent.direction], AHEAD[(s.agent.direction + 1) % 4]])
    seen = jnp.concatenate([frame @ offset for offset in offsets(s)])
    return jnp.concatenate([seen / 4, jnp.sign(seen), s.agent.pocket / 5])

def potential(s):
    pyramid, square = offsets(s)
    return 0.5 * (s.agent.pocket[0] == 5) - 0.1 * (jnp.abs(pyramid).sum() + jnp.abs(pyramid - square).sum())

def compute_reward(state, action, after):
    pyramid, square = offsets(after)
    placed = (jnp.abs(pyramid - square).sum() == 1) & (after.agent.pocket[0] == 0) & (state.agent.pocket[0] != 0)
    return potential(after) - potential(state) + BONUS * placed - 0.01
"""


def split(assessor, source: str) -> float:
    with assessor.validated(Program(source, "joint")) as interface:
        return assessor.assess(interface, cascade=False)["success"]


def plain(assessor, source: str) -> float:
    """The same task, update and sizes. It leaves out validation, running statistics and the judging episodes."""
    task, settings, program = assessor.arena.task, assessor.config.ppo, {}
    exec(source, program)  # This file's own program, not a model's.
    envs, updates = settings.envs, settings.steps // (settings.envs * settings.horizon)

    def view(state):
        return StateView.widened(fields_of_state(state))

    def observe(state):
        seen = program["get_observation"](view(state))
        return jnp.pad(seen, (0, 32 - len(seen)))

    def advance(state, action, key):
        after = task.step(state, action)
        won, late = task.success(after), after["step"] >= task.max_steps
        current = jax.tree.map(lambda new, old: jnp.where(won | late, new, old), task.reset(key), after)
        return current, (program["compute_reward"](view(state), action, view(after)), won | late, late & ~won, won)

    def update(carry, key_and_progress):
        (weights, moments, states), (key, progress) = carry, key_and_progress

        def step(states, key):
            seen = jax.vmap(observe)(states)
            actions = jax.random.categorical(key, forward(jnp, weights, "policy", seen))
            states, outcome = jax.vmap(advance)(states, actions, jax.random.split(key, envs))
            return states, (seen, actions, *outcome)

        states, (seen, *rest, won) = jax.lax.scan(step, states, jax.random.split(key, settings.horizon))
        experience = ppo.Experience(jnp.concatenate([seen, jax.vmap(observe)(states)[None]]), *rest)
        places = jnp.tile(jnp.arange(envs * settings.horizon), (settings.epochs, 1))
        order = jax.random.permutation(key, places, 1, independent=True).reshape(
            -1, places.shape[1] // settings.minibatches
        )
        rates = ppo.Rates(
            settings.lr * (1 - progress), settings.gamma, settings.gae_lambda, settings.clip, settings.entropy
        )
        return (*ppo.update(weights, moments, experience, order, rates), states), (won.sum(), experience.ended.sum())

    def train(weights, key):
        carry = weights, ppo.OPTIMISER.init(weights), jax.vmap(task.reset)(jax.random.split(key, envs))
        won, ended = jax.lax.scan(update, carry, (jax.random.split(key, updates), jnp.arange(updates) / updates))[1]
        return won[-8:].sum() / ended[-8:].sum()

    rng = np.random.default_rng(0)
    weights = [first_weights(10, settings.hidden, assessor.arena.actions, rng) for _ in range(3)]
    stacked = jax.tree.map(lambda *own: np.stack(own), *weights)
    return float(jax.jit(jax.vmap(train))(stacked, jax.random.split(jax.random.key(0), 3)).mean())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--candidates", type=int, default=3)
    count, seconds = parser.parse_args().candidates, {split: [], plain: []}
    with assessing(read_settings("grid-medium")) as assessor:
        for _ in range(count + 1):
            source = PROGRAM.replace("BONUS", str(3 + np.random.default_rng().random()))
            for side, own in seconds.items():
                started = time.perf_counter()
                success = side(assessor, source)
                own.append(time.perf_counter() - started)
                print(f"{side.__name__}: {own[-1]:.1f} s, {success:.0%} success", flush=True)
    ours, theirs = (statistics.median(own[1:]) for own in seconds.values())
    print(f"Medians after the first: split {ours:.1f} s, plain {theirs:.1f} s, {theirs / ours:.1f} times as fast.")
