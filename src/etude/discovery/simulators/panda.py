"""A Franka Panda arm follows a moving target. Its lengths, masses, limits and gains are MuJoCo Menagerie's."""

from typing import Any

import numpy as np

from etude.discovery.simulators.robots import CONTROL_SECONDS, Robot

# For each link: its offset, its quarter turns about x, its mass, centre of mass and inertia, and its joint's
# range, stiffness and greatest torque.
LINKS = (
    ("0 0 0.333", 0, 4.971, "0.004 0.002 -0.048", "0.7034 0.7066 0.0091", (-2.897, 2.897), 4500, 87),
    ("0 0 0", -1, 0.647, "-0.003 -0.029 0.003", "0.0080 0.0281 0.0260", (-1.763, 1.763), 4500, 87),
    ("0 -0.316 0", 1, 3.229, "0.028 0.039 -0.067", "0.0372 0.0362 0.0108", (-2.897, 2.897), 3500, 87),
    ("0.0825 0 0", 1, 3.588, "-0.053 0.104 0.027", "0.0259 0.0196 0.0283", (-3.072, -0.070), 3500, 87),
    ("-0.0825 0.384 0", -1, 1.226, "-0.012 0.041 -0.038", "0.0355 0.0295 0.0086", (-2.897, 2.897), 2000, 12),
    ("0 0 0", 1, 1.667, "0.060 -0.014 -0.011", "0.0020 0.0044 0.0054", (-0.018, 3.753), 2000, 12),
    ("0.088 0 0", 1, 0.736, "0.011 -0.004 0.062", "0.0125 0.0100 0.0048", (-2.897, 2.897), 2000, 12),
)
LOWEST, HIGHEST = np.array([link[5] for link in LINKS]).T
CENTRE, AMPLITUDES = np.array([0.45, 0, 0.18]), np.array([0.10, 0.10, 0.07])
SLOWEST, FASTEST = 0.35 * np.array([[1, 1, 0.8], [3, 3, 2]])


def _xml() -> str:
    # The last body's origin is between the fingertips.
    bodies = '<body pos="0 0 0.21"><inertial pos="0 0 -0.073" mass="0.76" diaginertia="0.001 0.0025 0.0017"/></body>'
    motors = ""
    for index, (offset, turns, mass, centre, inertia, _, stiffness, torque) in reversed(list(enumerate(LINKS))):
        bodies = (
            f'<body pos="{offset}" euler="{90 * turns} 0 0"><joint name="j{index}" armature="0.1" damping="1"/>'
            f'<inertial pos="{centre}" mass="{mass}" diaginertia="{inertia}"/>{bodies}</body>'
        )
        motor = f'<position joint="j{index}" kp="{stiffness}" kv="{stiffness / 10}" forcerange="{-torque} {torque}"/>'
        motors = motor + motors
    # Nothing collides, and the joints' ranges are kept by their targets.
    options = '<option timestep="0.005" integrator="implicitfast"><flag constraint="disable"/></option>'
    return f"<mujoco>{options}<worldbody>{bodies}</worldbody><actuator>{motors}</actuator></mujoco>"


class Panda(Robot):
    """The arm's task. `severity` scales the target's speed."""

    description = (
        "A 7-joint Panda arm must keep its gripper on a target that moves along a smooth curve. An episode succeeds "
        "if the gripper's mean distance from the target, over all its steps, is under 2 cm. A step is 0.02 s, and "
        "adds 0.04 × the action to the joints' position targets. Units are metres, radians and seconds."
    )
    xml = _xml()
    home = (0, 0.3, 0, -1.571, 0, 2.0, -0.785)
    draws = 6
    tolerance = 0.02
    window = (-0.15, -0.05, 1.0)

    def drive(self, xp: Any, data: Any, luck: Any, step: Any, action: Any) -> tuple[Any, Any]:
        return xp.clip(data.ctrl + 0.04 * action, LOWEST, HIGHEST), xp.zeros(3)

    def view(self, xp: Any, data: Any, luck: Any, step: Any) -> dict[str, Any]:
        rates = self.severity * (SLOWEST + (FASTEST - SLOWEST) * luck[..., :3])
        angles = rates * CONTROL_SECONDS * step[..., None] + 2 * np.pi * luck[..., 3:]
        return {
            "joint_angles": data.qpos,
            "joint_velocities": data.qvel,
            "joint_targets": data.ctrl,
            "gripper_position": data.xpos[..., -1, :],
            "target_position": CENTRE + AMPLITUDES * xp.sin(angles),
            "target_velocity": AMPLITUDES * rates * xp.cos(angles),
        }

    def error(self, xp: Any, view: dict[str, Any]) -> tuple[Any, Any]:
        error = xp.linalg.norm(view["gripper_position"] - view["target_position"], axis=-1)
        return error, xp.isnan(error)
