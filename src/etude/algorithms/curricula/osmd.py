"""The curator as its paper trains it: a network learns to draw the problems that improved the policy.

After the update, a drawn problem's payoff g is its share of the policy's improvement. If it was one of M candidates,
and drawn from those with probability P, then g / (M·P), with zero for the other problems, is unbiased over both draws.
The network takes steps of clipped online stochastic mirror descent (OSMD) on those estimates.

The importance weights are our derivation.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from etude.algorithms.curricula.curator import Curator, mixed
from etude.algorithms.curricula.networks import Network
from etude.algorithms.curricula.payoff import Improvement, mean_absolute_advantages
from etude.algorithms.curricula.selection import DECAY, Floats, Indices, draw_exactly
from etude.types import Group, Problem, State, Update, first_groups
from etude.utils.seeds import derive_seed

# No payoff counts for more than this many times the payoffs' running root mean square.
MAX_PAYOFF = 5.0


@dataclass(frozen=True)
class Draw:
    """One call's candidates, and those of them that were drawn."""

    texts: list[str]
    drawn: Indices
    probabilities: Floats
    """Each drawn problem's probability of being drawn, given the candidates."""
    start: int = 0
    """How many problems the curator had given out before these."""

    def estimate(self, payoffs: Floats) -> Floats:
        """Each drawn problem's share of the mean payoff over the bank, which is unbiased if the others get zero."""
        return payoffs / (len(self.texts) * self.probabilities)


@dataclass(eq=False, kw_only=True)
class OsmdCurator(Curator):
    network: Network
    improvement: Improvement | None = None
    """It measures the payoffs. Without it, a group's payoff is its mean absolute advantage."""
    clip: float = 0.2
    entropy: float = 0.0
    epochs: int = 1
    regression_temperature: float | None = None
    """If set, the network is fitted to the payoffs by squared error, and its scores are divided by this."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._magnitude = [0.0, 0.0]
        """A decayed sum of batches' mean squared payoffs, and of the weights in it."""
        self._pending: list[Draw] = []
        """The draws whose groups have not been observed yet."""
        self._given = self._observed = 0

    def logits(self, texts: Sequence[str]) -> Tensor:
        scores = self.network.scores(texts).double() / (self.regression_temperature or 1)
        return scores + super().logits(texts)

    def draw(self, count: int) -> list[Problem]:
        problems = super().draw(count)
        self._given += count
        return problems

    def choose(self, texts: list[str], count: int, rng: np.random.Generator) -> Indices:
        probabilities = self._probabilities(texts, count)
        drawn = draw_exactly(probabilities, rng)
        self._pending.append(Draw(texts, drawn, probabilities[drawn], self._given))
        return drawn

    def observe(self, groups: Sequence[Group], update: Update) -> None:
        """The groups are in the order of the draws. Later draws, for a batch that is sampled ahead, stay pending."""
        first, self._observed = self._observed, self._observed + len(first_groups(groups))
        draws = [draw for draw in self._pending if draw.start < self._observed]
        del self._pending[: len(draws)]
        if draws and self.steps >= self.dormant_steps and (payoffs := self._payoffs(groups, update)) is not None:
            by_draw = [payoffs[draw.start - first :][: len(draw.drawn)] for draw in draws]
            baseline = float(np.concatenate(by_draw).mean())
            for draw, its_payoffs in zip(draws, by_draw, strict=True):
                self._learn(draw, its_payoffs, baseline)
        super().observe(groups, update)

    def _payoffs(self, groups: Sequence[Group], update: Update) -> Floats | None:
        """Each problem's payoff over the running root mean square, or None while every payoff has been zero."""
        if self.improvement:
            rng = np.random.default_rng(derive_seed(self.seed, "rescore", self.steps + 1))
            payoffs = self.improvement(groups, update, rng)
            self.metrics |= self.improvement.metrics
        else:
            payoffs = mean_absolute_advantages(groups)
        payoffs = np.add.reduceat(payoffs, first_groups(groups))  # A team's problem earns what all its moves do.
        self.metrics["curriculum/payoff"] = float(payoffs.mean())
        self._magnitude = [DECAY * self._magnitude[0] + float(np.mean(payoffs**2)), DECAY * self._magnitude[1] + 1]
        magnitude = math.sqrt(self._magnitude[0] / self._magnitude[1])
        return (payoffs / magnitude).clip(-MAX_PAYOFF, MAX_PAYOFF) if magnitude else None

    def _learn(self, draw: Draw, payoffs: Floats, baseline: float) -> None:
        if self.regression_temperature:
            targets = torch.as_tensor(payoffs, dtype=torch.float32)
            texts = [draw.texts[index] for index in draw.drawn]
            self.network.train(texts, [lambda scores: (scores - targets).square().mean()] * self.epochs)
            return
        # Probabilities sum to 1, so a payoff common to all changes nothing but the noise.
        estimates = torch.as_tensor(draw.estimate(payoffs - baseline) * len(draw.texts), dtype=torch.float32)
        loss = partial(self.osmd_loss, draw=draw, estimates=estimates, prior=super().logits(draw.texts).float())
        self.network.train(draw.texts, [loss] * self.epochs)

    def osmd_loss(self, scores: Tensor, draw: Draw, estimates: Tensor, prior: Tensor) -> Tensor:
        """-mean min(ρ g, clip(ρ) g) over the drawn problems, plus a multiple of KL(p ‖ prior).

        ρ is a problem's chance now over P / m. Unclipped, the first term is minus the expected estimate under p.
        With an even prior, the second is an entropy bonus.
        """
        logits = scores + prior
        drawn_with = torch.as_tensor(draw.probabilities, dtype=logits.dtype) / len(draw.drawn)
        ratio, gains = mixed(logits, self.floor)[draw.drawn] / drawn_with, estimates * drawn_with
        surrogate = torch.minimum(ratio * gains, ratio.clamp(1 - self.clip, 1 + self.clip) * gains).sum()
        divergence = (logits.softmax(0) * (logits.log_softmax(0) - prior.log_softmax(0))).sum()
        return -surrogate + self.entropy * (1 + self.prior) * divergence

    def state(self) -> State:
        improvement = self.improvement.state() if self.improvement else {}
        return super().state() | self.network.state() | improvement | {"magnitude": self._magnitude}

    def restore(self, state: State) -> None:
        super().restore(state)
        self.network.restore(state)
        self._magnitude = state["magnitude"]
        if self.improvement:
            self.improvement.restore(state)
