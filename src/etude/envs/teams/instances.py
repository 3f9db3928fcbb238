"""Episodes share one `Environment`, unless its `start` keeps an episode's facts in `self`."""

import copy
from collections import Counter
from dataclasses import dataclass
from typing import Any

from etude.envs.teams.protocol import Environment
from etude.types import Problem, copied


@dataclass(frozen=True)
class Situation:
    """An episode's state, and the instance that goes with it."""

    environment: Environment
    state: Any


class Instances:
    def __init__(self, shared: Environment) -> None:
        self._shared = shared
        self._assigned = Counter[str]()
        """How often `start` has set each attribute. What it sets only once, such as a model, belongs to no episode."""

    def start(self, problem: Problem) -> Situation:
        before = dict(vars(self._shared))
        state = self._shared.start(problem)
        self._assigned.update(
            name for name, value in vars(self._shared).items() if name not in before or before[name] is not value
        )
        return Situation(self.fork(self._shared), state)

    def fork(self, environment: Environment) -> Environment:
        if not (facts := [name for name, times in self._assigned.items() if times > 1]):
            return environment
        own = copy.copy(environment)
        vars(own).update(copied({name: value for name, value in vars(environment).items() if name in facts}))
        return own
