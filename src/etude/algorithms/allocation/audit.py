"""Replays designs on batches that were finished in full, against those batches' own gradients."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from etude.algorithms.allocation.design import Design, Draws, Floats, Forecast
from etude.algorithms.allocation.estimator import pair_advantages
from etude.algorithms.allocation.pair import Plan
from etude.types import Row

# A design is reported as biased if its bias is over this many standard errors.
BIAS_LIMIT = 3.0
# The most advantages that are held in memory at once.
CHUNK = 1 << 20

Estimator = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Maps rewards, a mask of the finished rollouts, and their probabilities of finishing to advantages."""


@dataclass(frozen=True)
class Frozen:
    """A batch with every rollout finished, on which designs are replayed. Arrays are [groups, size]."""

    forecast: Forecast
    skill: float
    rewards: Floats
    lengths: Floats
    informative: list[int]
    """The groups whose rewards differ. Every design gives the others no advantage."""
    gram: Tensor
    """The inner products of the log-probability gradients of the informative groups' rollouts."""

    def advantages(self) -> Tensor:
        rewards = torch.as_tensor(self.rewards[self.informative])
        return pair_advantages(rewards, torch.ones_like(rewards), torch.ones_like(rewards)).flatten()

    def squared_norm(self, advantages: Tensor) -> Tensor:
        return ((advantages @ self.gram) * advantages).sum(-1)

    def noise(self) -> float:
        """The variance of the full gradient from batch to batch, estimated from the spread of its groups."""
        (groups, size), advantages = self.rewards.shape, self.advantages()
        by_group = torch.block_diag(*advantages.view(-1, 1, size)) if self.informative else advantages[None]
        return float((groups * self.squared_norm(by_group).sum() - self.squared_norm(advantages)) / (groups - 1))


def unweighted(rewards: Tensor, finished: Tensor, _: Tensor) -> Tensor:
    """Leave-one-out advantages that take the finished rollouts to be the whole group."""
    return _against_the_rest(rewards, finished) * finished.shape[-1] / finished.sum(-1, keepdim=True).clamp(min=1)


def marginal(rewards: Tensor, finished: Tensor, probabilities: Tensor) -> Tensor:
    """Advantages that weight each finished rollout by 1 / probability, but not those that it is compared with."""
    return _against_the_rest(rewards, finished) / probabilities


def _against_the_rest(rewards: Tensor, finished: Tensor) -> Tensor:
    count = finished.sum(-1, keepdim=True)
    return finished * (count * rewards - (finished * rewards).sum(-1, keepdim=True)) / (count - 1).clamp(min=1)


def audit(batches: Sequence[Frozen], plan: Plan, replays: int, seed: int) -> list[Row]:
    """A row of bias, error and efficiency for each built-in design. `plan.budget` must be a number."""
    budget, full = float(plan.budget), [Design.full(*batch.rewards.shape) for batch in batches]
    pair, two_level = (_designs(batches, replace(plan, draws=draws)) for draws in (Draws.ROLLOUTS, Draws.BOTH))
    auto = replace(plan, draws=Draws.BOTH, budget="auto")
    replay = partial(_replay, batches, replays, np.random.default_rng(seed))
    return [
        replay("uniform thinning", [replace(design, finish=budget * design.finish) for design in full], blind=True),
        replay("fewer problems", [replace(design, keep=budget * design.keep) for design in full], blind=True),
        replay("adaptive, no weights", pair, unweighted),
        replay("marginal weights only", pair, marginal),
        replay("pair", pair),
        replay("two-level", two_level),
        replay("two-level, auto", [auto.design(batch.forecast, batch.skill, float) for batch in batches]),
    ]


def audit_design(
    batches: Sequence[Frozen], name: str, designs: list[Design], blind: bool, replays: int, seed: int
) -> Row:
    """The row for a user's allocator, whose groups are drawn independently. A `blind` one needs no prefixes."""
    return _replay(batches, replays, np.random.default_rng(seed), name, designs, blind=blind, independent=True)


