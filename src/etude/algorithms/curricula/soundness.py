"""Tells problems that teach from those that only look so, such as guessed choices or those of a flaky grader.

An update's effect on the rollouts that it was fitted to says nothing of this, since noise is fitted as well as signal.
So a group is asked about an update that never saw it: making the policy surer of what it already believes. That
changes the reward at the rate Cov(r, log π), and a group's agreement is that covariance as a correlation. It is high
where the model has learned something about such problems, and zero on average where rewards are noise.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch

from etude.algorithms.curricula.kernel_regression import KernelRegression
from etude.algorithms.curricula.networks import Features
from etude.algorithms.curricula.selection import Floats
from etude.algorithms.curricula.success import TEACHING_VALUE
from etude.types import Group, Rollout, State

# Above this many nats, a reply's log-probability is mostly its wording, and says little about its being right.
MAX_SURPRISAL = 20.0
# A problem is set against this quantile of the others. Nothing is judged until that has this agreement.
REFERENCE_QUANTILE, MIN_REFERENCE = 0.8, 0.4
MIN_GROUPS = 24
# Soundness rises from its least to 1 between these shares of the reference. At the least a verdict can still change.
BROKEN_SHARE, SOUND_SHARE = 0.15, 0.6
MIN_SOUNDNESS = 0.05
# A problem is reported under this share of a reference that is at least this.
REPORTED_SHARE, REPORTED_REFERENCE = 0.25, 0.6
# A grader is flaky if it pays equal replies this share of the group's range apart.
FLAKY_SHARE = 0.5


def agreement(group: Group) -> float | None:
    """The correlation of the rewards with the replies' log-probabilities, or None where that tells nothing."""
    rows = [(rollout.reward, sum(rollout.logprobs)) for rollout in group.scored]
    weights = [rollout.weight for rollout in group.scored]
    if len(rows) < 2 or -np.average(rows, 0, weights)[1] > MAX_SURPRISAL:
        return None
    if flaky_reply(group):
        return 0.0
    covariance = np.cov(np.array(rows).T, aweights=weights, bias=True)
    spreads = np.sqrt(covariance.diagonal())
    return float(covariance[0, 1] / spreads.prod()) if spreads[0] and spreads[1] > 1e-6 else None


def flaky_reply(group: Group) -> Rollout | None:
    """A reply that the group has more than once, with very different rewards."""
    alike: dict[tuple[int, ...], list[Rollout]] = defaultdict(list)
    for rollout in group.scored:
        if rollout.text and not (rollout.inserted or rollout.moves):  # An environment may answer at random.
            alike[tuple(rollout.tokens)].append(rollout)
    for same in alike.values():
        if np.ptp([rollout.reward or 0.0 for rollout in same]) > FLAKY_SHARE * np.ptp(group.rewards):
            return same[0]
    return None


class Soundness:
    """Predicts a problem's agreement from its text, and sets that against the bank's better problems.

    The measure is relative, so a task of which the model knows nothing yet is left alone.
    """

    def __init__(self, features: Features) -> None:
        self._features = features
        self._agreements = KernelRegression()
        self._reference = 0.0
        """The agreement of the bank's better problems."""

    def __call__(self, texts: Sequence[str]) -> Floats:
        """For each text, 1 if it seems sound, down to MIN_SOUNDNESS if it seems broken."""
        return np.interp(self._shares(texts, MIN_REFERENCE), (BROKEN_SHARE, SOUND_SHARE), (MIN_SOUNDNESS, 1))

    def are_broken(self, texts: Sequence[str]) -> list[bool]:
        """The user is told on stronger evidence than a draw needs."""
        return [bool(share < REPORTED_SHARE) for share in self._shares(texts, REPORTED_REFERENCE)]

    def _shares(self, texts: Sequence[str], least_reference: float) -> Floats:
        if not texts or self._reference < least_reference:
            return np.ones(len(texts))
        return self._agreements.predict(self._features(texts)).double().numpy() / self._reference

    def observe(self, groups: Sequence[Group], values: Floats) -> None:
        teaching = [group for group, value in zip(groups, values, strict=True) if value > TEACHING_VALUE]
        known = [(group.problem.text, own) for group in teaching if (own := agreement(group)) is not None]
        self._agreements.add(self._features([text for text, _ in known]), torch.tensor([own for _, own in known]))
        self._find_reference()

    def _find_reference(self) -> None:
        has_enough = len(self._agreements) >= MIN_GROUPS
        self._reference = float(self._agreements.left_out().quantile(REFERENCE_QUANTILE)) if has_enough else 0.0

    def state(self) -> State:
        return self._agreements.state()

    def restore(self, state: State) -> None:
        self._agreements.restore(state)
        self._find_reference()
