"""DAPO's dynamic sampling: drop the groups whose rewards are all equal, and draw more until the batch is full."""

import math
from collections.abc import Callable

from etude.allocation.full import Full
from etude.types import Engine, Environment, Group, Problem, State


class Dynamic:
    def __init__(self, problems: int, group: int, max_batches: int) -> None:
        self._problems = problems
        self._group = group
        self._most = max_batches * problems
        self.metrics: dict[str, float] = {}

    def collect(self, draw: Callable[[int], list[Problem]], environment: Environment, engine: Engine) -> list[Group]:
        return self.fill(lambda count: Full(count, self._group).collect(draw, environment, engine))

    def fill(self, sample: Callable[[int], list[Group]]) -> list[Group]:
        """`sample` gives the groups of so many new problems. A problem is kept if any of its groups is."""
        groups: list[Group] = []
        kept: set[int] = set()
        drawn = 0
        while len(kept) < self._problems and drawn < self._most:
            # Enough to fill the batch at the rate so far. Any surplus is paid for, so it is used.
            wanted = math.ceil((self._problems - len(kept)) * (drawn + 1) / (len(kept) + 1))
            for group in sample(min(wanted, self._problems, self._most - drawn)):
                drawn += not group.follows
                group.dropped = len({rollout.reward for rollout in group.rollouts} - {None}) < 2
                kept |= set() if group.dropped else {drawn}
                groups.append(group)
        self.metrics = {"allocation/groups_drawn": drawn, "allocation/groups_kept": len(kept)}
        return groups

    def state(self) -> State:
        return {}

    def restore(self, state: State) -> None:
        """It learns nothing, so it saves nothing."""
