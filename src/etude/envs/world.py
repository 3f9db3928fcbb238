"""What a run's episodes are played in, and scored by."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

from etude.config import Config
from etude.envs.custom import check_models, custom_spec, with_first_prompts
from etude.envs.gym_style import is_gym_style
from etude.envs.question import QUESTION, with_tools
from etude.envs.spec import EnvSpec
from etude.envs.teams.guarded import GuardedEnvironment
from etude.envs.tool_format import CallFormat
from etude.envs.toolbox import Toolbox
from etude.errors import EtudeError
from etude.rewards.calling import CALL_SECONDS
from etude.rewards.grader import Grader
from etude.types import Demonstrations, Problem


class World:
    """Questions, with any tools, for the reward functions to score."""

    needs_prompts = True
    """Whether each row must have a prompt."""
    pays = False
    """Whether the environment pays. Any reward functions then add to that."""
    can_try_rewards = True
    """Whether its reward functions can score a reply that no episode led to."""

    def __init__(self, config: Config, grader: Grader | None) -> None:
        self.config, self.grader = config, grader
        self.tools: CallFormat | None = None
        """Set once the model's chat template is known."""
        self._toolbox: Toolbox | None = None

    def toolbox(self, entries: Sequence[Any]) -> Toolbox | None:
        """The tools that the model is offered. `entries` are what `tools.use` points at."""
        self._toolbox = Toolbox(self.config, entries) if entries or self.config.tools.mcp else None
        return self._toolbox

    def spec(self) -> EnvSpec:
        if self._toolbox and self.grader:
            return with_tools(self._toolbox, self.config.tools.rounds, self.grader.context.metrics)
        return QUESTION

    def problems(self, held_out: bool) -> list[Problem]:
        """The problems of an environment that brings its own."""
        return []

    def check(self, problems: Sequence[Problem]) -> None:
        if self.grader:
            self.grader.check(problems)

    def rehearse(self, problem: Problem) -> None:
        """Try a made-up reply, so that a fault shows before the model loads."""

    def openings(self, problems: list[Problem]) -> list[Problem]:
        """Each problem, with the first prompt that a model is shown."""
        return problems

    def demonstrations(self, problems: Sequence[Problem]) -> Demonstrations:
        raise EtudeError("warm_start.data has no column 'completion'. Name it with warm_start.completion=NAME.")

    def roles(self, alone: bool) -> AbstractContextManager[None]:
        """Within this, a team's solo role plays alone, or all play."""
        return nullcontext()

    def close(self) -> None:
        if self._toolbox:
            self._toolbox.close()
        if self.grader:
            self.grader.close()


class CustomWorld(World):
    """A user's `Env`, or an environment in Gymnasium's style."""

    pays = True

    def __init__(self, config: Config, grader: Grader | None, found: Any, kind: type) -> None:
        super().__init__(config, grader)
        team, settings = config.team, config.team if config.team.use else config.environment
        seconds = config.reward.timeout or CALL_SECONDS
        self._spec = custom_spec(
            found, settings.args, settings.turns, seconds, bool(team.use), config.environment.max_failures, kind
        )
        self.needs_prompts = not is_gym_style(kind)
        if team.method == "single" or team.alpha != 1:
            key = "team.method=single" if team.method == "single" else "team.alpha"
            raise EtudeError(f"{key} needs a subclass of etude.teams.Environment, and {self._spec.name} is an Env.")
        check_models(team.models, self._spec.roles)

    def spec(self) -> EnvSpec:
        return self._spec

    def openings(self, problems: list[Problem]) -> list[Problem]:
        return with_first_prompts(self._spec, problems)


class TeamWorld(World):
    pays = True

    def __init__(self, config: Config, found: Any) -> None:
        super().__init__(config, None)
        self._environment = GuardedEnvironment(config, found)

    def spec(self) -> EnvSpec:
        return self._environment.spec()

    def check(self, problems: Sequence[Problem]) -> None:
        self._environment.check(problems)

    def rehearse(self, problem: Problem) -> None:
        self._environment.rehearse(problem)

    def openings(self, problems: list[Problem]) -> list[Problem]:
        prompts = self._environment.first_prompts(problems)
        return [replace(problem, prompt=prompt) for problem, prompt in zip(problems, prompts, strict=True)]

    def demonstrations(self, problems: Sequence[Problem]) -> Demonstrations:
        return self._environment.demonstrations(problems)

    def roles(self, alone: bool) -> AbstractContextManager[None]:
        return self._environment.playing(alone)

    def close(self) -> None:
        self._environment.close()
