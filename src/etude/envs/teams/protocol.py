"""What a team plays in."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from etude.protocols import Observation
from etude.sandbox import Sandbox
from etude.types import Problem


@dataclass(frozen=True)
class Outcome:
    """What one reply does. Its reward is `team.alpha` × `team` + `local`."""

    state: Any
    team: float = 0.0
    """A reward that is the same for all of a role's candidates teaches that role nothing."""
    local: float = 0.0
    done: bool = False
    success: bool | None = None
    """As in `etude.Step`: whether the problem is solved, if the episode should end here."""


class Environment:
    """Subclass it, name the `roles`, and write `start`, `prompt` and `step`. Keep an episode's facts in its state."""

    roles: Sequence[str] = ()
    """The roles, in the order in which they move in each turn."""
    solo: str | None = None
    """The role that plays when one agent plays alone. By default, the last."""
    runs_code = False
    """Whether `step` uses `self.sandbox`. Then isolation is checked at the start, and steps run in threads."""

    sandbox: Sandbox = Sandbox()
    """Etude sets it. `self.sandbox.run(code, stdin)` gives the program's `output`, and its `error` or None."""
    alone = False
    """Etude sets it: whether the solo role is playing without its teammates."""

    def start(self, problem: Problem) -> Any:
        """The first state. `problem` has `prompt`, `answer`, and every column in `row`."""
        raise NotImplementedError

    def prompt(self, state: Any, role: str) -> Observation:
        """The whole prompt that a role is shown in this state. It may hold images."""
        raise NotImplementedError

    def step(self, state: Any, role: str, reply: str) -> Outcome:
        """Play a role's reply. `state` is a copy, and may be changed. Equal replies in one state share one call."""
        raise NotImplementedError

    def demonstrate(self, state: Any, role: str) -> str | None:
        """Optional: a good reply, for a warm start to imitate."""
        return None

    def copy(self, state: Any) -> Any:
        return copy.deepcopy(state)

    def close(self) -> None:
        """Optional: end whatever it started."""
