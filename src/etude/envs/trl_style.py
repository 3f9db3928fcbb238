"""An environment as TRL's `environment_factory` makes it: its public methods are the model's tools."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from etude import plugins
from etude.config import Config
from etude.data.seeded import options_of
from etude.envs.custom import with_first_prompts
from etude.envs.hosting import close_all
from etude.envs.question import QuestionWithTools
from etude.envs.spec import EnvSpec, Traits, has_async
from etude.envs.toolbox import Toolbox, joined_blocks
from etude.envs.world import World
from etude.errors import EtudeError
from etude.protocols import Prompt
from etude.rewards.calling import CALL_SECONDS
from etude.rewards.grader import Grader
from etude.types import Problem

NOT_TOOLS = ("reset", "get_reward", "close")


def is_trl_style(kind: type) -> bool:
    """Its `reset` takes a row's columns as keywords."""
    if not callable(reset := getattr(kind, "reset", None)):
        return False
    parameters = inspect.signature(reset).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return not hasattr(kind, "step") or (takes_any and {"seed", "options", "problem"}.isdisjoint(parameters))


@dataclass(frozen=True)
class Itself:
    """A column's value that reaches a reward as it is, where others are copied."""

    value: Any

    def __deepcopy__(self, memo: Any) -> Any:
        return self.value


def reward_of(kind: type) -> list[Callable[..., Any]]:
    """Its `get_reward`, if it has one, as a reward function with the class's name."""

    def plain(completions: list[Any], environments: list[Any], **_: Any) -> list[Any]:
        return [environment.get_reward() for environment in environments]

    async def awaited(completions: list[Any], environments: list[Any], **_: Any) -> list[Any]:
        return [await environment.get_reward() for environment in environments]

    if not hasattr(kind, "get_reward"):
        return []
    function: Any = awaited if inspect.iscoroutinefunction(kind.get_reward) else plain
    function.__name__ = function.__qualname__ = kind.__name__
    return [function]


class TrlEnv(QuestionWithTools):
    def __init__(self, world: "TrlWorld") -> None:
        self._world, self.instance = world, world.borrow()
        assert world.grader
        super().__init__(world.toolbox_of(self.instance), world.config.tools.rounds, world.grader.context.metrics)

    def reset(self, problem: Problem) -> Any:
        row = options_of(problem)
        opening = self.instance.reset(**row or {})
        asked = problem.messages if problem.has_prompt else [{"role": "user", "content": ""}]
        return _awaited(opening, asked) if inspect.isawaitable(opening) else _appended(opening, asked)

    def close(self) -> None:
        self._world.idle.append(self.instance)


def _appended(opening: Any, asked: list[Any]) -> Prompt:
    if not isinstance(opening := joined_blocks(opening), str | None):
        raise TypeError(f"it returned {opening!r:.60}, and must return text or None")
    return [*asked[:-1], asked[-1] | {"content": asked[-1]["content"] + (opening or "")}]


async def _awaited(opening: Any, asked: list[Any]) -> Prompt:
    return _appended(await opening, asked)


class TrlWorld(World):
    """As in TRL, instances are reused, and reward functions get each episode's in `environments`."""

    needs_prompts, can_try_rewards = False, False

    def __init__(self, config: Config, grader: Grader, factory: Any, kind: type) -> None:
        super().__init__(config, grader)
        if not hasattr(kind, "reset") or isinstance(factory, kind):
            raise EtudeError(f"Give {kind.__name__} as a class with a method `reset`, or a function that makes one.")
        self._kind = kind
        self._make = partial(plugins.construct, factory, config.environment.args, "environment.args")
        self.idle: list[Any] = []
        self._traits = Traits()

    def borrow(self) -> Any:
        return self.idle.pop() if self.idle else self._make()

    def toolbox(self, entries: Sequence[Any]) -> Toolbox:
        self._toolbox = Toolbox(self.config, entries)
        self.idle.append(instance := self.borrow())
        if not (toolbox := self.toolbox_of(instance)).schemas():
            raise EtudeError(f"{self._kind.__name__} has neither a method `step` nor any other to offer as a tool.")
        return toolbox

    def toolbox_of(self, instance: Any) -> Toolbox:
        assert self._toolbox
        names = (name for name, _ in inspect.getmembers(self._kind, inspect.isfunction))
        return self._toolbox.plus([getattr(instance, n) for n in names if n[0] != "_" and n not in NOT_TOOLS])

    def spec(self) -> EnvSpec:
        config = self.config
        return EnvSpec(
            self._kind.__name__,
            partial(TrlEnv, self),
            config.tools.rounds + 1,
            seconds=max(config.reward.timeout or CALL_SECONDS, config.tools.timeout),
            code=self._kind,
            max_failures=config.environment.max_failures,
            graded=lambda env, problem, prompt: _with_environment(replace(problem, prompt=prompt), env.instance),
            is_async=has_async(self._kind, "reset"),
            traits=self._traits,
        )

    def check(self, problems: Sequence[Problem]) -> None:
        super().check([_with_environment(problem, None) for problem in problems])

    def openings(self, problems: list[Problem]) -> list[Problem]:
        return with_first_prompts(self.spec(), problems)

    def close(self) -> None:
        close_all(self.idle, self._kind.__name__)
        self.idle.clear()
        super().close()


def _with_environment(problem: Problem, instance: Any) -> Problem:
    return replace(problem, row=problem.row | {"environments": Itself(instance)})
