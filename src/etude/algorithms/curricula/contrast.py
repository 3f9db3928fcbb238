"""How much a group can teach, whatever the reward's scale, offset, outliers, noise or charge for length."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from etude.algorithms.curricula.selection import Floats
from etude.types import Group, State

# A new group's contrast is ranked among this many recent groups'.
REMEMBERED = 256
# A group follows length if a rising or a falling fit leaves under this share of its variance.
UNEXPLAINED = 0.1
# By chance as many would rise as fall, so length is taken to be paid for once this share go one way.
LENGTH_DECIDES = 0.7
# The decay, at each step, of the counts of groups whose rewards follow length.
RECALL = 0.9
# A group teaches little if its contrast is under this share of the ninth decile's.
FLAT = 0.5
# Relative differences this small are rounding.
ROUNDING = 1e-6


class Outcome(NamedTuple):
    """A group's scored rollouts."""

    group: Group
    rewards: Floats
    weights: Floats
    lengths: Floats
    texts: list[str]


def outcomes(groups: Sequence[Group]) -> list[Outcome]:
    """An outcome for each group that has a scored rollout."""
    found = []
    for group in groups:
        if scored := [rollout for rollout in group.rollouts if rollout.weight and rollout.reward is not None]:
            columns = np.array([(r.reward, r.weight, len(r.tokens)) for r in scored], dtype=np.float64).T
            found.append(Outcome(group, columns[0], columns[1], columns[2], [rollout.text for rollout in scored]))
    return found


def contrast(outcome: Outcome, length_sign: int) -> float:
    """The rewards' standard deviation, less what noise explains, and length if it raises (1) or lowers (-1) them.

    Noise shows as equal replies with different rewards.
    """
    if not (span := float(np.ptp(outcome.rewards))):
        return 0.0
    rewards = (outcome.rewards - outcome.rewards.min()) / span
    variance = _unexplained(rewards, outcome.lengths, length_sign) - _noise(rewards, outcome.texts)
    return span * variance**0.5 if variance > ROUNDING else 0.0


def _unexplained(rewards: Floats, lengths: Floats, sign: int) -> float:
    """The variance around the best fit that rises (1) or falls (-1) with length, in any shape, or is level (0)."""
    from scipy.optimize import isotonic_regression

    fitted = np.full(len(rewards), rewards.mean())
    if sign:
        _, places, counts = np.unique(lengths, return_inverse=True, return_counts=True)
        fitted = isotonic_regression(np.bincount(places, rewards) / counts, weights=counts, increasing=sign > 0).x[
            places
        ]
    return float(np.square(rewards - fitted).sum()) / (len(rewards) - 1)


def _noise(rewards: Floats, texts: Sequence[str]) -> float:
    """The variance among equal replies."""
    by_text = defaultdict(list)
    for text, reward in zip(texts, rewards.tolist(), strict=True):
        by_text[text].append(reward)
    repeats = [same for text, same in by_text.items() if text and len(same) > 1]
    squares = sum(len(same) * float(np.var(same)) for same in repeats)
    return squares / max(1, sum(len(same) - 1 for same in repeats))


def reward_noise(seen: Sequence[Outcome]) -> float:
    """The standard deviation among equal replies to a problem, over the groups that have any."""
    repeating = [o for o in seen if len(set(o.texts)) < len(o.texts)]
    return float(np.sqrt(np.median([_noise(o.rewards, o.texts) for o in repeating] or [0.0])))


class Contrasts:
    """Recent groups' contrasts and extreme rewards, which stand in for the reward's unknown scale."""

    def __init__(self) -> None:
        self._recent: Floats = np.empty((0, 3))
        """Each group's contrast, lowest reward and highest."""
        self._length_votes: Floats = np.zeros(2)
        """Groups whose rewards fell with length, and those whose rewards rose."""

    def add(self, new_outcomes: Sequence[Outcome]) -> Floats:
        """Remember these groups, and return their contrasts."""
        self._length_votes *= RECALL
        for _, rewards, _, lengths, _ in new_outcomes:
            if np.ptp(rewards) and np.ptp(lengths):
                level, *ordered = (_unexplained(rewards, lengths, sign) for sign in (0, -1, 1))
                self._length_votes += np.array(ordered) < UNEXPLAINED * level
        falls, rises = (self._length_votes + 1) / (self._length_votes + 1).sum()
        length_sign = int(rises > LENGTH_DECIDES) - int(falls > LENGTH_DECIDES)
        rows = np.array(
            [(contrast(outcome, length_sign), outcome.rewards.min(), outcome.rewards.max()) for outcome in new_outcomes]
        ).reshape(-1, 3)
        self._recent = np.concatenate([self._recent, rows])[-max(REMEMBERED, len(rows)) :]
        return rows[:, 0]

    def ranks(self, contrasts: Floats) -> Floats:
        """For each contrast, the share of recent groups' that it is at least level with, or zero if it is zero."""
        ordered = np.sort(self._recent[:, 0])
        ranks: Floats = (contrasts > 0) * ordered.searchsorted(contrasts * (1 + ROUNDING)) / len(ordered)
        return ranks

    def teach(self, contrasts: Floats) -> Floats:
        """1 for each group whose contrast is of the order of the strongest."""
        return (contrasts > FLAT * np.quantile(self._recent[:, 0], 0.9)).astype(np.float64)

    def wrong_and_right(self) -> tuple[float, float] | None:
        """The usual lowest and highest reward in the groups that have the most contrast."""
        strong = self._strong()
        return (float(np.median(strong[:, 1])), float(np.median(strong[:, 2]))) if len(strong) else None

    def scatter_of_right(self) -> float:
        """The interquartile range of those groups' highest rewards, over the usual range within one of them."""
        _, lowest, highest = self._strong().T
        return float(np.ptp(np.quantile(highest, [0.25, 0.75])) / np.median(highest - lowest))

    def _strong(self) -> Floats:
        """The third of groups that have the most contrast, less those that hold only partial credit.

        Such a group's rewards both range little and stay low. Either test alone is misled, by outliers or by offsets.
        """
        third: Floats = self._recent[self.ranks(self._recent[:, 0]) > 2 / 3]
        if not len(third):
            return third
        _, lowest, highest = third.T
        gains = highest - lowest, highest - np.median(lowest)
        ranges, reaches = (gain >= FLAT * np.quantile(gain, 0.9) * (1 - ROUNDING) for gain in gains)
        strong: Floats = third[ranges | reaches]
        return strong

    def state(self) -> State:
        return {"recent": self._recent.tolist(), "length_votes": self._length_votes.tolist()}

    def restore(self, state: State) -> None:
        self._recent = np.array(state["recent"], dtype=np.float64).reshape(-1, 3)
        self._length_votes = np.array(state["length_votes"])
