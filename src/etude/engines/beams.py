"""A group's replies without replacement, by stochastic beam search (Kool, van Hoof and Welling 2019) on the tree.

Let every possible reply arrive after an exponential wait whose rate is its probability. The first k to arrive are an
exact sample without replacement. A prefix arrives with the first of its replies, so they are found by keeping the k
earliest prefixes at each length. Times are kept as logarithms, since a long reply's probability underflows.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from etude.engines.request import Request
from etude.engines.sampler import after_cuts, invert
from etude.engines.scheduler import Watcher
from etude.models.hardware import to_device
from etude.types import Rollout, Sampling
from etude.utils.seeds import derive_seed

# Tokens that hold less probability than this between them are never drawn, since fp32 would lose them.
LEAST_WEIGHT = 1e-30

Extend = Callable[[Sequence[Rollout], int, Watcher], None]
"""Samples until the rollouts hold so many tokens, and shows each batch's logits to the watcher."""


@dataclass(eq=False)
class Beam:
    """A prefix of a reply, or a whole one."""

    rollout: Rollout
    time: float
    log_chance: float = 0.0
    """Its log-probability after any top-p, top-k or min-p cut."""


@dataclass(eq=False)
class Search:
    """One group's beams."""

    size: int
    beams: list[Beam]
    missed: float = math.inf
    """The time of the earliest reply that has been left out."""
    siblings: list[Beam] = field(default_factory=list)
    """The beams that have branched off at the latest token."""

    @property
    def deadline(self) -> float:
        """A prefix that arrives after this cannot be kept."""
        return self.beams[-1].time if len(self.beams) == self.size else math.inf

    def keep_earliest(self) -> None:
        ordered, self.siblings = sorted(self.beams + self.siblings, key=lambda beam: beam.time), []
        self.beams = ordered[: self.size]
        self.missed = min([self.missed, *(beam.time for beam in ordered[self.size :])])

    def weight(self, beam: Beam) -> float:
        """The reply's probability over that of arriving before `missed`, which makes a sum over the beams unbiased."""
        log_arrivals = min(max(beam.log_chance + self.missed, -30.0), 30.0)
        return math.exp(max(beam.log_chance, -30.0 - self.missed)) / -math.expm1(-math.exp(log_arrivals))


def sample_distinct(rollouts: Sequence[Rollout], sampling: Sampling, extend: Extend) -> None:
    """Give each group of these new rollouts different replies, and multiply their weights by their importance."""
    groups = [list(same) for _, same in groupby(rollouts, lambda rollout: (rollout.problem_index, rollout.prompt))]
    searches = [Search(len(group), [_root(group[0])]) for group in groups]
    length = 0
    while open_beams := {b.rollout: (s, b) for s in searches for b in s.beams if b.rollout.finish is None}:
        length += 1
        extend(list(open_beams), length, _Brancher(open_beams, sampling))
        for search in searches:
            search.keep_earliest()
    for group, search in zip(groups, searches, strict=True):
        # A cut to few tokens may leave fewer replies than rollouts, which then share them.
        beams = [search.beams[place % len(search.beams)] for place in range(len(group))]
        for rollout, beam in zip(group, beams, strict=True):
            found = beam.rollout
            rollout.tokens, rollout.logprobs, rollout.version = found.tokens[:], found.logprobs[:], found.version
            rollout.finish, rollout.stopped_by_text, rollout.is_distinct = found.finish, found.stopped_by_text, True
            rollout.weight *= len(group) * search.weight(beam) / beams.count(beam)


def _root(rollout: Rollout) -> Beam:
    wait = np.random.default_rng(derive_seed(rollout.seed, "arrival")).exponential()
    return Beam(replace(rollout, tokens=[], logprobs=[], keeps_history=True), math.log(wait))


@dataclass(eq=False)
class _Fork:
    """A beam that has just been given a token, while other tokens are drawn for the same place."""

    search: Search
    request: Request
    row: int
    rng: np.random.Generator
    time: float
    log_scale: float
    """Adding a token's log-probability to this gives the `log_chance` of the prefix that ends with it."""
    siblings: int = 0

    def goes_on(self, weight_left: float) -> bool:
        """Wait for the next token to arrive, and say whether that is in time."""
        if weight_left < LEAST_WEIGHT:
            return False
        wait = math.log(self.rng.exponential()) - self.log_scale - math.log(weight_left)
        self.time = float(np.logaddexp(self.time, wait))
        if self.time < self.search.deadline and self.siblings + 1 < self.search.size:
            return True
        self.search.missed = min(self.search.missed, self.time)
        return False

    def add(self, token: int, logprob: float) -> None:
        sibling = self.request.sibling(token, logprob, int(self.rng.integers(2**63)))
        self.search.siblings.append(Beam(sibling, self.time, self.log_scale + logprob))
        self.siblings += 1


@dataclass(frozen=True)
class _Brancher:
    """The scheduler has drawn each beam's first child, which arrives with its parent. This draws the later ones."""

    beams: dict[Rollout, tuple[Search, Beam]]
    sampling: Sampling

    def __call__(self, rows: Sequence[list[Request]], logits_bv: Tensor) -> None:
        device, requests = logits_bv.device, [request for row in rows for request in row]
        if len(requests) > len(rows):  # A problem was drawn twice.
            logits_bv = logits_bv[to_device([place for place, row in enumerate(rows) for _ in row], device)]
        probabilities = (logits_bv.float() / self.sampling.temperature).softmax(-1)
        places, tokens = torch.arange(len(requests), device=device), [r.rollout.tokens[-1] for r in requests]
        firsts, weights = probabilities[places, tokens].tolist(), after_cuts(probabilities, self.sampling)
        weights[places, tokens] = 0
        left = weights.sum(1).tolist()
        forks = [self._fork(*each) for each in zip(range(len(requests)), requests, firsts, left, strict=True)]
        while forks := [fork for fork, weight in zip(forks, left, strict=True) if fork.goes_on(weight)]:
            places = to_device([fork.row for fork in forks], device)
            draws = to_device([[1 - fork.rng.random()] for fork in forks], device).float()
            drawn = invert(weights[places], draws)[:, 0]
            for fork, token, chance in zip(forks, drawn.tolist(), weights[places, drawn].tolist(), strict=True):
                fork.add(token, math.log(chance))
            weights[places, drawn] = 0
            left = weights[places].sum(1).tolist()

    def _fork(self, row: int, request: Request, first: float, left: float) -> _Fork:
        rollout = request.rollout
        search, beam = self.beams[rollout]
        log_scale = beam.log_chance - math.log(first + left)
        beam.log_chance = log_scale + math.log(first)
        rng = np.random.default_rng([rollout.seed, len(rollout.tokens)])
        return _Fork(search, request, row, rng, beam.time, log_scale)
