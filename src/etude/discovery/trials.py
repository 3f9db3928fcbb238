"""A program trains on seeds that the search did not use, and is measured there."""

from dataclasses import dataclass

import numpy as np

from etude.discovery.arena import Arena
from etude.discovery.assessment import Assessor
from etude.discovery.episodes import Acting, play
from etude.discovery.interface import Interface
from etude.discovery.policy import Policies
from etude.discovery.programs import Program, Rejected
from etude.discovery.rates import rate_interval
from etude.discovery.simulators.worlds import Array, Fields
from etude.discovery.training import train
from etude.runs.comparison import estimate
from etude.types import Row
from etude.utils.console import note
from etude.utils.seeds import derive_seed


@dataclass(frozen=True)
class Trial:
    """A program's training on fresh seeds."""

    program: Program
    figures: Row
    policy: dict[str, Array]
    episode: list[Fields]


def fresh_trial(assessor: Assessor, shifted: Arena | None, program: Program, name: str) -> Trial | None:
    """The program's trial, or None if it fails there."""
    note(f"Training {name} on fresh seeds.")
    try:
        with assessor.validated(program) as interface:
            return _on_fresh_seeds(assessor, shifted, program, interface)
    except Rejected as rejection:
        note(f"It failed there: {rejection}")
        return None


def _on_fresh_seeds(assessor: Assessor, shifted: Arena | None, program: Program, interface: Interface) -> Trial:
    arena, ppo, search = assessor.arena, assessor.config.ppo, assessor.config.search
    seed = derive_seed(assessor.config.seed, "fresh")
    policies, curves = train(arena, interface, ppo, ppo.steps, search.final_seeds, seed)

    def evaluated(where: Arena) -> Row:
        actor = Acting(where, interface, policies, seed)
        figures = play(where, actor, search.final_seeds, ppo.envs, search.episodes, derive_seed(seed)).summary()
        rates = figures["by_seed"]
        return figures | {"margin": estimate(rates)["margin"], "interval": rate_interval(rates, search.episodes)}

    figures: Row = evaluated(arena.alone()) | {"shifted": evaluated(shifted) if shifted else None}
    figures["conditions"] = evaluated(arena) if arena.task.conditions else None
    # Chosen by its training, so that its own figure above is not one that it was selected on.
    chosen = int((curves.successes[-2:].sum(0) / np.maximum(1, curves.episodes[-2:].sum(0))).argmax())
    figures |= {"policy_success": figures["by_seed"][chosen], "observation_size": interface.size}
    episode = _episode(arena.alone(), interface, policies, chosen, ppo.envs)
    return Trial(program, figures, policies.arrays(chosen), episode)


def _episode(arena: Arena, interface: Interface, policies: Policies, chosen: int, envs: int) -> list[Fields]:
    """The states of the first episode that the chosen policy plays, whether it succeeds or not."""
    actor, worlds, index = Acting(arena, interface, policies, 0), arena.open(policies.seeds * envs, 0), chosen * envs
    first = worlds.reset()
    states, actions = [{name: values[index].copy() for name, values in first.items()}], actor(None, None, first)
    while True:
        step = worlds.step(actions)
        states.append({name: values[index].copy() for name, values in step.after.items()})
        if step.ended[index]:
            return states
        actions = actor(actions, step, step.current)
