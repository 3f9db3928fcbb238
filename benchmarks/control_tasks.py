"""Tasks for `etude discover task=benchmarks/control_tasks.py:NAME`."""

from dataclasses import replace
from typing import Any

import numpy as np

from etude.discovery import GymTask, JaxTask, bundled_task


def _tip_height(state: Any) -> Any:
    cos1, sin1, cos2, sin2 = state.observation[:4]
    return -cos1 - (cos1 * cos2 - sin1 * sin2)


acrobot = GymTask(
    env="Acrobot-v1",
    description="Swing a chain of two links, driven at its middle joint, until its tip is a link's length above the "
    "pivot. The observation is each joint's cosine and sine, then their velocities.",
    success=lambda state: _tip_height(state) > 1,
    max_steps=100,
)
reacher = GymTask(
    env="Reacher-v5",
    description="End with a two-joint arm's fingertip within 2 cm of a target. The observation is the joints' cosines "
    "and sines, the target, the joints' velocities, and the fingertip's offset from the target.",
    success=lambda state: np.linalg.norm(state.observation[8:10]) < 0.02,
    judge_at_end=True,
)

# The mutator was shaped without these three.
pendulum = GymTask(
    env="Pendulum-v1",
    description="Swing a weak pendulum up, and end with it upright and nearly still. The observation is its angle's "
    "cosine and sine, which are 1 and 0 when it is upright, and its angular velocity.",
    success=lambda state: state.observation[0] > 0.95 and abs(state.observation[2]) < 1,
    judge_at_end=True,
    max_steps=100,
)
double_pendulum = GymTask(
    env="InvertedDoublePendulum-v5",
    description="Balance two poles, one upon the other, on a cart for 100 steps. The observation is the cart's "
    "position, the joints' sines and cosines, the three velocities, and a force.",
    success=lambda state: state.step >= 100,
    max_steps=100,
)
hopper = GymTask(
    env="Hopper-v5",
    description="Take a one-legged robot 1.2 m forward, without a fall. The observation is its height, four angles, "
    "and then the velocities, of which the first is the forward one. `x` is how far it has come.",
    state=lambda env: {"x": env.unwrapped.data.qpos[0]},
    success=lambda state: state.x > 1.2,
    max_steps=150,
)


def go1_alone() -> JaxTask:
    return replace(bundled_task("go1"), conditions=())


def go1_at_the_shift() -> JaxTask:
    """An oracle: it trains on the shift, which a search never sees."""
    task = bundled_task("go1")
    return replace(task, conditions=[task.shifted] * 3)