def _tokens(batch: Frozen, design: Design, blind: bool = False) -> float:
    """The tokens that a design is expected to spend on a batch. A `blind` design samples no prefixes."""
    paid = np.zeros_like(batch.lengths) if blind else batch.forecast.prefixes
    return float(paid.sum()) + design.spend(batch.lengths - paid)


def _designs(batches: Sequence[Frozen], plan: Plan) -> list[Design]:
    """A design for each batch, with the allowance corrected until the real tokens meet the budget, as in training."""
    wanted, correction = float(plan.budget) * sum(float(batch.lengths.sum()) for batch in batches), 1.0
    for _ in range(5):
        designs = [plan.design(batch.forecast, batch.skill, correction.__mul__) for batch in batches]
        correction *= wanted / sum(map(_tokens, batches, designs))
    return designs


def _replay(
    batches: Sequence[Frozen],
    replays: int,
    rng: np.random.Generator,
    name: str,
    designs: list[Design],
    estimator: Estimator = pair_advantages,
    blind: bool = False,
    independent: bool = False,
) -> Row:
    sums = np.array(
        [
            [
                *_errors(batch, design, estimator, None if independent else _cost(batch, blind), replays, rng),
                float(batch.squared_norm(batch.advantages())),
                batch.noise(),
                _tokens(batch, design, blind),
                batch.lengths.sum(),
            ]
            for batch, design in zip(batches, designs, strict=True)
        ]
    )
    squared_bias, error, error_variance, gradient, _, tokens, full = sums.sum(0)
    bias = math.sqrt(max(squared_bias, 0) / gradient)
    bias_error = math.sqrt(max(error - squared_bias, 0) / (replays - 1) / gradient)
    # The jackknife over batches.
    without_each = [_efficiency(sums.sum(0) - left_out) for left_out in sums]
    return {
        "design": name,
        "tokens": tokens / full,
        "bias": bias,
        "bias_standard_error": bias_error,
        "biased": bias > BIAS_LIMIT * bias_error + 1e-6,
        "mse": error / gradient,
        "mse_standard_error": math.sqrt(error_variance / replays) / gradient,
        "efficiency": _efficiency(sums.sum(0)),
        "efficiency_standard_error": float(np.std(without_each)) * math.sqrt(len(batches) - 1),
    }


def _cost(batch: Frozen, blind: bool) -> Floats:
    return np.ones_like(batch.lengths) if blind else batch.forecast.cost


def _efficiency(sums: Floats) -> float:
    """A design's efficiency is noise × tokens when everything is finished, over the same with the design."""
    _, error, _, _, noise, tokens, full = sums
    return float(noise * full / ((noise + error) * tokens)) if noise > 0 else 0.0


def _errors(
    batch: Frozen, design: Design, estimator: Estimator, cost: Floats | None, replays: int, rng: np.random.Generator
) -> tuple[float, float, float]:
    """The squared norm of the mean error, and the mean and variance of the squared error."""
    if not batch.informative:
        return 0.0, 0.0, 0.0
    rows, truth = batch.informative, batch.advantages()
    rewards, keep, finish = (torch.as_tensor(table[rows]) for table in (batch.rewards, design.keep, design.finish))
    total, squares = torch.zeros_like(truth), []
    # Each chunk breaks ties between groups in its own way.
    chunk = max(1, min(replays // 100, CHUNK // batch.lengths.size))
    for done in range(0, replays, chunk):
        finished = torch.as_tensor(design.draw(cost, rng, min(chunk, replays - done))[1][:, rows])
        errors = (estimator(rewards, finished, finish) / keep).flatten(1) - truth
        total += errors.sum(0)
        squares.append(batch.squared_norm(errors))
    variance, mean = torch.var_mean(torch.cat(squares))
    return float(batch.squared_norm(total / replays)), float(mean), float(variance)
