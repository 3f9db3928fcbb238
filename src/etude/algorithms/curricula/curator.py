"""Actor-Curator: a network reads each candidate's text, and learns to draw the problems that improve the policy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from etude.algorithms.curricula.contrast import outcomes
from etude.algorithms.curricula.control import Control
from etude.algorithms.curricula.networks import Network
from etude.algorithms.curricula.payoff import Improvement, mean_absolute_advantages
from etude.algorithms.curricula.selection import Floats, Indices, draw_candidates, draw_exactly, inclusion
from etude.algorithms.curricula.success import SuccessPredictor
from etude.protocols import Curriculum
from etude.types import Group, Problem, State, Update, first_groups, state_under
from etude.utils.seeds import derive_seed

# The share of the payoffs' running magnitude that is kept at each step.
RECALL = 0.9
# No payoff counts for more than so many times that magnitude.
MAX_PAYOFF = 5.0


@dataclass(frozen=True)
class Rules:
    candidates: int
    dormant_steps: int = 0
    warmup_steps: int = 0
    floor: float = 0.1
    clip: float = 0.2
    entropy: float = 0.0
    epochs: int = 1
    regression_temperature: float | None = None
    """If set, the network is fitted to the payoffs instead, and they are drawn at this temperature."""
    prior: float = 0.0
    """The power of s(1 - s) in a problem's chance, where s is its predicted success."""


@dataclass(frozen=True)
class Draw:
    """One call's candidates, and those of them that were drawn."""

    texts: list[str]
    drawn: Indices
    probabilities: Floats
    """Each drawn problem's probability of being drawn, given the candidates."""
    coverage: float
    """q: how many times a problem of the bank is expected among the candidates."""
    even: int = 0
    """How many problems the control drew after them."""

    def estimate(self, gains: Floats, size: int) -> Floats:
        """The drawn problems' payoff estimates. With zero for all others, they are unbiased over both stages."""
        return gains / (size * self.coverage * self.probabilities)


NO_CHOICE = Draw([], np.zeros(0, np.int64), np.zeros(0), 0.0)


def mixed(logits: Tensor, floor: float) -> Tensor:
    return (1 - floor) * logits.softmax(0) + floor / len(logits)


def _variance(success: Floats) -> Floats:
    """Of a reward of 0 or 1, as a share of the most that it can be."""
    return 4 * success * (1 - success)


def osmd_loss(logits: Tensor, draw: Draw, estimates: Tensor, rules: Rules, prior: Tensor | None = None) -> Tensor:
    """-mean min(ρ g, clip(ρ) g) over the drawn, plus a pull to the prior. Unclipped, it is -Σ p_φ(x) Û(x).

    The `prior`'s logits are added to the network's. Without them, the pull is an entropy bonus.
    """
    prior = torch.zeros_like(logits) if prior is None else prior
    logits = logits + prior
    chances = mixed(logits, rules.floor)
    drawn_with = torch.as_tensor(draw.probabilities, dtype=logits.dtype) / len(draw.drawn)
    ratio, gains = chances[draw.drawn] / drawn_with, estimates * drawn_with
    surrogate = torch.minimum(ratio * gains, ratio.clamp(1 - rules.clip, 1 + rules.clip) * gains).sum()
    divergence = (logits.softmax(0) * (logits.log_softmax(0) - prior.log_softmax(0))).sum()
    return -surrogate + rules.entropy * (1 + rules.prior) * divergence


