"""A Unitree Go1 holds its ground under pushes. Its lengths, masses and limits are MuJoCo Menagerie's.

The model has no meshes, its inertias are diagonal, and only its feet collide.
"""

from typing import Any

import numpy as np

from etude.discovery.simulators.robots import MAX_STEPS, Robot

PUSH_EVERY, PUSH_STEPS = 75, 5
PUSHES = MAX_STEPS // PUSH_EVERY + 1
LEG_AT_REST = (0, 0.9, -1.8)
# It has fallen if its trunk is lower than this, or tilted by more than 60 degrees.
LOWEST_TRUNK = 0.12


def _leg(name: str, front: int, left: int) -> str:
    return f"""
    <body pos="{0.1881 * front} {0.04675 * left} 0">
      <joint name="{name}0" axis="1 0 0" range="-0.863 0.863"/>
      <inertial pos="{-0.005 * front} {-0.008 * left} 0" mass="0.68" diaginertia="0.00040 0.00073 0.00047"/>
      <body pos="0 {0.08 * left} 0">
        <joint name="{name}1" range="-0.686 4.501"/>
        <inertial pos="-0.003 {-0.019 * left} -0.031" mass="1.009" diaginertia="0.0046 0.0048 0.0007"/>
        <body pos="0 0 -0.213">
          <joint name="{name}2" range="-2.818 -0.888"/>
          <inertial pos="0.004 0 -0.146" mass="0.196" diaginertia="0.0015 0.0015 0.00004"/>
          <body pos="0 0 -0.213"><geom size="0.023" mass="0" conaffinity="0"/></body>
        </body>
      </body>
    </body>"""


def _xml() -> str:
    legs = {"FR": (1, -1), "FL": (1, 1), "RR": (-1, -1), "RL": (-1, 1)}
    motors = "".join(
        f'<position joint="{name}{joint}" kp="35" forcerange="{-torque} {torque}"/>'
        for name in legs
        for joint, torque in enumerate((23.7, 23.7, 35.55))
    )
    return f"""
    <mujoco>
      <compiler angle="radian"/>
      <option timestep="0.005" integrator="implicitfast" iterations="4" ls_iterations="8"/>
      <default><joint axis="0 1 0" damping="0.5" armature="0.01"/><geom friction="0.8"/></default>
      <worldbody>
        <geom type="plane" size="0 0 1"/>
        <body>
          <freejoint/>
          <inertial pos="0.022 0.002 0" mass="5.204" diaginertia="0.0168 0.0630 0.0717"/>
          {"".join(_leg(name, *side) for name, side in legs.items())}
        </body>
      </worldbody>
      <actuator>{motors}</actuator>
    </mujoco>"""


class Go1(Robot):
    """The quadruped's task. `severity` scales the pushes."""

    description = (
        "A four-legged Go1 robot stands at the origin, and every 1.5 s is pushed horizontally with 150 to 400 N for "
        "0.1 s. An episode succeeds if it never falls (trunk under 0.12 m, or tilted over 60 degrees, which ends the "
        "episode) and its mean horizontal distance from the origin is under 10 cm. A step is 0.02 s. The action sets "
        "the 12 joints' targets to their rest angles + 0.5 × the action; each leg has a side, a hip and a knee joint, "
        "which rest at 0, 0.9 and -1.8. The orientation is a quaternion (w, x, y, z). The angular velocity is in the "
        "trunk's frame, and all else in the world's, with z up. Units are metres, radians and seconds."
    )
    xml = _xml()
    home = (0, 0, 0.285, 1, 0, 0, 0, *LEG_AT_REST * 4)
    draws = 2 * PUSHES
    tolerance = 0.10
    window = (-0.8, -0.5, 1.6)

    def drive(self, xp: Any, data: Any, luck: Any, step: Any, action: Any) -> tuple[Any, Any]:
        now = xp.arange(PUSHES) == (step // PUSH_EVERY)[..., None]
        strength, turn = ((now * draws).sum(-1) for draws in (luck[..., :PUSHES], luck[..., PUSHES:]))
        newtons = self.severity * (150 + 250 * strength) * ((step >= PUSH_EVERY) & (step % PUSH_EVERY < PUSH_STEPS))
        direction = xp.stack([xp.cos(2 * np.pi * turn), xp.sin(2 * np.pi * turn), 0 * turn], -1)
        return self.rest + 0.5 * action, newtons[..., None] * direction

    def view(self, xp: Any, data: Any, luck: Any, step: Any) -> dict[str, Any]:
        return {
            "position": data.qpos[..., :3],
            "orientation": data.qpos[..., 3:7],
            "velocity": data.qvel[..., :3],
            "angular_velocity": data.qvel[..., 3:6],
            "joint_angles": data.qpos[..., 7:],
            "joint_velocities": data.qvel[..., 6:],
            "joint_targets": data.ctrl,
            "foot_positions": data.xpos[..., 5::4, :],
        }

    def error(self, xp: Any, view: dict[str, Any]) -> tuple[Any, Any]:
        position, orientation = view["position"], view["orientation"]
        uprightness = 1 - 2 * (orientation[..., 1] ** 2 + orientation[..., 2] ** 2)
        return xp.linalg.norm(position[..., :2], axis=-1), (position[..., 2] < LOWEST_TRUNK) | (uprightness < 0.5)
