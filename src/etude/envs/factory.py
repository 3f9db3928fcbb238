"""A user's environment, as `environment.use` or `team.use` gives it, and the style that it is written in."""

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Literal

from etude.envs.calls import close_all
from etude.envs.teams.protocol import Environment
from etude.errors import EtudeError
from etude.protocols import Env
from etude.utils import plugins

Style = Literal["env", "state-passing", "gymnasium", "trl"]


class Factory:
    """Makes instances from a class or a function, by calling it, or from an instance, by forking it."""

    def __init__(self, found: Any, arguments: Mapping[str, Any], section: str = "environment") -> None:
        """`arguments` are the constructor's, from the `args` of that section of the settings."""
        self._found, self._arguments, self._setting = found, arguments, f"{section}.args"
        is_function = callable(found) and not inspect.isclass(found) and not hasattr(found, "step")
        self.is_instance = not (is_function or inspect.isclass(found))
        if arguments and self.is_instance:
            raise EtudeError(f"{section}.args are for a class, and {section}.use is an object that is already made.")
        self.kind: type = self.peek(type) if is_function else plugins.class_of(found)
        self.name = self.kind.__name__

    def make(self) -> Any:
        """An instance that shares nothing with any other."""
        if self.is_instance:
            return plugins.guarded(f"{self.name}.fork", None, plugins.method(self._found, Env, "fork"))
        return plugins.construct(self._found, copy.deepcopy(self._arguments), self._setting)

    def make_shared(self) -> Any:
        """An instance for many episodes, which has the very objects that the user gave."""
        return self._found if self.is_instance else plugins.construct(self._found, self._arguments, self._setting)

    def peek(self, read: Callable[[Any], Any]) -> Any:
        """Read what only an instance can tell, from one that is made for that and closed."""
        env = self.make()
        try:
            return read(env)
        finally:
            close_all([env], type(env).__name__)

    @property
    def style(self) -> Style:
        """A base class of Etude's decides. Gymnasium's style and TRL's have none, so `reset` and `step` tell."""
        if issubclass(self.kind, Environment):
            return "state-passing"
        if issubclass(self.kind, Env) or not callable(reset := getattr(self.kind, "reset", None)):
            return "env"
        parameters = inspect.signature(reset).parameters
        if not hasattr(self.kind, "step"):
            return "trl"
        if "seed" in parameters or "options" in parameters:
            return "gymnasium"
        takes_a_row = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        return "trl" if takes_a_row and "problem" not in parameters else "env"
