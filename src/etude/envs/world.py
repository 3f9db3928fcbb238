"""A run's environment with all that lasts as long as the run: its tools, its rewards, and the checks at the start."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from etude.config import Config
from etude.envs.calls import EnvCall, close_all, run_all
from etude.envs.checks import check_models, checked_prompt
from etude.envs.images import loader_for, marked
from etude.envs.question import QUESTION, with_tools
from etude.envs.spec import EnvSpec
from etude.envs.tool_format import CallFormat
from etude.envs.toolbox import Toolbox
from etude.errors import EtudeError
from etude.protocols import Env, Prompt
from etude.rewards.calling import CALL_SECONDS
from etude.rewards.grader import Grader
from etude.types import Demonstrations, Problem
from etude.utils import plugins

if TYPE_CHECKING:
    from etude.models.prompts import Prompter

# A reset may be costly, so only so many are tried. Too long a prompt among the rest is noticed in its step.
TRIED_RESETS = 16


def call_seconds(config: Config) -> float:
    """The time limit on each call to an environment."""
    return config.reward.timeout or CALL_SECONDS


class World:
    """What a job is given of its environment. An adapter whose episodes share something has a subclass."""

    can_try_rewards = True
    """Whether the reward functions can score a reply that no episode led to."""

    def __init__(self, config: Config, grader: Grader | None, spec: EnvSpec = QUESTION) -> None:
        check_models(config.team.models, spec.roles)
        self.config, self.grader, self.loader = config, grader, loader_for(config)
        self._spec = spec if spec is QUESTION else replace(spec, loader=self.loader)
        self.pays, self.needs_prompts = spec.pays, spec.needs_prompts
        self.tools: CallFormat | None = None
        """How the model calls its tools, once its chat template is known."""
        self._toolbox: Toolbox | None = None

    def spec(self) -> EnvSpec:
        if self._toolbox and self.grader and self._spec is QUESTION:
            return with_tools(self._toolbox, self.config.tools.rounds, self.grader.context.metrics)
        return self._spec

    def toolbox(self, entries: Sequence[Any]) -> Toolbox | None:
        """Open the tools that the model is offered. `entries` are what `tools.use` points at."""
        self._toolbox = Toolbox(self.config, entries) if entries or self.config.tools.mcp else None
        return self._toolbox

    def offer_tools(self, toolbox: Toolbox | None, prompter: "Prompter") -> None:
        """Describe any tools in the prompter's prompts, in the format that its chat template allows."""
        self.tools = CallFormat(prompter, toolbox.schemas()) if toolbox else None
        if self._toolbox:
            self._toolbox.model_sees = prompter.sees

    def problems(self, held_out: bool) -> list[Problem]:
        """The problems of an environment that brings its own."""
        return []

    def check(self, problems: Sequence[Problem]) -> None:
        """Refuse problems that could not be played or scored."""
        if self.grader:
            self.grader.check(problems)

    def rehearse(self, problem: Problem) -> None:
        """Try a made-up reply, so that a fault shows before the model loads."""

    def openings(self, problems: list[Problem]) -> list[Problem]:
        """The problems, with the first prompts that a model is shown. One whose reset fails keeps its own prompt."""
        shown, tried, faults = list(problems), problems[:TRIED_RESETS], list[EtudeError]()
        for index, problem in enumerate(tried):
            env = self._spec.make(problem)
            try:
                shown[index] = replace(problem, prompt=self._first_prompt(env, problem))
            except EtudeError as error:
                faults.append(error)
                if len(faults) > (self._spec.max_failures or 0) * len(tried):
                    raise faults[0] from faults[0].__cause__
            finally:
                close_all([env], self._spec.name)
        return shown

    def _first_prompt(self, env: Any, problem: Problem) -> Prompt:
        name, reset = f"{self._spec.name}.reset", partial(plugins.method(env, Env, "reset"), problem.copy())
        [prompt] = run_all([EnvCall(name, problem.place, reset)], self._spec.seconds)
        if prompt is None and not problem.has_prompt:
            raise EtudeError(f"{name} gave no prompt, and {problem.place} has none. Return one, or set data.train.")
        if prompt is None:
            return problem.prompt
        return checked_prompt(marked(prompt, self.loader, f"{name}, on {problem.place}"), name, problem.place)

    def demonstrations(self, problems: Sequence[Problem]) -> Demonstrations:
        """The environment's own good replies to these problems, for a warm start."""
        raise EtudeError("warm_start.data has no column 'completion'. Name it with warm_start.completion=NAME.")

    def roles(self, alone: bool) -> AbstractContextManager[None]:
        """Within this, a team's solo role plays alone, or all its roles play."""
        return nullcontext()

    def close(self) -> None:
        if self._toolbox:
            self._toolbox.close()
        if self.grader:
            self.grader.close()
