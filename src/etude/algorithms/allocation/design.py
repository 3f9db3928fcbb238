"""The convex problem: which probabilities of finishing make the gradient least noisy for the tokens.

A group is kept with probability q, and each of its rollouts finished with probability π. If rollouts' gradients are
orthogonal, with squared norms n, and their rewards have means m and variances v, the gradient's second moment is

    V = Σ_groups (1/q) Σ_i n_i [ Σ_{j≠i} d_ij / (π_i π_j) + b_i / π_i ]
    d_ij = (m_i - m_j)² + v_i + v_j
    b_i  = Σ_{j≠k, both ≠ i} [ v_i + (m_i - m_j)(m_i - m_k) ]

The engine runs a token once however many rollouts share it, so a step's work is W = Σ q (shared + Σ π own). A design
minimises V + price · W, with q π ≥ a floor, which is convex in log q and log π. A damped fixed point solves that, and
bisection finds the price at which the generated tokens meet the budget. Arrays are [groups, size].
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]

# The price of a token is searched for within a factor of e^PRICE_RANGE of the average price.
PRICE_RANGE = 16.0
BISECTIONS = 14
MAX_SWEEPS = 100
DAMPING = 0.8
TOLERANCE = 2e-3
# A budget of "auto" takes a step to cost as much again as finishing everything, for the prompts and the update.
OVERHEAD = 1.0


@dataclass(frozen=True)
class Forecast:
    """Each rollout's predicted reward and length, from which a design is chosen."""

    mean: Floats
    variance: Floats
    """The reward's variance, which is positive."""
    cost: Floats
    """Tokens still to come; zero for a rollout that has ended."""
    length: Floats
    """Tokens in all."""
    length_power: float = 1.0
    """The length to this power stands for the squared norm of the rollout's score."""
    own_share: float = 1.0
    """The share of `cost` that no other rollout has, and so that finishing this one adds to the engine's work."""
    shared: Floats | float = 0.0
    """The tokens that the engine runs if a group is kept, whichever of its rollouts are finished, as [groups, 1]."""

    @property
    def prefixes(self) -> Floats:
        """Tokens that are paid for already."""
        return self.length - self.cost


class Draws(Enum):
    """What a design may leave out."""

    ROLLOUTS = "pair"
    BOTH = "two-level"
    GROUPS = "whole groups"


@dataclass(frozen=True)
class Design:
    """The probabilities with which a batch's groups are kept and its rollouts are finished."""

    keep: Floats
    """The probability of keeping each group, as [groups, 1]."""
    finish: Floats
    """The probability of finishing each rollout, given that its group is kept."""
    cost: Floats | None = None
    """The tokens that each rollout is expected still to take, if that is known."""

    @classmethod
    def full(cls, groups: int, size: int) -> "Design":
        return cls(np.ones((groups, 1)), np.ones((groups, size)))

    def spend(self, cost: Floats) -> float:
        return float((self.keep * self.finish * cost).sum())

    def work(self, forecast: Forecast) -> float:
        """The tokens that the engine is expected still to run."""
        return forecast.own_share * self.spend(forecast.cost) + float((self.keep * forecast.shared).sum())

    def draw(self, cost: Floats | None, rng: np.random.Generator, times: int) -> tuple[Flags, Flags]:
        """Which groups are kept, and which rollouts are finished, with a first axis of `times`.

        With `cost`, groups are drawn systematically in order of it, which keeps the spending tight. Rollouts must be
        independent, for a pair's probability to be a product.
        """
        if cost is None:
            kept = rng.random((times, *self.keep.shape)) < self.keep
        else:
            order = np.lexsort((rng.random(len(cost)), (self.finish * cost).sum(1)))
            ends = rng.random((times, 1)) + np.concatenate([[0], self.keep[order, 0].cumsum()])
            kept = np.empty((times, *self.keep.shape), dtype=bool)
            kept[:, order, 0] = np.diff(np.floor(ends)) > 0
        return kept, kept & (rng.random((times, *self.finish.shape)) < self.finish)


