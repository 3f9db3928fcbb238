"""An interface for control_tasks.py:pusher. Model-written, and not by a search."""

import jax.numpy as jnp


def distances(state):
    tip, cylinder, goal = state.observation[14:17], state.observation[17:20], state.observation[20:23]
    return jnp.linalg.norm(cylinder - tip), jnp.linalg.norm((goal - cylinder)[:2])


def get_observation(state):
    tip, cylinder, goal = state.observation[14:17], state.observation[17:20], state.observation[20:23]
    return jnp.concatenate([state.observation[:14], cylinder - tip, (goal - cylinder)[:2]])


def compute_reward(state, action, next_state):
    (_, before), (reach, after) = distances(state), distances(next_state)
    return {
        "reach": -reach,
        "near": jnp.exp(-after / 0.05) - after,
        "progress": 20 * (before - after),
        "effort": -0.01 * jnp.sum(action**2),
    }
