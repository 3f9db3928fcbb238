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
DECAY = 0.8
# A longer reply may move further, by the fourth root of its length over this.
SHORT_REPLY = 16
# The distance is multiplied by the replies' nats a token over the first number, from 1 up to the second.
CONFIDENT_NATS, MAX_MULTIPLIER = 0.5, 3.0


class Slopes(NamedTuple):
    """How fast the loss falls with the rate, along two directions."""

    gradient: float
    """The slope along the gradient alone, as Adam scales it."""
    step: float
    """The slope along the step that Adam will take, with its momentum."""


def advantage_mass(replies: Iterable[tuple[Sequence[int], int, float]]) -> float:
    """A batch's advantage mass, Σ |A|, from each rollout's tokens, trained length and signed weight in the loss.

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
        self._slope = self._mass = 0.0
        self._multiplier = MAX_MULTIPLIER

    def steer(self, mass: float, slopes: Slopes, surprisal: float = 0.0) -> float:
        """Set the rate for the coming step, and return the nats that it will move the rollouts.

        `mass` is the batch's advantage mass, and `surprisal` minus the mean log-probability of the batch's tokens.
        """
        if not (mass > 0 and slopes.gradient > 0):
            return 0.0
        # An unsure policy has far to go and little to lose. The multiplier never rises, since damage also
        # makes a policy unsure.
        self._multiplier = min(self._multiplier, max(1.0, surprisal / CONFIDENT_NATS))
        target = self.target * self._multiplier
        # A ratio of sums, so that a batch with next to nothing to teach cannot raise the rate.
        self._slope = DECAY * self._slope + slopes.gradient
        self._mass = DECAY * self._mass + mass
        self.rate = target * self._mass / self._slope
        if slopes.step > 0:
            self.rate = min(self.rate, STEP_SHARE * target * mass / slopes.step)
        return self.rate * slopes.step / mass

    def state(self) -> State:
        return {"steering": [self.target, self.rate, self._slope, self._mass], "step_multiplier": self._multiplier}

    def restore(self, state: State) -> None:
        self.target, self.rate, self._slope, self._mass = state["steering"]
        self._multiplier = state["step_multiplier"]
