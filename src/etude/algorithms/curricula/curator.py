"""Actor-Curator (arXiv 2602.20532): each candidate is scored from its text, and the batch is drawn by those scores.

1. M of the bank's N problems are candidates. Their chances p are the softmax of their logits, mixed with a floor.
2. The batch of m is drawn without replacement, each problem with probability P = min(1, c·p), where these sum to m.
3. Each drawn problem earns a payoff, from which the curator learns. osmd.py has the paper's way, and this file ours.

A logit is the payoffs' score plus a prior, `prior` × log 4s(1 - s), where s is the problem's predicted success.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from etude.algorithms.curricula.agreement import flaky_reply
from etude.algorithms.curricula.chooser import Chooser
from etude.algorithms.curricula.kernel_regression import KernelRegression
from etude.algorithms.curricula.networks import Features
from etude.algorithms.curricula.selection import Floats, Indices, draw_exactly, inclusion
from etude.algorithms.curricula.soundness import Soundness
from etude.algorithms.curricula.success import reward_variance
from etude.algorithms.curricula.suspects import Suspects
from etude.types import Group, Stateful, Suspect

# A candidate's chance is its predicted payoff to this power.
POWER = 4
# No problem is predicted to have less value than this.
MIN_VALUE = 0.02


def mixed(logits: Tensor, floor: float) -> Tensor:
    """The softmax of the logits, with a share `floor` of it spread evenly."""
    return (1 - floor) * logits.softmax(0) + floor / len(logits)


@dataclass(eq=False, kw_only=True)
class Curator(Chooser):
    """It draws by the prior alone. A subclass adds the payoffs."""

    floor: float = 0.1
    prior: float = 0.0
    """The power of 4s(1 - s) in a problem's chance. It needs `success`."""

    def logits(self, texts: Sequence[str]) -> Tensor:
        if not self.success:
            return torch.zeros(len(texts)).double()
        odds = self.success.logits(texts).double()
        return self.prior * (logsigmoid(odds) + logsigmoid(-odds) + math.log(4))

    def choose(self, texts: list[str], count: int, rng: np.random.Generator) -> Indices:
        return draw_exactly(self._probabilities(texts, count), rng)

    def _probabilities(self, texts: list[str], count: int) -> Floats:
        """Each candidate's probability of being among the `count` that are drawn."""
        logits = self.logits(texts) if self.is_warm else torch.zeros(len(texts)).double()
        probabilities = inclusion(mixed(logits, self.floor).numpy(), count)
        spread = probabilities / count
        self.metrics["curriculum/breadth"] = math.exp(-spread @ np.log(spread)) / len(spread)
        return probabilities


@dataclass(eq=False, kw_only=True)
class AgreementCurator(Curator):
    """A problem's payoff is its value, 4s(1 - s) for its group's own success rate, times its soundness.

    The prior cannot tell problems that are each half solved from a mix of solved and unsolved ones. The value can.
    """

    features: Features

    def __post_init__(self) -> None:
        super().__post_init__()
        self._values, self._soundness = KernelRegression(), Soundness(self.features)
        self._suspects = Suspects(self._soundness, self.features)

    def logits(self, texts: Sequence[str]) -> Tensor:
        payoffs = torch.as_tensor(self.values(texts) * self.soundness(texts))
        return super().logits(texts) + POWER * payoffs.log()

    def values(self, texts: Sequence[str]) -> Floats:
        if not len(self._values):
            return np.ones(len(texts))
        return self._values.predict(self.features(texts)).clip(min=MIN_VALUE)

    def soundness(self, texts: Sequence[str]) -> Floats:
        return self._soundness(texts)

    def learn(self, groups: Sequence[Group], rates: Floats) -> Floats:
        texts, values = [group.problem.text for group in groups], reward_variance(rates)
        self._soundness.observe(groups, values)
        self._suspects.observe(groups, rates)
        values = values * [not flaky_reply(group) for group in groups]
        self._values.add(self.features(texts), torch.as_tensor(values))
        return values * self.soundness(texts)

    def suspects(self) -> Iterable[Suspect]:
        return self._suspects.among(self.bank)

    def _parts(self) -> dict[str, Stateful | None]:
        return super()._parts() | {"values": self._values, "soundness": self._soundness, "suspects": self._suspects}
