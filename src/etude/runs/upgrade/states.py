"""The states in an earlier run's checkpoint, in today's form."""

import math
from collections.abc import Mapping

from etude.config import Settings
from etude.types import Row, State, state_under
from etude.utils.console import note

# The earlier names of a learner's entries, and of an allocator's.
LEARNER_KEYS = {"boldness": "step_multiplier"}
ALLOCATOR_KEYS = {"boldness": "spread", "lessons": "fits"}


def upgraded_states(manifest: Row, states: dict[str, State], fresh: Mapping[str, State]) -> dict[str, State]:
    """A checkpoint's states. What an earlier one lacks comes from `fresh`, the parts' states at step 0."""
    if "upgraded" not in manifest or states["tally"]["step"] > manifest["upgraded"].get("step", math.inf):
        return states
    states = {name: _upgraded_state(name, state, manifest["settings"]) for name, state in states.items()}
    if manifest["upgraded"].get("has_other_bank"):  # A curriculum knows problems by their places in the bank.
        note("Etude now takes other rows from this run's data than it began with, so its curriculum starts afresh.")
        del states["curriculum"]
    parts = [name for name in fresh if not name.startswith("callback.")]
    return states | {name: fresh[name] | states.get(name, {}) for name in parts}


def _upgraded_state(name: str, state: State, settings: Settings) -> State:
    kind, use = name.partition(".")[0], settings["curriculum.use"]
    if kind == "learner" and "steering" in state:
        return {"step_multiplier": 1.0} | _renamed(state, LEARNER_KEYS)
    if kind == "allocator":
        state = {"lottery.draws": state.get("steps", 0)} | state
    if kind == "allocator" and "lessons" in state:
        rollouts = state["steps"] * settings["rollout.problems"] * settings["rollout.group"]
        return {"credit": 0.0, "rollouts": rollouts} | _renamed(state, ALLOCATOR_KEYS)
    return _upgraded_chooser(state, use) if kind == "curriculum" and use in ("guided", "pcl") else state


def _renamed(state: State, names: Mapping[str, str]) -> State:
    return {names.get(key, key): value for key, value in state.items()}


def _upgraded_chooser(state: State, use: str) -> State:
    """PCL's network becomes its model of success. `guided`'s predicted something else, so it starts afresh."""
    if "drawn" in state:  # Each weighted source has a curriculum.
        sources = {name: _upgraded_chooser(state_under(state, name), use) for name in state["drawn"]}
        return state | {f"{name}/{key}": value for name, own in sources.items() for key, value in own.items()}
    if use == "pcl":
        return {f"prior/{key}": value for key, value in state.items()} | state
    return {f"control/{key}": state[key] for key in ("passes", "position") if key in state} | state
