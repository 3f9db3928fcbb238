"""Intervals for rates of success that were measured on a few seeds."""

import math
import statistics
from collections.abc import Sequence

NORMAL = statistics.NormalDist().inv_cdf(0.975)


def _student(freedom: float) -> float:
    """The t distribution's counterpart of NORMAL."""
    from scipy.stats import t

    return float(t.ppf(0.975, freedom))


def rate_interval(by_seed: Sequence[float], episodes: int) -> list[float]:
    """A 95% interval for the mean over seeds, within 0 and 1.

    It is Wilson's, on as many independent episodes as would vary as much as the seeds do (Korn and Graubard 1998).
    """
    seeds, rate = len(by_seed), statistics.fmean(by_seed)
    count = float(seeds * episodes)
    if seeds > 1 and (variance := statistics.variance(by_seed) / seeds):
        count = min(count, rate * (1 - rate) / variance * (NORMAL / _student(seeds - 1)) ** 2)
    pull = NORMAL**2 / count
    centre, reach = rate + pull / 2, math.sqrt(pull * rate * (1 - rate) + pull**2 / 4)
    return [min(rate, max(0.0, (centre - reach) / (1 + pull))), max(rate, min(1.0, (centre + reach) / (1 + pull)))]


def _welch_margin(ours: Sequence[float], theirs: Sequence[float]) -> float:
    """Half the 95% t interval for the difference of two means over seeds."""
    sides = [(statistics.variance(own) / len(own), len(own) - 1) for own in (ours, theirs) if len(own) > 1]
    if not (variance := sum(own for own, _ in sides)):
        return 0.0
    return _student(variance**2 / sum(own**2 / freedom for own, freedom in sides)) * math.sqrt(variance)


def compared(ours: Sequence[float], theirs: Sequence[float], episodes: int) -> str:
    """'better' or 'worse' if both Newcombe's and Welch's 95% intervals for the difference say so, or else 'unclear'.

    Newcombe's alone is too bold for a few seeds near 0 or 1, and Welch's for seeds that happen to agree.
    """
    (low, high), (their_low, their_high) = rate_interval(ours, episodes), rate_interval(theirs, episodes)
    our_rate, their_rate, margin = statistics.fmean(ours), statistics.fmean(theirs), _welch_margin(ours, theirs)
    if our_rate - their_rate > max(margin, math.hypot(our_rate - low, their_high - their_rate)):
        return "better"
    is_behind = their_rate - our_rate > max(margin, math.hypot(high - our_rate, their_rate - their_low))
    return "worse" if is_behind else "unclear"
