"""The winner of a search on grid-hard. Model-written, by Claude, from the search's prompt alone."""

import jax
import jax.numpy as jnp
import numpy as np

N = 13
MID = 6
MAX_DIST = 72
DIRS = np.array([[-1, 0], [0, 1], [1, 0], [0, -1]], dtype=np.int32)
# (forward, right) offsets; the first four are the side-sharing neighbours.
NEAR = np.array(
    [[1, 0], [0, 1], [-1, 0], [0, -1], [1, 1], [1, -1], [-1, 1], [-1, -1], [2, 0], [0, 2], [0, -2], [2, 1], [2, -1]],
    dtype=np.int32,
)


def _f(x):
    return jnp.asarray(x).astype(jnp.float32)


def _is(x, tile, colour):
    return (x[..., 0] == tile) & (x[..., 1] == colour)


def _beside(m):
    p = jnp.pad(m, 1)
    return p[:-2, 1:-1] | p[2:, 1:-1] | p[1:-1, :-2] | p[1:-1, 2:]


def _pocket(state):
    p = state.agent.pocket
    empty = p[0] == 0
    ball = _is(p, 3, 2) | _is(p, 5, 3)
    return empty, ball, ~empty & ~ball


def _scene(state):
    g = jnp.asarray(state.grid)
    t = g[..., 0]
    _, ball, _ = _pocket(state)
    source = _is(g, 5, 3) | _is(g, 3, 2)
    hexagon = _is(g, 11, 5)
    target = jnp.where(ball, hexagon, source)
    goal = jnp.where(ball, _beside(hexagon) & (t == 1), source)
    walk = (t == 1) | (t == 10)
    closed = t == 9
    return t, target, goal, walk, closed


