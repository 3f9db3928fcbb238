"""An environment as TRL's `environment_factory` makes it: its public methods are the model's tools."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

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
from etude.types import Problem, Row
from etude.utils import plugins

NOT_TOOLS = ("reset", "get_reward", "close")
ROUTE = "environment"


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


def reward_of(kind: Any) -> list[Callable[..., Any]]:
    """Its `get_reward`, if it has one, as a reward function with the class's name. It skips other classes' episodes."""

    def plain(completions: list[Any], environments: list[Any], **_: Any) -> list[Any]:
        return [each.get_reward() if type(each) is kind else None for each in environments]

    async def awaited(completions: list[Any], environments: list[Any], **_: Any) -> list[Any]:
        return [await each.get_reward() if type(each) is kind else None for each in environments]

    if not hasattr(kind, "get_reward"):
        return []
    function: Any = awaited if inspect.iscoroutinefunction(kind.get_reward) else plain
    function.__name__ = function.__qualname__ = kind.__name__
    return [function]


class Pool:
    """The instances of one environment that no episode is using."""

    def __init__(self, config: Config, factory: Any, kind: type) -> None:
        if not hasattr(kind, "reset") or isinstance(factory, kind):
            raise EtudeError(f"Give {kind.__name__} as a class with a method `reset`, or a function that makes one.")
        self.kind = kind
        self._make = partial(plugins.construct, factory, config.environment.args, "environment.args")
        self.idle: list[Any] = []

    def borrow(self) -> Any:
        return self.idle.pop() if self.idle else self._make()

    def tools_of(self, instance: Any) -> list[Callable[..., Any]]:
        names = (name for name, _ in inspect.getmembers(self.kind, inspect.isfunction))
        return [getattr(instance, name) for name in names if name[0] != "_" and name not in NOT_TOOLS]


class TrlEnv(QuestionWithTools):
    def __init__(self, world: "TrlWorld", problem: Problem | None = None) -> None:
        """It is given the problem if that chooses the environment."""
        self._pool, self._is_routed = world.pools[_route(problem) if problem else None], problem is not None
        self.instance = self._pool.borrow()
        assert world.grader
        toolbox = world.shared.plus(self._pool.tools_of(self.instance))
        super().__init__(toolbox, world.config.tools.rounds, world.grader.context.metrics)

    def reset(self, problem: Problem) -> Any:
        row = options_of(problem) or {}
        opening = self.instance.reset(**{key: row[key] for key in row if key != ROUTE or not self._is_routed})
        asked = problem.messages if problem.has_prompt else [{"role": "user", "content": ""}]
        return _awaited(opening, asked) if inspect.isawaitable(opening) else _appended(opening, asked)

    def close(self) -> None:
        self._pool.idle.append(self.instance)


def _appended(opening: Any, asked: list[Any]) -> Prompt:
    if not isinstance(opening := joined_blocks(opening), str | None):
        raise TypeError(f"it returned {opening!r:.60}, and must return text or None")
    return [*asked[:-1], asked[-1] | {"content": asked[-1]["content"] + (opening or "")}]


async def _awaited(opening: Any, asked: list[Any]) -> Prompt:
    return _appended(await opening, asked)


class TrlWorld(World):
    """As in TRL, instances are reused, and reward functions get each episode's in `environments`."""

    needs_prompts, can_try_rewards = False, False

    def __init__(self, config: Config, grader: Grader, pools: Mapping[Any, Pool]) -> None:
        """A row's `environment` column is its key in `pools`, unless there is only None."""
        super().__init__(config, grader)
        self.pools, self._is_routed = pools, None not in pools
        self._schemas: dict[Any, list[Row]] = {}
        self._traits = Traits()

    def toolbox(self, entries: Sequence[Any]) -> Toolbox:
        """Of several, the one with the longest description, since prompts are measured with it."""
        self._toolbox = self.shared = Toolbox(self.config, entries)
        toolboxes = {}
        for name, pool in self.pools.items():
            pool.idle.append(instance := pool.borrow())
            toolboxes[name] = self.shared.plus(pool.tools_of(instance))
            if not self._schemas.setdefault(name, toolboxes[name].schemas()):
                raise EtudeError(f"{pool.kind.__name__} has neither a method `step` nor any other to offer as a tool.")
        return toolboxes[max(toolboxes, key=lambda name: len(str(self._schemas[name])))]

    def spec(self) -> EnvSpec:
        config, kinds = self.config, [pool.kind for pool in self.pools.values()]
        return EnvSpec(
            "/".join(kind.__name__ for kind in kinds),
            partial(TrlEnv, self),
            config.tools.rounds + 1,
            seconds=max(config.reward.timeout or CALL_SECONDS, config.tools.timeout),
            code=None if self._is_routed else kinds[0],
            max_failures=config.environment.max_failures,
            graded=lambda env, problem, prompt: _with_environment(replace(problem, prompt=prompt), env.instance),
            is_async=any(has_async(kind, "reset") for kind in kinds),
            traits=self._traits,
            tools_of=(lambda problem: self._schemas[_route(problem)]) if self._is_routed else None,
        )

    def check(self, problems: Sequence[Problem]) -> None:
        for problem in problems if self._is_routed else ():
            if _route(problem) not in list(self.pools):
                raise EtudeError(
                    f"The column '{ROUTE}' of {problem.place} is {_route(problem)!r:.60}, and must name one of the "
                    f"environments: {', '.join(map(repr, self.pools))}."
                )
        super().check([_with_environment(problem, None) for problem in problems])

    def openings(self, problems: list[Problem]) -> list[Problem]:
        return with_first_prompts(self.spec(), problems)

    def close(self) -> None:
        for pool in self.pools.values():
            close_all(pool.idle, pool.kind.__name__)
            pool.idle.clear()
        super().close()


def _route(problem: Problem) -> Any:
    return problem.row.get(ROUTE)


def _with_environment(problem: Problem, instance: Any) -> Problem:
    return replace(problem, row=problem.row | {"environments": Itself(instance)})
