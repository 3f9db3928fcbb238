"""Rollouts that someone is waiting for, as a server's are."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from etude.types import Rollout, Sampling


@dataclass(slots=True, eq=False, kw_only=True)
class LiveRollout(Rollout):
    """A rollout that has its own settings for sampling, and is told of its tokens as they come."""

    sampling: Sampling

    def on_tokens(self) -> bool:
        """Called by an in-process engine after it adds tokens. A false result ends the rollout there."""
        return True


Arrivals = Callable[[Callable[[LiveRollout], bool]], Sequence[LiveRollout]]
"""Gives the rollouts that have arrived since its last call, in order, up to the first that its argument refuses."""