class SecondMoment:
    """Computes V. The table d_ij · (n_i + n_j) / 2 is kept as six factors, so the work is linear in a group's size."""

    def __init__(self, forecast: Forecast) -> None:
        size, variance, n = forecast.mean.shape[1], forecast.variance, forecast.length**forecast.length_power
        m = forecast.mean - forecast.mean.mean(1, keepdims=True)
        square, one = m * m + variance, np.ones_like(m)
        self._left = np.stack([square * n, square, n, one, -2 * m * n, -2 * m], 1) / 2
        self._right = np.stack([one, n, square, square * n, m, m * n], 2)
        self._diagonal = 2 * variance * n
        triples = (size - 1) * ((size - 2) * variance + size * m * m) - (m * m).sum(1, keepdims=True)
        # Negative only for a middling, nearly certain reward. Zero is an upper bound that keeps V convex.
        self.b: Floats = n * np.maximum(triples, 0)

    def pairs(self, x: Floats) -> Floats:
        """Σ_{j≠i} d_ij x_j."""
        return np.maximum((x[:, None] @ self._right @ self._left)[:, 0] - self._diagonal * x, 0)

    def __call__(self, design: Design) -> float:
        x = 1 / design.finish
        return float((x * (self.pairs(x) + self.b) / design.keep).sum())


def within_budget(forecast: Forecast, tokens: float, floor: float, draws: Draws) -> Design:
    """The least noisy design that spends `tokens` on average. No probability is under `floor`, whatever it costs."""
    if tokens >= forecast.cost.sum():
        return Design.full(*forecast.cost.shape)
    return _bisect(forecast, floor, draws, lambda design, *_: design.spend(forecast.cost) <= tokens)


def most_efficient(forecast: Forecast, spent: float, floor: float, draws: Draws) -> Design:
    """The design with the least noise V × cost of a step, of which `spent` tokens are paid. There, price = V / cost."""
    fixed = spent + OVERHEAD * (spent + Design.full(*forecast.cost.shape).work(forecast))

    def enough(design: Design, price: float, moment: SecondMoment) -> bool:
        return bool(price * (fixed + design.work(forecast)) >= moment(design))

    return _bisect(forecast, floor, draws, enough)


def _bisect(
    forecast: Forecast, floor: float, draws: Draws, enough: Callable[[Design, float, SecondMoment], bool]
) -> Design:
    """The design at the lowest price of a token that is `enough`."""
    moment, design = SecondMoment(forecast), Design.full(*forecast.cost.shape)
    if not forecast.cost.any():
        return design
    average = math.log(moment(design) / design.work(forecast))
    low, high, best = average - PRICE_RANGE, average + PRICE_RANGE, None
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        design = _at_price(moment, forecast, math.exp(middle), floor, draws, design)
        if enough(design, math.exp(middle), moment):
            high, best = middle, design
        else:
            low = middle
    return best or design


def _at_price(
    moment: SecondMoment, forecast: Forecast, price: float, floor: float, draws: Draws, start: Design
) -> Design:
    """Minimise V + price · W, by a damped fixed point of its derivatives."""
    keep, finish = start.keep, start.finish
    prices = np.maximum(price * forecast.own_share * forecast.cost, 1e-200)  # What is free is always finished.
    for _ in range(MAX_SWEEPS):
        before = keep * finish
        wanted = np.sqrt((2 * moment.pairs(1 / finish) + moment.b) / prices) / keep
        lowest = floor / keep
        if draws is Draws.GROUPS:
            wanted = np.ones_like(finish)
        finish = np.minimum(np.maximum(finish * (wanted / finish) ** DAMPING, lowest), 1)
        if draws is not Draws.ROLLOUTS:
            # A rollout at the floor stays there as q moves, so only its pairs with others there respond.
            held = (wanted < lowest) & (finish <= lowest)
            free, stuck = ~held / finish, held / floor
            gain = (free * (moment.pairs(free) + moment.b)).sum(1, keepdims=True)
            loss = (~held * prices * finish + stuck * moment.pairs(stuck)).sum(1, keepdims=True)
            loss += price * forecast.shared
            # Both are zero for a group that has ended and cannot teach, as when all its episodes failed.
            keep = np.minimum(np.maximum(np.sqrt(gain / np.maximum(loss, 1e-200)), floor), 1)
            finish = np.where(held, floor / keep, np.maximum(finish, floor / keep))
        if np.abs(keep * finish / before - 1).max() < TOLERANCE and np.abs(lowest * keep / floor - 1).max() < TOLERANCE:
            break
    return Design(keep, finish)
