"""An installed environment of the `verifiers` library, which plays its episodes as an agent of the chat server."""

import importlib
from functools import cached_property
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import verifiers  # noqa: F401  # So that a missing package is told before a missing environment.

from etude.config import Config
from etude.envs.adapters.verifiers.library import Library, Sets
from etude.envs.agents.world import AgentWorld
from etude.envs.toolbox import Toolbox
from etude.errors import EtudeError, brief
from etude.rewards.grader import Grader
from etude.types import Problem
from etude.utils import plugins

if TYPE_CHECKING:
    from etude.models.prompts import Prompter

# The environment ends its own episodes at `environment.turns`, so that its rubric scores them.
CALLS = 10_000


class VerifiersWorld(AgentWorld):
    def __init__(self, config: Config, grader: Grader | None) -> None:
        arguments = dict(config.environment.args)
        if not isinstance(name := arguments.pop("name", None), str):
            raise EtudeError("environment=verifiers needs an installed environment's name in environment.args.name.")
        if config.data.train is not None or config.data.eval is not None:
            raise EtudeError(f"'{name}' brings its own problems, so remove data.train and data.eval.")
        self._name, self._library = name, _load(name, arguments, config)
        limits = {"max_moves": CALLS, "max_failures": config.environment.max_failures, "section": "environment"}
        super().__init__(config, grader, self._library.play, name=name, score_groups=self._score_groups, **limits)

    def _score_groups(self, groups: Any) -> Any:
        return self._library.score([[session.outcome.result()["played"] for session in group] for group in groups])

    def offer_tools(self, toolbox: Toolbox | None, prompter: "Prompter") -> None:
        super().offer_tools(toolbox, prompter)
        self._library.model_sees = prompter.sees

    def problems(self, held_out: bool) -> list[Problem]:
        if not (held_out or self._sets.train):
            raise EtudeError(f"'{self._name}' has no problems to train on. `etude eval` takes it as it is.")
        return self._sets.held_out if held_out else self._sets.train

    @cached_property
    def _sets(self) -> Sets:
        sets: Sets = plugins.guarded(f"Loading the problems of '{self._name}'", None, self._library.sets)
        return sets

    def close(self) -> None:
        super().close()
        self._library.close()


def _load(name: str, arguments: dict[str, Any], config: Config) -> Library:
    """Load an environment, whose name may be as on the Environments Hub: 'owner/name@version'."""
    package = name.rpartition("/")[2].partition("@")[0].replace("-", "_")
    try:
        module = importlib.import_module(package)
    except Exception as error:  # Its own code runs, and may need an interface that this version lacks.
        raise EtudeError(
            f"Cannot import the environment '{name}' with verifiers {version('verifiers')} ({brief(error)}). "
            "Is it installed? One that has a `load_environment` needs 'verifiers<0.4'."
        ) from error
    if hasattr(module, "load_environment"):
        from etude.envs.adapters.verifiers.classic import Classic

        return Classic(name, module.load_environment, arguments, config)
    from etude.envs.adapters.verifiers.tasksets import Tasksets

    library: Library = plugins.guarded(f"Loading '{name}'", None, Tasksets, name, arguments, config)
    return library


Adapter = VerifiersWorld
