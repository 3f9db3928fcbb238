"""Actor-Curator (arXiv 2602.20532): a network scores candidates, and learns to draw those that improve the policy.

1. M of the bank's N problems are candidates. Their chances p are the softmax of their logits, mixed with a floor.
2. The batch of m is drawn without replacement, each problem with probability P = min(1, c·p), where these sum to m.
3. After the update, a drawn problem's payoff g is its share of the policy's improvement. Then g / (M·P), with zero for
   the other problems, is unbiased over both draws.
4. The network takes steps of clipped online stochastic mirror descent (OSMD) on those estimates.

The importance weights are our derivation. The prior is our addition, since payoffs are too noisy to learn from
quickly: it adds `prior` × log 4s(1 - s) to each logit, where s is the problem's predicted success.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from etude.algorithms.curricula.chooser import Chooser
from etude.algorithms.curricula.networks import Network
from etude.algorithms.curricula.payoff import Improvement, mean_absolute_advantages
from etude.algorithms.curricula.selection import DECAY, Floats, Indices, draw_exactly, inclusion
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


def mixed(logits: Tensor, floor: float) -> Tensor:
    """The softmax of the logits, with a share `floor` of it spread evenly."""
    return (1 - floor) * logits.softmax(0) + floor / len(logits)


@dataclass(eq=False, kw_only=True)
class Curator(Chooser):
    network: Network
    improvement: Improvement | None = None
    """It measures the payoffs. Without it, a group's payoff is its mean absolute advantage."""
    floor: float = 0.1
    clip: float = 0.2
    entropy: float = 0.0
    epochs: int = 1
    regression_temperature: float | None = None
    """If set, the network is fitted to the payoffs by squared error, and its scores are divided by this."""
    prior: float = 0.0
    """The power of 4s(1 - s) in a problem's chance. It needs `success`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._magnitude = [0.0, 0.0]
        """A decayed sum of batches' mean squared payoffs, and of the weights in it."""
        self._pending: list[Draw] = []
        """The draws whose groups have not been observed yet."""
        self._given = self._observed = 0

    def logits(self, texts: Sequence[str]) -> Tensor:
        scores = self.network.scores(texts).double() / (self.regression_temperature or 1)
        return scores + self._prior_logits(texts)

    def _prior_logits(self, texts: Sequence[str]) -> Tensor:
        if not self.success:
            return torch.zeros(len(texts))
        odds = self.success.logits(texts)
        return self.prior * (logsigmoid(odds) + logsigmoid(-odds) + math.log(4))

    def draw(self, count: int) -> list[Problem]:
        problems = super().draw(count)
        self._given += count
        return problems

    def choose(self, texts: list[str], count: int, rng: np.random.Generator) -> Indices:
        logits = self.logits(texts) if self.is_warm else torch.zeros(len(texts)).double()
        probabilities = inclusion(mixed(logits, self.floor).numpy(), count)
        drawn = draw_exactly(probabilities, rng)
        self._pending.append(Draw(texts, drawn, probabilities[drawn], self._given))
        spread = probabilities / count
        self.metrics["curriculum/breadth"] = math.exp(-spread @ np.log(spread)) / len(spread)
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
        loss = partial(self.osmd_loss, draw=draw, estimates=estimates, prior=self._prior_logits(draw.texts))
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
