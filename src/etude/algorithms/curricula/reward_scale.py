"""Reads each group's success rate from its rewards alone, whatever their scale, offset, noise or charge for length.

A group's contrast is the standard deviation of its rewards, less what noise and length explain. The recent groups with
the most contrast show what a wrong reply and a right one earn. With rewards of 0 and 1, all of this gives the mean.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from etude.algorithms.curricula.selection import DECAY, Floats
from etude.types import Group, State

# The scale is read from this many recent groups.
WINDOW = 256
# A group follows length if a rising or a falling fit leaves under this share of its variance.
UNEXPLAINED = 0.1
# By chance as many would rise as fall, so length is taken to be paid for once this share go one way.
LENGTH_MAJORITY = 0.7
# A group is flat if its contrast is under this share of the ninth decile's.
FLAT = 0.5
# Relative differences this small are rounding.
ROUNDING = 1e-6
# A success may fall short of a right reply's reward by this share of its lead over a wrong one's.
NEARLY_RIGHT = 0.1
# It may fall further short by this many standard deviations of the reward's noise.
NOISE_MARGIN = 3
# A flat group's mean reward may fall short of a success by this many of the group's standard deviations.
FLAT_MARGIN = 2
# Problems' rewards cannot be compared if the interquartile range of right replies' rewards is over this share of a
# group's range, as with a reward model. A flat group then counts as unsolved, and any other as half solved.
MAX_SCATTER = 0.3


class RewardScale:
    """Recent groups' contrasts and extreme rewards, which stand in for the reward's unknown scale."""

    def __init__(self) -> None:
        self._recent: Floats = np.empty((0, 3))
        """Each group's contrast, lowest reward and highest reward."""
        self._length_votes: Floats = np.zeros(2)
        """Decayed counts of the groups whose rewards fell with length, and of those whose rewards rose."""

    def success_rates(self, groups: Sequence[Group]) -> Floats | None:
        """Take in scored groups, and return each one's share of right replies, or None if no rewards have differed.

        Partial credit is no success, or problems that are out of reach would seem half solved.
        """
        contrasts = self._remember(groups)
        if not len(strongest := self._strongest()):
            return None
        _, lowest, highest = strongest.T
        is_flat = contrasts <= FLAT * np.quantile(self._recent[:, 0], 0.9)
        if np.ptp(np.quantile(highest, [0.25, 0.75])) / np.median(highest - lowest) > MAX_SCATTER:
            return np.where(is_flat, 0.0, 0.5)
        wrong, right = np.median(lowest), np.median(highest)
        enough, halfway = right - NEARLY_RIGHT * (right - wrong), (wrong + right) / 2
        least = max(halfway, enough - NOISE_MARGIN * _reward_noise(groups))
        rates = []
        for group, flat in zip(groups, is_flat, strict=True):
            rewards, weights = np.array(group.rewards), [rollout.weight for rollout in group.scored]
            # Noise is not measured where no reply repeats, so a flat group is also allowed its own spread.
            is_solved = flat and rewards.mean() >= max(halfway, enough - FLAT_MARGIN * rewards.std())
            rates.append(1.0 if is_solved else np.average(rewards >= least, weights=weights))
        return np.array(rates)

    def _remember(self, groups: Sequence[Group]) -> Floats:
        """Add these groups to the recent ones, and return their contrasts."""
        self._length_votes *= DECAY
        for group in groups:
            if np.ptp(rewards := np.array(group.rewards)) and np.ptp(lengths := _lengths(group)):
                level, *ordered = (_unexplained(rewards, lengths, sign) for sign in (0, -1, 1))
                self._length_votes += np.array(ordered) < UNEXPLAINED * level
        falls, rises = (self._length_votes + 1) / (self._length_votes + 1).sum()
        length_sign = int(rises > LENGTH_MAJORITY) - int(falls > LENGTH_MAJORITY)
        rows = np.array([(contrast(group, length_sign), min(group.rewards), max(group.rewards)) for group in groups])
        self._recent = np.concatenate([self._recent, rows])[-max(WINDOW, len(rows)) :]
        return rows[:, 0]

    def _strongest(self) -> Floats:
        """The rows of the third of recent groups that have the most contrast, less those with only partial credit.

        Such a group's rewards both range little and stay low. Either test alone is misled, by outliers or by offsets.
        """
        contrasts = self._recent[:, 0]
        ranks = np.sort(contrasts).searchsorted(contrasts * (1 + ROUNDING)) / len(contrasts)
        third: Floats = self._recent[(contrasts > 0) & (ranks > 2 / 3)]
        if not len(third):
            return third
        _, lowest, highest = third.T
        gains = highest - lowest, highest - np.median(lowest)
        is_wide, is_high = (gain >= FLAT * np.quantile(gain, 0.9) * (1 - ROUNDING) for gain in gains)
        strongest: Floats = third[is_wide | is_high]
        return strongest

    def state(self) -> State:
        return {"recent": self._recent.tolist(), "length_votes": self._length_votes.tolist()}

    def restore(self, state: State) -> None:
        self._recent = np.array(state["recent"], dtype=np.float64).reshape(-1, 3)
        self._length_votes = np.array(state["length_votes"])


def contrast(group: Group, length_sign: int) -> float:
    """The rewards' standard deviation, less what noise explains, and length if it raises (1) or lowers (-1) them."""
    if not (span := float(np.ptp(group.rewards))):
        return 0.0
    rewards = (np.array(group.rewards) - min(group.rewards)) / span
    variance = _unexplained(rewards, _lengths(group), length_sign) - _noise(group, rewards.tolist())
    return span * variance**0.5 if variance > ROUNDING else 0.0


def _lengths(group: Group) -> list[int]:
    return [len(rollout.tokens) for rollout in group.scored]


def _unexplained(rewards: Floats, lengths: Sequence[int], sign: int) -> float:
    """The variance around the best fit that rises (1) or falls (-1) with length, in any shape, or is level (0)."""
    from scipy.optimize import isotonic_regression

    fitted = np.full(len(rewards), rewards.mean())
    if sign:
        _, places, counts = np.unique(lengths, return_inverse=True, return_counts=True)
        means = np.bincount(places, rewards) / counts
        fitted = isotonic_regression(means, weights=counts, increasing=sign > 0).x[places]
    return float(np.square(rewards - fitted).sum()) / (len(rewards) - 1)


def _noise(group: Group, rewards: Sequence[float]) -> float:
    """The variance of the rewards among the group's equal replies."""
    by_text = defaultdict(list)
    for rollout, reward in zip(group.scored, rewards, strict=True):
        by_text[rollout.text].append(reward)
    repeats = [same for text, same in by_text.items() if text and len(same) > 1]
    squares = sum(len(same) * float(np.var(same)) for same in repeats)
    return squares / max(1, sum(len(same) - 1 for same in repeats))


def _reward_noise(groups: Sequence[Group]) -> float:
    """The standard deviation among equal replies to a problem, as a median over the groups that have any."""
    repeating = [group for group in groups if len({rollout.text for rollout in group.scored}) < len(group.scored)]
    return float(np.sqrt(np.median([_noise(group, group.rewards) for group in repeating] or [0.0])))
