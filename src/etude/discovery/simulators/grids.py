"""The paper's three tasks on XLand-MiniGrid.

Its layouts, actions and rules are called directly: its own `step` works out all of its 27 kinds of rule and goal.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from xminigrid.core.actions import take_action
from xminigrid.core.constants import NUM_ACTIONS, Colors, Tiles
from xminigrid.core.rules import AgentHoldRule, TileNearRule
from xminigrid.envs.xland import XLandMiniGrid
from xminigrid.rendering.rgb_render import render

from etude.discovery.tasks import JaxTask

Thing = tuple[int, int]

BLUE_PYRAMID, YELLOW_PYRAMID = (Tiles.PYRAMID, Colors.BLUE), (Tiles.PYRAMID, Colors.YELLOW)
GREEN_SQUARE, ORANGE_SQUARE = (Tiles.SQUARE, Colors.GREEN), (Tiles.SQUARE, Colors.ORANGE)
GREEN_BALL, PURPLE_BALL, RED_KEY = (Tiles.BALL, Colors.GREEN), (Tiles.BALL, Colors.PURPLE), (Tiles.KEY, Colors.RED)
YELLOW_HEX, WHITE_STAR = (Tiles.HEX, Colors.YELLOW), (Tiles.STAR, Colors.WHITE)
# The shifted tasks have these lying about too.
CLUTTER = ((Tiles.STAR, Colors.PINK), (Tiles.KEY, Colors.BROWN), (Tiles.HEX, Colors.WHITE))

LEGEND = """\
A cell of the grid, and the agent's pocket, is (tile, colour). Positions are (row, column).
Tiles: 0 nothing (an empty pocket), 1 floor, 2 wall, 3 ball, 4 square, 5 pyramid, 7 key, 9 closed door, 10 open door, \
11 hex, 12 star. The agent can walk only on floor and open doors, and is not drawn in the grid.
Colours: 1 red, 2 green, 3 blue, 4 purple, 5 yellow, 6 grey, 7 black, 8 orange, 9 white, 10 brown, 11 pink.
Directions: 0 up, 1 right, 2 down, 3 left.
Actions: 0 forward, 1 turn right, 2 turn left, 3 pick up the thing ahead, 4 put down on the floor ahead, \
5 open or close the door ahead. A thing that is held is not in the grid."""


@dataclass(frozen=True)
class Level:
    sentence: str
    side: int
    layout: str
    max_steps: int
    things: tuple[Thing, ...]
    wanted: tuple[Thing, ...]
    """One thing to hold, or two to bring together."""
    transforms: bool = False


LEVELS = {
    "grid-easy": Level("In one room, pick up the blue pyramid.", 9, "R1", 80, (BLUE_PYRAMID, RED_KEY), (BLUE_PYRAMID,)),
    "grid-medium": Level(
        "In one room, put the yellow pyramid and the green square in cells that share a side, by putting one down.",
        *(9, "R1", 80),
        things=(YELLOW_PYRAMID, GREEN_SQUARE),
        wanted=(YELLOW_PYRAMID, GREEN_SQUARE),
    ),
    "grid-hard": Level(
        "In four rooms with closed doors, put the green ball and the yellow hex in cells that share a side, by "
        "putting one down. The blue pyramid turns into the green ball when it is picked up. The purple ball and the "
        "orange square turn into a star if one is put down beside the other, which is of no use.",
        *(13, "R4", 400),
        things=(BLUE_PYRAMID, YELLOW_HEX, PURPLE_BALL, ORANGE_SQUARE),
        wanted=(GREEN_BALL, YELLOW_HEX),
        transforms=True,
    ),
}


def _tiles(*things: Thing) -> Any:
    return jnp.array(things, jnp.uint8)


def _reset(level: Level, clutter: tuple[Thing, ...], key: Any) -> dict[str, Any]:
    env = XLandMiniGrid()
    params = env.default_params(height=level.side, width=level.side, grid_type=level.layout)
    params = params.replace(ruleset=params.ruleset.replace(init_tiles=_tiles(*level.things, *clutter)))
    state = env.reset(params, key).state
    return {"grid": state.grid, "agent": state.agent, "step": jnp.int32(0), "success": jnp.bool_(False)}


def _step(level: Level, state: dict[str, Any], action: Any) -> dict[str, Any]:
    grid, agent, changed = take_action(state["grid"], state["agent"], action)
    if level.transforms:
        decoy = TileNearRule(*_tiles(PURPLE_BALL, ORANGE_SQUARE, WHITE_STAR))
        for rule in (AgentHoldRule(*_tiles(BLUE_PYRAMID, GREEN_BALL)), decoy):
            grid, agent = rule(grid, agent, action, changed)
    wanted = _tiles(*level.wanted)
    if len(wanted) == 1:
        success = (agent.pocket == wanted[0]).all()
    else:
        # Things that begin side by side do not count until one has been put down.
        put_down = (state["agent"].pocket[0] != Tiles.EMPTY) & (agent.pocket[0] == Tiles.EMPTY)
        here = grid[changed[0], changed[1]]
        around = grid[tuple((changed + jnp.array([[-1, 0], [0, 1], [1, 0], [0, -1]])).T)]
        pairs = [(here == one).all() & (around == other).all(1).any() for one, other in (wanted, wanted[::-1])]
        success = put_down & (pairs[0] | pairs[1])
    return {"grid": grid, "agent": agent, "step": state["step"] + 1, "success": success}


def grid_task(name: str, clutter: tuple[Thing, ...] = ()) -> JaxTask:
    level = LEVELS[name]
    return JaxTask(
        description=f"{level.sentence}\n{LEGEND}",
        reset=partial(_reset, level, clutter),
        step=partial(_step, level),
        success=lambda state: state["success"],
        actions=NUM_ACTIONS,
        max_steps=level.max_steps,
        shifted=None if clutter else grid_task(name, CLUTTER),
        draw=lambda state: render(np.asarray(state.grid), state.agent, 1, 20),
    )
