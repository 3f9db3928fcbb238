"""Inclusion sampling: from an allocator's probabilities to the rollouts that are finished, and their weights."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from etude.algorithms.allocation.design import Design
from etude.errors import EtudeError
from etude.protocols import Allocator
from etude.types import Group, State
from etude.utils import plugins
from etude.utils.seeds import derive_seed


def design_of(allocator: Allocator, groups: Sequence[Group]) -> Design | None:
    """The allocator's probabilities for these groups, checked, or None if it finishes everything."""
    given: Any = allocator.probabilities(groups)
    if given is None or isinstance(given, Design):
        return given
    shape, source = (len(groups), len(groups[0].rollouts)), plugins.place_of(allocator, "probabilities")
    try:
        chances = np.asarray(given, dtype=float)
    except (TypeError, ValueError, RuntimeError):
        chances = np.empty(0)
    if chances.shape not in (shape, shape[:1]):
        raise EtudeError(
            f"{source} returned {given!r:.80}. It must give a number for each of the {shape[0]} groups, or a list of "
            f"{shape[1]} for each."
        )
    # Zero takes a rollout out of its group, which is fair only while nothing is known of it.
    allowed = (chances > 0) | ((chances == 0) & (chances.ndim == 2) & (not allocator.prefix))
    if not (valid := allowed & (chances <= 1)).all():
        raise EtudeError(
            f"{source} returned {chances[~valid][0]:g}. A probability must be at most 1, and above 0, since no weight "
            "can make up for a rollout that is never finished. Only a list, before any prefix, may hold 0."
        )
    if chances.ndim == 2 and ((chances > 0).sum(1) < 2).any():
        raise EtudeError(f"{source} gave a chance to fewer than 2 rollouts of a group, so none could be compared.")
    return Design(chances[:, None], np.ones(shape)) if chances.ndim == 1 else Design(np.ones((shape[0], 1)), chances)


class InclusionSampler:
    """An allocator, and the seeded draws that are made from its probabilities."""

    def __init__(self, allocator: Allocator, seed: int) -> None:
        self.allocator = allocator
        self._seed = seed
        self._draws = 0

    @property
    def chooses(self) -> bool:
        """Whether the allocator may leave a rollout unfinished."""
        return plugins.overrides(self.allocator, Allocator, "probabilities")

    def draw(self, groups: Sequence[Group]) -> None:
        """Draw the rollouts to finish, and set the inclusion weights, before any reward is known."""
        design = design_of(self.allocator, groups)
        rng = np.random.default_rng(derive_seed(self._seed, "allocation", self._draws))
        self._draws += 1
        if design is None:
            return
        [kept], [finished] = design.draw(design.cost, rng, times=1)
        sizes = (design.finish > 0).sum(1)
        for row, group in enumerate(groups):
            # Each problem counts alike in the loss, whatever the size of its group.
            group.weight = float(kept[row, 0] / design.keep[row, 0] * (sizes.mean() / sizes[row]))
            for rollout, chance, is_in in zip(group.rollouts, design.finish[row].tolist(), finished[row], strict=True):
                rollout.weight, rollout.probability = 1 / chance if is_in else 0.0, float(design.keep[row, 0] * chance)
            group.rollouts = [rollout for rollout in group.rollouts if rollout.probability]

    def state(self) -> State:
        return self.allocator.state() | {"lottery.draws": self._draws}

    def restore(self, state: State) -> None:
        self._draws = state["lottery.draws"]
        self.allocator.restore({key: value for key, value in state.items() if key != "lottery.draws"})
