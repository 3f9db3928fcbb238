"""A task that PPO learns in a moment: walk along a line to a goal."""

import jax
import jax.numpy as jnp

from etude.discovery import JaxTask

QUICK = {"ppo.steps": 4096, "ppo.short_steps": 2048, "ppo.envs": 16, "search.episodes": 64}
QUICK |= {"search.seeds": 2, "search.final_seeds": 2, "search.workers": 1}
GOOD = """import jax.numpy as jnp

def get_observation(state):
    return jnp.stack([state.goal - state.walker.place])

def gap(state):
    return jnp.abs(state.goal - state.walker.place)

def compute_reward(state, action, next_state):
    return {"nearer": gap(state) - gap(next_state), "time": -0.1}
"""
BLIND = GOOD.replace("state.goal - state.walker.place])", "0.0 * state.goal])").replace(
    "gap(state) - gap(next_state)", "9.0"
)


def reset(key):
    goal = jax.random.choice(key, jnp.array([2, 3, 17, 18], jnp.uint8))
    return {"walker": {"place": jnp.uint8(10)}, "goal": goal, "reward": 0.0, "is_success": False, "key": key}


def step(state, action):
    place = (state["walker"]["place"] + 2 * action - 1).clip(0, 20)
    return state | {"walker": {"place": place}, "is_success": place == state["goal"]}


def line(**changes):
    usual = {"description": "Reach the goal.", "reset": reset, "step": step, "actions": 2, "max_steps": 12}
    return JaxTask(**usual | {"success": lambda state: state["is_success"]} | changes)


task = line(shifted=line(step=lambda state, action: step(state, 1 - action)))
