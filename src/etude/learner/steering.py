"""`optim.lr=auto`: the rate at which an update moves the policy a set distance.

To first order, a step d changes a rollout's log-probability by d·∇log π. The loss's gradient g is those gradients'
sum, weighted by advantage, so g·d over the weights' total is how far the step moves a typical trained rollout in the
direction of its advantage. That needs no forward pass, is known before the step, and is not drowned by bf16's rounding.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from etude.types import State

# Nats that a batch moves its own rollouts, over all the steps that Adam's momentum spreads it on.
TARGET = 1.5
# The share of TARGET that one step may take. It binds in the first steps, and when gradients keep agreeing.
STEP_SHARE = 0.3
# The decay, at each step, of the running sums that set the rate.
RECALL = 0.8
# A longer reply may move further, by the fourth root of its length over this.
SHORT_REPLY = 16
# While the policy's replies cost more nats a token than this, it moves further in proportion, up to MAX_BOLDNESS times.
SURE, MAX_BOLDNESS = 0.5, 3.0


class Slopes(NamedTuple):
    """How fast the loss falls with the rate, along two directions."""

    gradient: float
    """The slope along the gradient alone, as Adam scales it."""
    step: float
    """The slope along the step that Adam will take, with its momentum."""


def pull(replies: Iterable[tuple[Sequence[int], int, float]]) -> float:
    """The total weight of rollouts in the loss, from each one's tokens, trained length and signed weight.

    Equal rollouts with opposite advantages, as a noisy reward gives them, cancel here as they do in the gradient.
    """
    net: dict[tuple[int, ...], float] = {}
    for tokens, length, weight in replies:
        key = tuple(tokens)
        net[key] = net.get(key, 0.0) + weight * max(1.0, length / SHORT_REPLY) ** 0.25
    return sum(map(abs, net.values()))


class SteeredRate:
    def __init__(self, target: float = TARGET) -> None:
        self.target = target
        self.rate = 0.0
        self._slope = self._pull = 0.0
        self._boldness = MAX_BOLDNESS

    def steer(self, pull: float, slopes: Slopes, surprisal: float = 0.0) -> float:
        """Set the rate for the coming step, and return the nats that it will move the rollouts.

        `surprisal` is minus the mean log-probability of the batch's tokens.
        """
        if not (pull > 0 and slopes.gradient > 0):
            return 0.0
        # An unsure policy has far to go and little to lose. It never rises again, as damage also makes a policy unsure.
        self._boldness = min(self._boldness, max(1.0, surprisal / SURE))
        target = self.target * self._boldness
        # A ratio of sums, so that a batch with next to nothing to teach cannot raise the rate.
        self._slope = RECALL * self._slope + slopes.gradient
        self._pull = RECALL * self._pull + pull
        self.rate = target * self._pull / self._slope
        if slopes.step > 0:
            self.rate = min(self.rate, STEP_SHARE * target * pull / slopes.step)
        return self.rate * slopes.step / pull

    def state(self) -> State:
        return {"steering": [self.target, self.rate, self._slope, self._pull], "boldness": self._boldness}

    def restore(self, state: State) -> None:
        self.target, self.rate, self._slope, self._pull = state["steering"]
        self._boldness = state["boldness"]
