"""Finish every rollout of every group."""

from collections.abc import Callable

from etude.types import Engine, Environment, Group, Problem, State, rollouts_of


class Full:
    def __init__(self, problems: int, group: int) -> None:
        self._problems = problems
        self._group = group
        self.metrics: dict[str, float] = {}

    def collect(self, draw: Callable[[int], list[Problem]], environment: Environment, engine: Engine) -> list[Group]:
        groups = environment.open(draw(self._problems), self._group)
        engine.generate(rollouts_of(groups), environment.sampling)
        environment.score(groups)
        return groups

    def state(self) -> State:
        return {}

    def restore(self, state: State) -> None:
        """It learns nothing, so it saves nothing."""