def get_observation(state):
    t, target, goal, walk, closed = _scene(state)
    empty, ball, junk = _pocket(state)
    pos = jnp.asarray(state.agent.position)
    d = state.agent.direction
    dirs = jnp.asarray(DIRS)
    order = (d + jnp.arange(4)) % 4
    axes = dirs[order]  # ahead, right, behind, left
    sides = dirs[(order + 1) % 4]
    fwd, right = axes[0], axes[1]

    thing = ~walk & ~closed & (t != 2)
    clutter = thing & ~target

    # Nearby cells.
    near = jnp.asarray(NEAR)
    cells = jnp.clip(pos + near[:, :1] * fwd + near[:, 1:] * right, 0, N - 1)
    r, c = cells[:, 0], cells[:, 1]
    solid_near = (~walk & ~closed)[r, c]
    door_near = (closed | (t == 10))[r, c]
    goal_near = goal[r, c]
    ar, ac = r[0], c[0]

    # The current room (in a doorway, the room that is faced).
    in_door = (pos[0] == MID) | (pos[1] == MID)
    ref = jnp.where(in_door, pos + fwd, pos)
    room = (ref > MID).astype(jnp.int32)

    # The object of interest, relative to the agent.
    idx = jnp.argmax(target.reshape(-1).astype(jnp.int32))
    tpos = jnp.stack([idx // N, idx % N])
    room_diff = (tpos > MID).astype(jnp.int32) - room
    same = jnp.all(room_diff == 0)
    along = jnp.sum(axes * (tpos - pos), axis=1)
    beyond = jnp.sum(axes * room_diff, axis=1) > 0

    # The four doors: two in the horizontal wall, two in the vertical wall.
    is_door = (closed | (t == 10)).astype(jnp.int32)
    door_r = jnp.stack(
        [
            jnp.int32(MID),
            jnp.int32(MID),
            1 + jnp.argmax(is_door[1:MID, MID]),
            MID + 1 + jnp.argmax(is_door[MID + 1 : N - 1, MID]),
        ]
    )
    door_c = jnp.stack(
        [
            1 + jnp.argmax(is_door[MID, 1:MID]),
            MID + 1 + jnp.argmax(is_door[MID, MID + 1 : N - 1]),
            jnp.int32(MID),
            jnp.int32(MID),
        ]
    )
    doors = jnp.stack([door_r, door_c], axis=1)
    obstructed = _beside(clutter)[door_r, door_c]

    # One slot for each wall of the room: ahead, right, behind, left.
    has = _f(jnp.stack([room[0] == 1, room[1] == 0, room[0] == 0, room[1] == 1])[order])
    horizontal = order % 2 == 0
    own = jnp.where(horizontal, room[1], 2 + room[0])
    far = jnp.where(horizontal, 3 - room[0], 1 - room[1])
    offset = doors[own] - pos
    depth = jnp.sum(offset * axes, axis=1)
    lateral = jnp.sum(offset * sides, axis=1)
    door_to_target = jnp.sum(jnp.abs(doors[own] - tpos), axis=1)
    elsewhere = has * _f(~same)

    parts = [
        empty,
        ball,
        junk,
        in_door,
        same,
        jnp.all(room_diff != 0),
        solid_near,
        door_near[:6],
        goal_near[:11],
        walk[ar, ac],
        closed[ar, ac],
        clutter[ar, ac],
        target[ar, ac],
        goal_near[0] & ball,
        goal_near[0] & empty,
        along[:2],
        jnp.sum(jnp.abs(along[:2])),
        (along > 0) & same,
        _f(same) * jnp.clip(along[:2], -3, 3),
        same & (along[0] == 0),
        same & (along[1] == 0),
        beyond,
        elsewhere,
        elsewhere * depth,
        elsewhere * lateral,
        elsewhere * _f(lateral > 0),
        elsewhere * _f(lateral < 0),
        elsewhere * _f(lateral == 0),
        elsewhere * (door_to_target - 7),
        elsewhere * _f(obstructed[own]),
        elsewhere * _f(obstructed[far]),
    ]
    return jnp.concatenate([_f(p).reshape(-1) for p in parts])


# ---------------------------------------------------------------- reward only


def _bits(mask):
    weights = jnp.asarray(2 ** np.arange(N), dtype=jnp.int32)
    return jnp.sum(mask.astype(jnp.int32) * weights, axis=1).astype(jnp.int32)


def _ahead(m):
    # For each heading, the cells whose cell ahead is in m (rows as bit masks).
    return jnp.stack([jnp.roll(m[0], 1), m[1] >> 1, jnp.roll(m[2], -1), m[3] << 1])


def _distance(state):
    # Number of actions needed to face a goal cell, with turns and doors.
    _, _, goal, walk, closed = _scene(state)
    w, cl = _bits(walk), _bits(closed)
    free = w | cl
    start = _ahead(jnp.broadcast_to(_bits(goal), (4, N))) & free
    pos = state.agent.position
    d = state.agent.direction

    def body(_, carry):
        cur, prev, n = carry
        reached = (cur[d, pos[0]] >> pos[1]) & 1
        turn = jnp.roll(cur, 1, axis=0) | jnp.roll(cur, -1, axis=0)
        move = _ahead((cur & w) | (prev & cl))
        return (cur | turn | move) & free, cur, n + 1 - reached

    _, _, n = jax.lax.fori_loop(0, MAX_DIST, body, (start, jnp.zeros_like(start), jnp.int32(0)))
    return _f(n)


def compute_reward(state, action, next_state):
    e0, b0, j0 = _pocket(state)
    e1, b1, j1 = _pocket(next_state)
    g0, g1 = state.grid, next_state.grid

    success = (action == 4) & ~e0 & e1 & jnp.any(_is(g1, 3, 2) & _beside(_is(g1, 11, 5)))

    d0, d1 = _distance(state), _distance(next_state)
    comparable = (e0 == e1) & (d0 < MAX_DIST) & (d1 < MAX_DIST)
    progress = jnp.where(comparable, jnp.clip(d0 - d1, -3.0, 3.0), 0.0)

    picked = ~b0 & b1
    first = picked & jnp.any(_is(g0, 5, 3))
    dropped = b0 & ~b1 & ~success

    idle = (
        jnp.all(state.agent.position == next_state.agent.position)
        & (state.agent.direction == next_state.agent.direction)
        & jnp.all(g0 == g1)
    )
    shut = jnp.sum(g1[..., 0] == 9) > jnp.sum(g0[..., 0] == 9)

    return {
        "progress": _f(progress),
        "pick_up": 1.0 * _f(picked) + 3.0 * _f(first),
        "drop": -1.7 * _f(dropped),
        "junk": -1.3 * _f(~j0 & j1) + 1.0 * _f(j0 & ~j1) - 0.05 * _f(j1),
        "idle": -0.2 * _f(idle),
        "shut_door": -0.3 * _f(shut),
        "time": jnp.float32(-0.1),
        "success": 14.0 * _f(success),
    }