class Curator(Curriculum):
    def __init__(
        self,
        bank: Sequence[Problem],
        network: Network,
        rules: Rules,
        improvement: Improvement | None,
        seed: int,
        success: SuccessPredictor | None = None,
        control: Control | None = None,
    ) -> None:
        """Without `improvement`, the payoff is the group's mean |A|. Without `success`, the prior is uniform.

        A `control`, which judges by `success`, says how much of a batch to choose. Without one, all of it is chosen.
        """
        self._bank = bank
        self.network = network
        self._rules = rules
        self._improvement = improvement
        self._seed = seed
        self.success = success
        self._control = control
        self._steps = self._calls = 0
        self._magnitude = [0.0, 0.0]
        """A running sum of mean squared payoffs, and of the weights in it."""
        self._draws: list[Draw] = []

    def logits(self, texts: Sequence[str]) -> Tensor:
        return self.network.scores(texts).double() / (self._rules.regression_temperature or 1) + self._prior(texts)

    def _prior(self, texts: Sequence[str]) -> Tensor:
        """Every group shows how hard its problem is, so this is learned in far fewer steps than the noisy payoffs."""
        if not self.success:
            return torch.zeros(len(texts))
        odds = self.success.logits(texts)
        return self._rules.prior * (logsigmoid(odds) + logsigmoid(-odds) + math.log(4))

    def variances(self, texts: Sequence[str]) -> Floats:
        """Each problem's predicted reward variance, in any unit. All are equal until the prior has shown skill."""
        if not (self.success and self._control and self._control.trusts_predictions):
            return np.ones(len(texts))
        predicted, skill = _variance(self.success.chances(texts)), self._control.skill()
        # Unless it is shrunk to the mean, a lucky success in a group that was written off gets a very large weight.
        return skill * predicted + (1 - skill) * float(predicted.mean()) + 1e-8

    def draw(self, count: int) -> list[Problem]:
        rng = np.random.default_rng(derive_seed(self._seed, "curator", self._steps, self._calls))
        self._calls += 1
        wanted = self._control.to_choose(count, rng) if self._control else count
        self.metrics = {"curriculum/chosen": wanted / count} if self._control else {}
        draw, chosen = self._choose(wanted, rng) if wanted else (NO_CHOICE, [])
        self._draws.append(replace(draw, even=count - wanted))
        return self._control.fill(chosen, count) if self._control else chosen

    def _choose(self, count: int, rng: np.random.Generator) -> tuple[Draw, list[Problem]]:
        rules = self._rules
        places = draw_candidates(len(self._bank), rules.candidates, count, rng)
        texts = [self._bank[place].text for place in places]
        chooses = self._steps >= rules.dormant_steps + rules.warmup_steps
        chances = mixed(self.logits(texts) if chooses else torch.zeros(len(texts)).double(), rules.floor).numpy()
        probabilities = inclusion(chances, count)
        drawn = draw_exactly(probabilities, rng)
        spread = probabilities / count
        self.metrics["curriculum/breadth"] = math.exp(-spread @ np.log(spread)) / len(spread)
        draw = Draw(texts, drawn, probabilities[drawn], len(places) / len(self._bank))
        return draw, [self._bank[place] for place in places[drawn]]

    def observe(self, groups: Sequence[Group], update: Update) -> None:
        """The groups are in the order of the draws. Later draws, for a batch that is sampled ahead, wait."""
        ends = np.cumsum([0, *(len(draw.drawn) + draw.even for draw in self._draws)])
        count = int(np.searchsorted(ends[1:], len(first_groups(groups)), "right"))
        draws = [(draw, start) for draw, start in zip(self._draws[:count], ends, strict=False) if draw.texts]
        del self._draws[:count]
        self._steps += 1
        self._calls = 0
        if self._steps <= self._rules.dormant_steps:
            return
        if draws:
            self._learn_from_payoffs(groups, update, draws)
        if self.success and (seen := outcomes(groups)):
            predicted = self.success.chances([outcome.group.problem.text for outcome in seen])
            variances = _variance(self.success.observe(groups))
            if self._control:
                self._control.record(seen, variances, np.sign(variances), _variance(predicted))
        if self._control:
            self.metrics |= self._control.decide(groups, self._steps)

    def _learn_from_payoffs(self, groups: Sequence[Group], update: Update, draws: list[tuple[Draw, int]]) -> None:
        """Each draw comes with the place of its first problem in the batch."""
        if self._improvement:
            rng = np.random.default_rng(derive_seed(self._seed, "rescore", self._steps))
            payoffs = self._improvement(groups, update, rng)
            self.metrics |= self._improvement.metrics
        else:
            payoffs = mean_absolute_advantages(groups)
        payoffs = np.add.reduceat(payoffs, first_groups(groups))  # A team's problem earns what all its moves do.
        self.metrics["curriculum/payoff"] = float(payoffs.mean())
        self._magnitude = [RECALL * self._magnitude[0] + float(np.mean(payoffs**2)), RECALL * self._magnitude[1] + 1]
        if magnitude := math.sqrt(self._magnitude[0] / self._magnitude[1]):
            gains = (payoffs / magnitude).clip(-MAX_PAYOFF, MAX_PAYOFF)
            by_draw = [gains[start : start + len(draw.drawn)] for draw, start in draws]
            baseline = float(np.concatenate(by_draw).mean())
            for (draw, _), draw_gains in zip(draws, by_draw, strict=True):
                self._learn(draw, draw_gains, baseline)

    def _learn(self, draw: Draw, gains: Floats, baseline: float) -> None:
        rules = self._rules
        if rules.regression_temperature:
            targets = torch.as_tensor(gains, dtype=torch.float32)
            texts = [draw.texts[place] for place in draw.drawn]
            self.network.train(texts, [lambda scores: (scores - targets).square().mean()] * rules.epochs)
            return
        # Probabilities sum to 1, so a payoff common to all changes nothing but the noise.
        estimates = draw.estimate(gains - baseline, len(self._bank)) * len(draw.texts)
        payoffs = torch.as_tensor(estimates, dtype=torch.float32)
        loss = partial(osmd_loss, draw=draw, estimates=payoffs, rules=rules, prior=self._prior(draw.texts))
        self.network.train(draw.texts, [loss] * rules.epochs)

    def state(self) -> State:
        progress = {"steps": self._steps, "magnitude": self._magnitude}
        prior = {f"prior/{key}": value for key, value in self.success.state().items()} if self.success else {}
        control = {f"control/{key}": value for key, value in self._control.state().items()} if self._control else {}
        improvement = self._improvement.state() if self._improvement else {}
        return self.network.state() | progress | prior | control | improvement

    def restore(self, state: State) -> None:
        self.network.restore(state)
        self._steps, self._magnitude = state["steps"], state["magnitude"]
        if self._improvement:
            self._improvement.restore(state)
        if self.success:
            self.success.restore(state_under(state, "prior"))
        if self._control:
            self._control.restore(state_under(state, "control"))
