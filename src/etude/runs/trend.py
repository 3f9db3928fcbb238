"""Where a run's main figure is going, with its noise taken into account."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import pairwise

from etude.runs.accuracy import evaluations, figure_text
from etude.runs.comparison import estimate
from etude.types import Row

SOLVED_ACCURACY, SOLVED_LOSS = 0.95, 0.01
# A shorter run is never said to have levelled off. The first is for one whose metrics show why it cannot learn.
LEAST_STUCK_STEPS, LEAST_STEPS = 10, 30
# The end of a run is compared with its state after this share of its steps.
EARLIER = 2 / 3
# These are shares of a figure's scale: a gain too small to matter, the least fall that counts, and the most gain
# that noise may hide in a run that has levelled off, or that has never risen.
NEGLIGIBLE, LEAST_FALL, HIDDEN_LATE, HIDDEN_EVER = 0.01, 0.03, 0.05, 0.15
# Those two limits are doubled if at least this many points agree that the figure is not rising.
STEADY_POINTS = 4
# The best of several evaluations is flattered by chance, so a fall from it must be this many margins.
FALL_MARGINS = 1.5
# A held-out loss has no interval, so it is taken to be uncertain by this share of itself, and by these nats.
LOSS_SHARE, LOSS_NATS = 0.02, 0.002
# Training batches are averaged over this many stretches of at least so many steps. The first stretch is kept short.
STRETCHES, LEAST_STRETCH, FIRST_STRETCH = 6, 3, 10
LOWER_IS_BETTER = ("loss", "teacher_kl")


@dataclass(frozen=True)
class Point:
    """One measurement of a figure, with its 95% interval."""

    step: int
    when: str
    value: float
    low: float
    high: float
    scores: Sequence[float | None] = ()
    """Each held-out problem's own figure, where the run stored those."""


@dataclass(frozen=True)
class Change:
    """The change between two points. `gain` is positive if the figure got better."""

    start: Point
    end: Point
    gain: float
    margin: float
    """Half of the gain's 95% interval."""
    scale: float

    @property
    def upper(self) -> float:
        """The largest gain that noise could hide."""
        return self.gain + self.margin

    @property
    def is_gain(self) -> bool:
        return self.gain > max(self.margin, NEGLIGIBLE * self.scale)

    @property
    def is_fall(self) -> bool:
        return -self.gain > max(FALL_MARGINS * self.margin, LEAST_FALL * self.scale)

    @property
    def is_nil(self) -> bool:
        """Whether it does not even hint at a gain."""
        return self.gain <= max(self.margin / 2, NEGLIGIBLE * self.scale)


@dataclass(frozen=True)
class Curve:
    """A figure over a run, from held-out problems or from the training batches."""

    figure: str
    is_held_out: bool
    points: list[Point]
    scale: float
    """The size of a large change in the figure."""
    since: int = 0
    """The step after which it begins."""

    def change(self, start: Point) -> Change:
        """The change from a point to the last."""
        end = self.points[-1]
        lower, higher = sorted((start, end), key=lambda point: point.value)
        margin = paired_margin(start.scores, end.scores, self.scale)
        if margin is None:  # Newcombe's interval, which is wider, since it takes the two to be independent.
            margin = math.hypot(lower.high - lower.value, higher.value - higher.low)
        return Change(start, end, self._merit(end) - self._merit(start), margin, self.scale)

    def from_best(self, until: float = math.inf) -> Change:
        """The change from the best earlier point, of those up to the step `until`."""
        return self.change(max((p for p in self.points[:-1] if p.step <= until), key=self._merit))

    def lately(self) -> Change | None:
        """The change over about the last third of the run, if a point after the first is early enough."""
        if not (earlier := [p for p in self.points[1:-1] if p.step <= self.since + math.ceil(EARLIER * self.steps)]):
            return None
        # Climbing out of a dip is no progress.
        late, best = self.change(earlier[-1]), self.from_best(earlier[-1].step)
        return best if late.gain - best.gain > FALL_MARGINS * best.margin else late

    def is_steady(self, share: float, margin: float) -> bool:
        """Whether there are several points after this share of the run, and a line through them hardly rises."""
        points = [point for point in self.points if point.step >= self.since + share * self.steps]
        if len(points) < STEADY_POINTS:
            return False
        slope, _ = statistics.linear_regression([point.step for point in points], list(map(self._merit, points)))
        return slope * (points[-1].step - points[0].step) <= margin / 3

    @property
    def steps(self) -> int:
        return self.points[-1].step - self.since

    @property
    def is_solved(self) -> bool:
        last = self.points[-1].value
        if self.figure == "loss":
            return self.is_held_out and last <= SOLVED_LOSS
        return self.figure == "accuracy" and last >= SOLVED_ACCURACY

    def text(self, point: Point) -> str:
        return f"{figure_text(self.figure, point.value)} {point.when}"

    def _merit(self, point: Point) -> float:
        return -point.value if self.figure in LOWER_IS_BETTER else point.value


