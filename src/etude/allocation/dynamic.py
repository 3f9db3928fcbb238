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
        groups: list[Group] = []
        kept = 0
        while kept < self._problems and len(groups) < self._most:
            # Enough to fill the batch at the rate so far. Any surplus is paid for, so it is used.
            wanted = math.ceil((self._problems - kept) * (len(groups) + 1) / (kept + 1))
            count = min(wanted, self._problems, self._most - len(groups))
            for group in Full(count, self._group).collect(draw, environment, engine):
                group.dropped = len({rollout.reward for rollout in group.rollouts} - {None}) < 2
                kept += not group.dropped
                groups.append(group)
        self.metrics = {"allocation/groups_drawn": len(groups), "allocation/groups_kept": kept}
        return groups

    def state(self) -> State:
        return {}

    def restore(self, state: State) -> None:
        """It learns nothing, so it saves nothing."""
