"""Successive halving: one seed trains in rungs of doubling length, and at each the worse half of the programs stop."""

import math
import statistics
from collections.abc import Sequence

from etude.config.discovery import Ppo
from etude.discovery.candidates import Candidate
from etude.types import Row

# With fewer earlier programs at a rung than this, a median says too little to stop one.
LEAST_RIVALS = 2
# A rate this far above the best that any program ended with is enough to go on: rivals may peak early and then fall.
CLEAR_LEAD = 0.05


def rungs(settings: Ppo) -> list[int]:
    """The steps after which a program's first seed is evaluated."""
    steps, found = settings.short_steps, []
    while 0 < steps < settings.steps:
        found.append(steps)
        steps *= 2
    return found


def bars(history: Sequence[Candidate]) -> list[float]:
    """The score to reach at each rung that enough earlier programs have reached: their median, or a clear lead."""
    results = [c.result for c in history if c.result and not c.is_barred]
    scores = [result["rungs"] for result in results]
    enough = max((result["success"] for result in results), default=0) + CLEAR_LEAD
    reached = ([own[rung] for own in scores if rung < len(own)] for rung in range(max(map(len, scores), default=0)))
    return [min(statistics.median(rivals), enough) for rivals in reached if len(rivals) >= LEAST_RIVALS]


def changed(before: float, after: float, counts: Sequence[float]) -> int:
    """1 or -1 if a rate of success, over these numbers of episodes, rose or fell by two standard errors. Else 0."""
    if not all(counts):
        return 0
    pooled = (before * counts[0] + after * counts[1]) / sum(counts)
    error = math.sqrt(pooled * (1 - pooled) * (1 / counts[0] + 1 / counts[1]))
    return (after - before > 2 * error) - (before - after > 2 * error)


def curve_points(result: Row) -> list[tuple[float, int]]:
    """The rate of success and the number of episodes, for each period of training in which any ended."""
    return [(rate, count) for rate, count in zip(result["curve"], result["curve_episodes"], strict=True) if count]


def is_rising(result: Row, periods: int = 1) -> bool:
    """Whether the last `periods` of the training curve are clearly above as many before them."""
    points = curve_points(result)
    parts = points[-2 * periods : -periods], points[-periods:]
    counts = [sum(count for _, count in part) for part in parts]
    rates = [
        sum(rate * count for rate, count in part) / (total or 1) for part, total in zip(parts, counts, strict=True)
    ]
    return changed(rates[0], rates[1], counts) > 0
