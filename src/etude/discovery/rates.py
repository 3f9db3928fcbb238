"""Intervals for rates of success that were measured on a few seeds."""

import math
import statistics
from collections.abc import Sequence

from scipy.stats import t

NORMAL = statistics.NormalDist().inv_cdf(0.975)


def rate_interval(by_seed: Sequence[float], episodes: int) -> list[float]:
    """A 95% interval for the mean over seeds, within 0 and 1.

    It is Wilson's, on as many independent episodes as would vary as much as the seeds do (Korn and Graubard 1998).
    """
    seeds, rate = len(by_seed), statistics.fmean(by_seed)
    count = float(seeds * episodes)
    if seeds > 1 and (variance := statistics.variance(by_seed) / seeds):
        count = min(count, rate * (1 - rate) / variance * (NORMAL / t.ppf(0.975, seeds - 1)) ** 2)
    pull = NORMAL**2 / count
    centre, reach = rate + pull / 2, math.sqrt(pull * rate * (1 - rate) + pull**2 / 4)
    return [min(rate, max(0.0, (centre - reach) / (1 + pull))), max(rate, min(1.0, (centre + reach) / (1 + pull)))]


def compared(ours: Sequence[float], theirs: Sequence[float], episodes: int) -> str:
    """'better', 'worse' or 'unclear', by Newcombe's 95% interval for the difference of two rates."""
    (low, high), (their_low, their_high) = rate_interval(ours, episodes), rate_interval(theirs, episodes)
    our_rate, their_rate = statistics.fmean(ours), statistics.fmean(theirs)
    if our_rate - their_rate > math.hypot(our_rate - low, their_high - their_rate):
        return "better"
    return "worse" if their_rate - our_rate > math.hypot(high - our_rate, their_rate - their_low) else "unclear"
