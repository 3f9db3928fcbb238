"""The winner of a search on go1. Model-written, by Claude, from the search's prompt alone."""

import jax.numpy as jnp

DT = 0.02
PUSH_PERIOD = 75
CLOCK_PERIOD = 12.5


def _rest():
    return jnp.array([0.0, 0.9, -1.8] * 4, dtype=jnp.float32)


def _norm(v):
    return jnp.sqrt(jnp.sum(v * v) + 1e-8)


def _rotation(q):
    """Trunk-to-world rotation matrix."""
    q = q / _norm(q)
    w, x, y, z = q[0], q[1], q[2], q[3]
    return jnp.array(
        [
            [1 - 2 * (y * y + z * z), 2 * (x * y - w * z), 2 * (x * z + w * y)],
            [2 * (x * y + w * z), 1 - 2 * (x * x + z * z), 2 * (y * z - w * x)],
            [2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y)],
        ]
    )


def _to_heading(v, rot):
    """World vectors (..., 3) in the level frame that turns with the trunk."""
    h = rot[:2, 0] / _norm(rot[:2, 0])
    c, s = h[0], h[1]
    return jnp.stack(
        [
            c * v[..., 0] + s * v[..., 1],
            -s * v[..., 0] + c * v[..., 1],
            v[..., 2],
        ],
        axis=-1,
    )


def _finite(x):
    return jnp.nan_to_num(x, nan=0.0, posinf=0.0, neginf=0.0).astype(jnp.float32)


def _clock(state):
    return 2.0 * jnp.pi * state.step.astype(jnp.float32) / CLOCK_PERIOD


def _outward_speed(state):
    p = state.position[:2]
    return jnp.sum(p * state.velocity[:2]) / (_norm(p) + 0.02)


def _displaced(state):
    """Near 1 when away from the origin and not sliding outward fast."""
    away = jnp.clip((_norm(state.position[:2]) - 0.035) / 0.075, 0.0, 1.0)
    settled = 0.5 - 0.5 * jnp.tanh((_outward_speed(state) - 0.7) / 0.4)
    return away * settled


def _drift_distance(state):
    """Distance from the origin, allowing for momentum."""
    p = state.position[:2] + 0.15 * state.velocity[:2]
    return jnp.sqrt(jnp.sum(p * p) + 0.04**2)


def get_observation(state):
    rot = _rotation(state.orientation)
    origin = _to_heading(-state.position, rot)[:2]
    dist = _norm(origin)
    vel = _to_heading(state.velocity, rot)
    feet = _to_heading(state.foot_positions - state.position, rot)
    foot_z = state.foot_positions[:, 2]

    bearing = origin / jnp.sqrt(dist**2 + 0.12**2)
    soft_vel = jnp.tanh(vel[:2] / 1.2)

    phase = (state.step % PUSH_PERIOD).astype(jnp.float32) / PUSH_PERIOD
    angle = 2.0 * jnp.pi * phase
    s, c = jnp.sin(_clock(state)), jnp.cos(_clock(state))
    displaced = _displaced(state)

    obs = jnp.concatenate(
        [
            # Where the origin is, at a coarse and a fine scale.
            origin / jnp.sqrt(1.0 + (dist / 0.8) ** 2),
            origin / (dist + 0.06),
            jnp.stack(
                [
                    jnp.tanh(dist / 0.4),
                    jnp.tanh(_drift_distance(state) / 0.5),
                    jnp.clip(_outward_speed(state), -2.0, 3.0),
                    state.position[2],
                ]
            ),
            # Trunk motion and attitude.
            jnp.clip(vel, -4.0, 4.0),
            jnp.tanh(vel[:2] / 0.5),
            rot[2, :],
            jnp.clip(state.angular_velocity, -10.0, 10.0),
            rot[:2, 0],
            # Joints.
            state.joint_angles - _rest(),
            jnp.clip(state.joint_velocities, -25.0, 25.0),
            state.joint_targets - _rest(),
            # Feet: mean placement, height and soft contact.
            jnp.mean(feet[:, :2], axis=0),
            jnp.clip(foot_z, -0.02, 0.15),
            0.5 - 0.5 * jnp.tanh((foot_z - 0.028) / 0.01),
            # Time within the push cycle.
            jnp.stack(
                [
                    jnp.sin(angle),
                    jnp.cos(angle),
                    jnp.sin(2.0 * angle),
                    jnp.cos(2.0 * angle),
                    phase,
                ]
            ),
            # A fast clock, crossed with displacement and velocity.
            jnp.stack([displaced * s, displaced * c]),
            bearing * s,
            bearing * c,
            soft_vel * s,
            soft_vel * c,
        ]
    )
    return _finite(obs)


def compute_reward(state, action, next_state):
    up = _rotation(next_state.orientation)[2, 2]
    height = next_state.position[2]
    before = _norm(state.position[:2])
    dist = _norm(next_state.position[:2])
    spin = next_state.angular_velocity
    fallen = (height < 0.12) | (up < 0.5)
    change = (next_state.joint_targets - state.joint_targets) / 0.5
    braking = (_drift_distance(state) - _drift_distance(next_state)) / DT

    # Diagonal pairs of feet should alternate while walking back.
    z = next_state.foot_positions[:, 2]
    diagonal = 0.5 * (z[0] + z[3] - z[1] - z[2])
    rhythm = 1.3 * jnp.tanh(diagonal / 0.035) * jnp.sin(_clock(next_state))

    terms = {
        "alive": jnp.where(fallen, -25.0, 1.3),
        "distance": -1.5 * jnp.minimum(dist, 1.0),
        "near_broad": 1.5 * jnp.exp(-dist / 0.5),
        "near_fine": 1.1 * jnp.exp(-jnp.sqrt(dist**2 + 0.015**2) / 0.12),
        "progress": 1.2 * jnp.clip((before - dist) / DT, -3.5, 2.0),
        "braking": 0.6 * jnp.clip(braking, -9.0, 9.0),
        "stepping": 0.5 * _displaced(state) * (rhythm - 0.4),
        "tilt": -3.0 * (1.0 - up) - 6.0 * jnp.clip(0.87 - up, 0.0, 0.4),
        "too_low": -1.0 * jnp.clip((0.18 - height) / 0.06, 0.0, 1.0) ** 2,
        "too_high": -5.0 * jnp.clip(height - 0.275, 0.0, 0.2),
        "spin": -0.008 * jnp.minimum(jnp.sum(spin * spin), 100.0),
        "bounce": -0.2 * jnp.minimum(next_state.velocity[2] ** 2, 3.0),
        "action_rate": -0.02 * jnp.sum(change * change),
        "action_size": -0.006 * jnp.sum(jnp.clip(action, -1.0, 1.0) ** 2),
    }
    return {name: _finite(value) for name, value in terms.items()}