class Direction(Enum):
    SOLVED = auto()
    WORSE = auto()
    IMPROVING = auto()
    LEVEL = auto()
    """It gained, and has stopped."""
    FLAT = auto()
    """It never gained."""
    SHORT = auto()
    UNCLEAR = auto()


def paired_margin(before: Sequence[float | None], after: Sequence[float | None], span: float) -> float | None:
    """The margin of the mean change in the same problems' scores, which lie within `span` of each other.

    A whole rise and a whole fall are added, so that a few problems that happen to agree do not look certain.
    """
    if len(before) != len(after):
        return None
    changes = [new - old for old, new in zip(before, after, strict=True) if old is not None and new is not None]
    return float(estimate([*changes, span, -span])["margin"]) if changes else None


def direction_of(curve: Curve, lately: Change | None, is_stuck: bool) -> Direction:
    """`lately` is the run's latest change, and `is_stuck` whether its metrics show why it cannot learn."""
    if curve.is_solved:
        return Direction.SOLVED
    if len(curve.points) < 2:
        return Direction.SHORT
    if curve.from_best().is_fall:
        return Direction.WORSE
    whole = curve.change(curve.points[0])
    if lately and lately.is_gain and whole.gain > 0:
        return Direction.IMPROVING
    if curve.steps < (LEAST_STUCK_STEPS if is_stuck else LEAST_STEPS):
        return Direction.SHORT
    if not whole.is_gain:
        most = HIDDEN_EVER * whole.scale * (1 + curve.is_steady(0, whole.margin))
        is_flat = whole.upper <= HIDDEN_LATE * whole.scale or (whole.is_nil and (is_stuck or whole.upper <= most))
        return Direction.FLAT if is_flat else Direction.UNCLEAR
    if not (lately and lately.is_nil):
        return Direction.UNCLEAR
    # At its mean pace, the run would have made a third of its gain in that time.
    most = lately.scale * max(HIDDEN_LATE, whole.gain / whole.scale * (1 - EARLIER))
    most *= 1 + curve.is_steady(1 - EARLIER, whole.margin)
    return Direction.LEVEL if is_stuck or lately.upper <= most else Direction.UNCLEAR


def held_out_curve(rows: list[Row], scores: Mapping[int, Row]) -> Curve | None:
    """Held-out accuracy, or else reward, or else loss. `scores` has the rows of held_out_scores.jsonl by step."""
    figure = next((name for name in ("accuracy", "reward", "loss") if evaluations(rows, name=name)), None)
    if figure is None:
        return None
    points = []
    for row in evaluations(rows, name=figure):
        value, own = row[f"eval_{figure}"], scores.get(row["step"], {}).get(figure, ())
        if figure == "loss":
            bounds = [value * (1 - LOSS_SHARE) - LOSS_NATS, value * (1 + LOSS_SHARE) + LOSS_NATS]
        else:
            bounds = (figure == "accuracy" and row.get("eval_pass@1_interval")) or [-math.inf, math.inf]
        points.append(Point(row["step"], f"at step {row['step']}", value, bounds[0], bounds[1], own))
    seen = [score for point in points for score in (point.value, *point.scores) if score is not None]
    scale = {"accuracy": 1.0, "reward": max(seen) - min(seen), "loss": points[-1].value}[figure]
    return Curve(figure, True, points, scale or 1.0)


def training_curve(rows: list[Row], figure: str) -> Curve | None:
    """A figure's means over stretches of the training batches, whose noise is their scatter from step to step."""
    if len(rows := evaluations(rows, "", figure)) < LEAST_STRETCH:
        return None
    count = min(STRETCHES, len(rows) // LEAST_STRETCH)
    stretches = [rows[start:end] for start, end in pairwise(len(rows) * n // count for n in range(count + 1))]
    points = []
    for stretch in (stretches[0][:FIRST_STRETCH], *stretches[1:]):
        values, last = [row[figure] for row in stretch], stretch[-1]["step"]
        mean, margin = statistics.fmean(values), estimate(values)["margin"]
        points.append(Point(last, f"over steps {stretch[0]['step']} to {last}", mean, mean - margin, mean + margin))
    # A batch's mean varies less than single problems do, so its range understates the figure's.
    spread = 2 * (max(row[figure] for row in rows) - min(row[figure] for row in rows))
    return Curve(figure, False, points, 1.0 if figure == "accuracy" else spread or 1.0, rows[0]["step"] - 1)
