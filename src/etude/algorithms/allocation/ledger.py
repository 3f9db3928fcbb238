"""Holds spending to a share of the tokens that finishing everything would have taken."""

from dataclasses import asdict, dataclass

from etude.algorithms.allocation.design import Floats
from etude.types import State

# The share of a debt or saving that the next step makes good, and the most that this may change its allowance by.
REPAID = 0.25
MAX_CHANGE = 0.25


def full_tokens(expected: Floats, lengths: Floats, weights: Floats) -> float:
    """Estimate the tokens of finishing everything. Only the errors of `expected` are weighted, for less noise."""
    return max(float((expected + weights * (lengths - expected)).sum()), float(lengths.sum()))


@dataclass
class Ledger:
    spent: float = 0.0
    full: float = 0.0
    """An unbiased estimate of what finishing everything would have taken."""
    debt: float = 0.0
    """The tokens that earlier steps spent over their budgets, or under them if it is negative."""

    def allowance(self, fair: float) -> float:
        """The tokens that a step may spend: its `fair` share, corrected for earlier steps' overspending or saving."""
        return fair - max(-MAX_CHANGE * fair, min(MAX_CHANGE * fair, REPAID * self.debt))

    def record(self, spent: float, full: float, share: float | None) -> dict[str, float]:
        """Add a step's tokens, and return its metrics. `share` is the step's budget, or None if it had none."""
        self.spent += spent
        self.full += full
        if share is not None:
            # A long stretch in which the share was out of reach is not made good afterwards.
            most = 4 * share * max(full, spent)
            self.debt = max(-most, min(most, self.debt + spent - share * full))
        return {
            "allocation/spent": spent / max(full, spent, 1),
            "allocation/spent_so_far": self.spent / max(self.full, 1),
        }

    def state(self) -> State:
        return {"ledger": asdict(self)}

    def restore(self, state: State) -> None:
        vars(self).update(state["ledger"])
