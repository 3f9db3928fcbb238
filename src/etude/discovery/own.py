"""Candidate 0: the observation and reward that the task came with, written as a program."""

import math
from typing import Any

from etude.discovery.arena import Arena, Probe
from etude.discovery.programs import MAX_OBSERVATION, OWN_REWARD, REWARD, Program, accessor, observation_of

PAYS_AS_GIVEN = f'def {REWARD}(state, action, next_state, {OWN_REWARD}):\n    return {{"own": {OWN_REWARD}}}\n'


def _leaves(space: Any, name: str) -> dict[str, Any]:
    """The leaves of an observation's space, by the names of the state's fields."""
    from gymnasium.spaces import Dict, Tuple

    if not isinstance(space, Dict | Tuple):
        return {name: space}
    parts = space.items() if isinstance(space, Dict) else enumerate(space)
    return {path: leaf for key, part in parts for path, leaf in _leaves(part, f"{name}.{key}").items()}


def own_features(arena: Arena, root: str = "state") -> list[str]:
    """Expressions for what programs may see of a Gymnasium task's observation. There are none if it is too large."""
    if arena.own_space is None:
        return []
    from gymnasium.spaces import Discrete

    sizes = {}
    for name, space in _leaves(arena.own_space, "observation").items():
        if name in arena.observable and isinstance(space, Discrete):
            sizes[f"{accessor(name, root)} == jnp.arange({space.start}, {space.start + space.n})"] = int(space.n)
        elif name in arena.observable:
            sizes[accessor(name, root)] = math.prod(arena.observable[name][1])
    return list(sizes) if sum(sizes.values()) <= MAX_OBSERVATION else []


def own_program(arena: Arena, probe: Probe) -> Program:
    """A task that has no usable pair of its own gets the raw state, and success alone."""
    if probe.own_rewards is None or not (features := own_features(arena)):
        return Program("", "sparse")
    return Program(f"{observation_of(features)}\n\n{PAYS_AS_GIVEN}", "joint")
