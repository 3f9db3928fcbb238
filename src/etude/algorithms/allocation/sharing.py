"""What finishing a rollout costs the engine, which runs the tokens that rollouts have in common only once."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from etude.algorithms.allocation.design import Forecast
from etude.models.packing import shared_length
from etude.types import Group, State

DECAY = 0.8
# A prompt has run forward before its group is chosen. Its backward pass, this share of its cost, is still to come.
BACKWARD_SHARE = 2 / 3
# No rollout is taken to be free, or a budget in generated tokens could not be met.
MIN_OWN_SHARE = 0.02


def tree_tokens(replies: Sequence[list[int]], prefix: int) -> tuple[int, int]:
    """Of the nodes past `prefix` in the replies' prefix tree: those that one reply has alone, and all of them."""
    ordered = sorted(replies)
    # In sorted order, a reply shares most with a neighbour.
    common = [prefix, *(max(prefix, shared_length(a, b)) for a, b in pairwise(ordered)), prefix]
    own = sum(max(0, len(reply) - max(common[place : place + 2])) for place, reply in enumerate(ordered))
    return own, sum(max(0, len(reply) - common[place]) for place, reply in enumerate(ordered))


class Sharing:
    """Follows how recent groups' generated tokens divide into rollouts' own nodes and shared ones."""

    def __init__(self) -> None:
        self._sums = [0.0, 0.0, 0.0]
        """Decayed sums of the rollouts' own nodes, of all nodes, and of generated tokens."""

    def observe(self, groups: Sequence[Group], prefix: int) -> None:
        sums = DECAY * np.array(self._sums)
        for group in groups:
            replies = [rollout.tokens for rollout in group.rollouts if rollout.weight]
            sums += *tree_tokens(replies, prefix), sum(max(0, len(reply) - prefix) for reply in replies)
        self._sums = sums.tolist()

    def applied(self, forecast: Forecast, groups: Sequence[Group]) -> Forecast:
        """The forecast, with its tokens divided as the recent ones were, and with each group's prompt."""
        own, nodes, generated = self._sums if self._sums[-1] else (1.0, 1.0, 1.0)
        prompts = [group.rollouts[0].prompt for group in groups]
        unshared = np.array([[len(prompt)] for prompt in prompts]) - shared_length(min(prompts), max(prompts))
        shared = (nodes - own) / generated * forecast.cost.sum(1, keepdims=True) + BACKWARD_SHARE * unshared
        return replace(forecast, own_share=max(MIN_OWN_SHARE, own / generated), shared=shared)

    def state(self) -> State:
        return {"sharing": self._sums}

    def restore(self, state: State) -> None:
        self._sums = state["sharing"]
