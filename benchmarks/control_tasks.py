"""Gymnasium tasks for `etude discover task=benchmarks/control_tasks.py:NAME`."""

from typing import Any

import numpy as np

from etude.discovery import GymTask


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
