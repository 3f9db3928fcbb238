"""What the states in which episodes ended say about success. The task's test itself is never read."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from etude.discovery.endings import APPROACHES, FALLS, SUCCESSES, TIMEOUTS, stacked
from etude.discovery.proposers.quantities import Quantity
from etude.discovery.simulators.worlds import Fields
from etude.types import Row

# The chance that any of a state's quantities makes a clue by luck.
FALSE_ALARM = 0.2
# A range that holds more of the usual states than this is no clue, however sure.
MOST_COVERED = 0.5
# A fall is blamed on a quantity only if so few of the usual states are as far out.
RARE = 0.1
KEPT, RECENT_STATES = 4, 256


@dataclass(frozen=True)
class Clue:
    """A quantity that lay in a narrow range whenever an episode succeeded, or was about to."""

    quantity: Quantity
    centre: float
    width: float
    span: float
    """The usual distance from `centre`."""
    strength: float


class Clues:
    def __init__(self, quantities: Sequence[Quantity], usual: Fields, endings: Sequence[dict[str, list[Row]]]) -> None:
        """`usual` has states from random play, and `endings` those of any number of policies, the earliest first."""
        self._quantities, self._usual = quantities, usual
        self._states = {
            kind: [state for each in endings for state in each.get(kind, [])][-RECENT_STATES:]
            for kind in (SUCCESSES, APPROACHES, TIMEOUTS, FALLS)
        }
        self.goals, self.approaches = self._ranges(SUCCESSES), self._ranges(APPROACHES)
        """The clearest clues in the last states of successes, and in the states a step before."""
        self.can_fall = bool(self._states[FALLS])
        self.hazards = self._hazards() if self.can_fall else []
        """The quantities that had strayed far from their `centre` when an episode failed early."""

    def _ranges(self, kind: str) -> list[Clue]:
        if (count := len(self._states[kind])) < 2:
            return []
        won, lost, clues = stacked(self._states[kind]), self._states[TIMEOUTS] + self._states[FALLS], []
        others = [self._usual, stacked(lost) if lost else self._usual]
        for quantity in self._quantities:
            values = quantity.read(won)
            low, high, samples = values.min(), values.max(), [quantity.read(fields) for fields in others]
            shares = [(((low <= own) & (own <= high)).sum() + 0.5) / (len(own) + 1) for own in samples]
            # The chance that so many usual states would fall in so narrow a range.
            luck = count * shares[0] ** (count - 1)
            if shares[0] < MOST_COVERED and luck * len(self._quantities) < FALSE_ALARM:
                centre = float(np.median(values))
                centre = 0.0 if quantity.parts and centre < np.median(samples[0]) / 2 else centre
                span, width = float(np.abs(samples[0] - centre).mean()), float(np.abs(values - centre).max())
                clues.append(Clue(quantity, centre, max(width, span / 50), span, -math.log(math.prod(shares))))
        return _strongest(clues)

    def _hazards(self) -> list[Clue]:
        fallen, clues = stacked(self._states[FALLS]), []
        for quantity in self._quantities:
            centre = float(np.median(usual := quantity.read(self._usual)))
            strays, width = np.abs(usual - centre), float(np.median(np.abs(quantity.read(fallen) - centre)))
            if (share := ((strays >= width).sum() + 0.5) / (len(strays) + 1)) < RARE:
                clues.append(Clue(quantity, centre, width, width, -math.log(share)))
        return _strongest(clues)


def _strongest(clues: list[Clue]) -> list[Clue]:
    return sorted(clues, key=lambda clue: -clue.strength)[:KEPT]
