"""The states in an earlier run's checkpoint, in today's form."""

import math
from collections.abc import Mapping

from etude.config import Settings
from etude.types import Row, State
from etude.utils.console import note

COUNTERS = ("steps", "draws", "drawn", "passes", "position")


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
    kind = name.partition(".")[0]
    if kind == "learner" and "steering" in state:
        return {"boldness": 1.0} | state
    if kind == "allocator" and "lottery.draws" not in state:
        state = state | {"lottery.draws": state.get("steps", 0)}
    if kind == "allocator" and "lessons" in state:
        rollouts = state["steps"] * settings["rollout.problems"] * settings["rollout.group"]
        return {"credit": 0.0, "rollouts": rollouts} | state
    is_guided = kind == "curriculum" and settings["curriculum.use"] == "guided"
    if is_guided and not any(key.endswith("sums") for key in state):  # Its network predicted the mean reward.
        return {key: value for key, value in state.items() if key.rpartition("/")[2] in COUNTERS}
    return state
