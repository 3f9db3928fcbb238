"""An interface for control_tasks.py:reacher. Model-written, and not by a search."""

import jax.numpy as jnp


def get_observation(state):
    return state.observation


def compute_reward(state, action, next_state):
    distance = jnp.linalg.norm(next_state.observation[8:10])
    return {"near": jnp.exp(-distance / 0.03) - 5 * distance, "effort": -0.1 * jnp.sum(action**2)}
