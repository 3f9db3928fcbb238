"""An export's held-out scores beside the run's, and whether it has lost what the run gained."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from etude.runs.accuracy import accuracy_text, figure_text
from etude.types import Rollout, Row

# A fall counts if it is beyond noise at this one-sided level, is over this share of the run's figure,
# and is over this share of the run's gain.
Z_95, LEAST_FALL, LOST_SHARE = statistics.NormalDist().inv_cdf(0.95), 0.01, 0.25
# With no clear gain to measure a fall by, only one of so many standard errors fails an export.
CLEAR_ERRORS = 3
SIGNS = {"accuracy": 1, "reward": 1, "loss": -1}


@dataclass(frozen=True)
class Outcome:
    """What is kept of one rollout."""

    tokens: tuple[int, ...]
    scores: dict[str, float | None]

    @classmethod
    def of(cls, rollout: Rollout) -> "Outcome":
        return cls(tuple(rollout.tokens), {"accuracy": float(bool(rollout.correct)), "reward": rollout.reward})

    def repeats(self, other: "Outcome") -> bool:
        return bool(self.tokens) and self.tokens == other.tokens


@dataclass(frozen=True)
class Score:
    """A model's results on the check's problems."""

    figures: Row
    """The figures that `etude eval` prints."""
    outcomes: list[list[Outcome]]
    """Each problem's rollouts."""

    def text(self, name: str) -> str:
        return accuracy_text(self.figures, "") if name == "accuracy" else f"{self.figures[name]:.3g}"


@dataclass(frozen=True)
class Check:
    """The export and the run's own weights, on the same problems with the same seeds."""

    export: Score
    run: Score
    base: Score | None = None
    """The model that the run began with. It is measured only if the export has fallen."""

    @property
    def names(self) -> list[str]:
        """The figures that both have."""
        return [name for name in SIGNS if None not in (self.export.figures.get(name), self.run.figures.get(name))]

    def _pairs(self) -> list[list[tuple[Outcome, Outcome]]]:
        return [list(zip(*pair, strict=True)) for pair in zip(self.export.outcomes, self.run.outcomes, strict=True)]

    def summary(self) -> str:
        same = statistics.fmean(ours.repeats(theirs) for pairs in self._pairs() for ours, theirs in pairs)
        parts = [f"{name} {self.export.text(name)}, against the run's {self.run.text(name)}" for name in self.names]
        parts.append(f"{same:.0%} of its replies are the same as the run's")
        return f"The export, on {len(self.run.outcomes)} held-out problems: {'; '.join(parts)}."

    def _fall(self, name: str) -> tuple[float, float]:
        """How far the export's figure is below the run's, and the standard error of that."""
        if name == "loss":
            return self.export.figures[name] - self.run.figures[name], 0.0
        falls = [statistics.fmean(_falls(pairs, name) or [0.0]) for pairs in self._pairs()]
        return statistics.fmean(falls), statistics.pstdev(falls) / math.sqrt(len(falls))

    @property
    def fallen(self) -> list[str]:
        """The figures in which the export is behind the run by more than noise."""
        return [
            name
            for name in self.names
            for fall, error in [self._fall(name)]
            if fall > max(Z_95 * error, LEAST_FALL * abs(self.run.figures[name]))
        ]

    def failure(self) -> str | None:
        """The sentence that says what the export has lost, if that is enough to fail it."""
        for name in self.fallen:
            ours, theirs = self.export.figures[name], self.run.figures[name]
            before = self.base.figures.get(name) if self.base else None
            figures = f"its {name} is {_text(name, ours)}, against the run's {_text(name, theirs)}"
            (fall, error), gain = self._fall(name), 0 if before is None else SIGNS[name] * (theirs - before)
            if before is None or gain <= Z_95 * error:
                if fall > CLEAR_ERRORS * error:
                    return f"The export is worse than the run, beyond noise: {figures}."
            elif (share := fall / gain) > LOST_SHARE:
                lost = "all" if share >= 1 else f"{share:.0%}"
                return f"The export has lost {lost} of the run's gain: {figures}, and {_text(name, before)} untrained."
        return None


def _falls(pairs: Sequence[tuple[Outcome, Outcome]], name: str) -> list[float]:
    """Each scored pair's difference. One reply that a noisy reward scores differently twice is no difference."""
    scores = ((ours.repeats(theirs), ours.scores[name], theirs.scores[name]) for ours, theirs in pairs)
    return [0.0 if same else high - low for same, low, high in scores if low is not None and high is not None]


def _text(name: str, value: float) -> str:
    return figure_text("accuracy" if name == "accuracy" else "reward", value)
