"""An environment as TRL's `environment_factory` makes it, as an `Env`. Its public methods are the model's tools."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from etude.config import Config
from etude.data.seeded import options_of
from etude.envs.calls import close_all, has_async
from etude.envs.factory import Factory
from etude.envs.images import marked_content
from etude.envs.question import QuestionWithTools
from etude.envs.spec import EnvSpec
from etude.envs.toolbox import Toolbox
from etude.envs.world import World, call_seconds
from etude.errors import EtudeError
from etude.images import ImageLoader
from etude.images.text import MarkedText
from etude.protocols import Prompt
from etude.rewards.grader import Grader
from etude.types import Problem, Row

NOT_TOOLS = ("reset", "get_reward", "close")
ROUTE = "environment"
"""The column that names a row's environment, where there are several."""


class Pool:
    """The instances of one environment that no episode is using."""

    def __init__(self, factory: Factory) -> None:
        if factory.is_instance or not hasattr(factory.kind, "reset"):
            raise EtudeError(f"Give {factory.name} as a class with a method `reset`, or a function that makes one.")
        self.factory = factory
        self.idle: list[Any] = []

    def borrow(self) -> Any:
        return self.idle.pop() if self.idle else self.factory.make_shared()

    def tools_of(self, instance: Any) -> list[Callable[..., Any]]:
        names = (name for name, _ in inspect.getmembers(self.factory.kind, inspect.isfunction))
        return [getattr(instance, name) for name in names if name[0] != "_" and name not in NOT_TOOLS]


class TrlEnv(QuestionWithTools):
    """An episode in a borrowed instance, whose `reset` is given the row's columns but for the `hidden` one."""

    def __init__(
        self, pool: Pool, hidden: str | None, loader: ImageLoader, tools: Toolbox, rounds: int, logged: Row
    ) -> None:
        self._pool, self._hidden, self._loader, self.instance = pool, hidden, loader, pool.borrow()
        super().__init__(tools.plus(pool.tools_of(self.instance)), rounds, logged)

    def reset(self, problem: Problem) -> Any:
        row = options_of(problem) or {}
        opening = self.instance.reset(**{key: row[key] for key in row if key != self._hidden})
        return self._awaited(opening, problem) if inspect.isawaitable(opening) else self._appended(opening, problem)

    async def _awaited(self, opening: Any, problem: Problem) -> Prompt:
        return self._appended(await opening, problem)

    def _appended(self, opening: Any, problem: Problem) -> Prompt:
        """The row's prompt, or else its images alone, with what `reset` returned at the end of the last message."""
        opening = marked_content(opening, self._loader, f"{self._pool.factory.name}.reset, on {problem.place}")
        if not isinstance(opening, str | None):
            raise TypeError(f"it returned {opening!r:.60}, and must return text, content blocks or None")
        unshown = (image for image in problem.images if str(image) not in (opening or ""))
        asked = problem.messages if problem.has_prompt else [{"role": "user", "content": "".join(map(str, unshown))}]
        return [*asked[:-1], asked[-1] | {"content": MarkedText(asked[-1]["content"] + (opening or ""))}]

    def close(self) -> None:
        self._pool.idle.append(self.instance)


class TrlWorld(World):
    """As in TRL, instances are reused, and reward functions get each episode's in `environments`."""

    can_try_rewards = False

    def __init__(
        self, config: Config, make_grader: Callable[[Sequence[Any]], Grader], factories: Mapping[Any, Factory]
    ) -> None:
        """A row's `environment` column is its key in `factories`, unless the only key is None."""
        self._pools = {name: Pool(factory) for name, factory in factories.items()}
        self._route = None if None in factories else ROUTE
        self._schemas: dict[Any, list[Row]] = {}
        if not (kinds := list(dict.fromkeys(factory.kind for factory in factories.values()))):
            raise EtudeError("environment.use is an empty dict. Give an environment for each name that the rows have.")
        rewards = [_reward_of(kind) for kind in kinds if hasattr(kind, "get_reward")]
        if not (rewards or config.reward.use):
            raise EtudeError(
                f"{kinds[0].__name__} has no method `step`. If its methods are tools, as in TRL, give it a "
                "`get_reward` or set reward.use."
            )
        spec = EnvSpec(
            "/".join(factory.name for factory in factories.values()),
            self._make,
            config.tools.rounds + 1,
            pays=False,
            needs_prompts=False,
            seconds=max(call_seconds(config), config.tools.timeout),
            is_async=any(has_async(kind, "reset") for kind in kinds),
            max_failures=config.environment.max_failures,
            code=None if self._route else kinds[0],
            tools_of=(lambda problem: self._schemas[self._name_in(problem)]) if self._route else None,
            graded=lambda env, problem, prompt: _with_environment(replace(problem, prompt=prompt), env.instance),
        )
        super().__init__(config, make_grader(rewards), spec)

    def _name_in(self, problem: Problem) -> Any:
        return self._route and problem.row.get(self._route)

    def _make(self, problem: Problem) -> TrlEnv:
        assert self._toolbox
        assert self.grader
        pool = self._pools[self._name_in(problem)]
        rounds, logged = self.config.tools.rounds, self.grader.context.metrics
        return TrlEnv(pool, self._route, self.loader, self._toolbox, rounds, logged)

    def toolbox(self, entries: Sequence[Any]) -> Toolbox:
        """The tools of the environment whose description is longest, since prompts are measured with them."""
        self._toolbox, toolboxes = Toolbox(self.config, entries), {}
        for name, pool in self._pools.items():
            pool.idle.append(instance := pool.borrow())
            toolboxes[name] = self._toolbox.plus(pool.tools_of(instance))
            if not self._schemas.setdefault(name, toolboxes[name].schemas()):
                raise EtudeError(f"{pool.factory.name} has neither a method `step` nor any other to offer as a tool.")
        return toolboxes[max(toolboxes, key=lambda name: len(str(self._schemas[name])))]

    def check(self, problems: Sequence[Problem]) -> None:
        for problem in problems:
            if (name := self._name_in(problem)) not in list(self._pools):
                raise EtudeError(
                    f"The column '{ROUTE}' of {problem.place} is {name!r:.60}, and must name one of the "
                    f"environments: {', '.join(map(repr, self._pools))}."
                )
        super().check([_with_environment(problem, None) for problem in problems])

    def close(self) -> None:
        for pool in self._pools.values():
            close_all(pool.idle, pool.factory.name)
            pool.idle.clear()
        super().close()


def _reward_of(kind: Any) -> Callable[..., Any]:
    """A class's `get_reward` as a reward function with the class's name. It skips other classes' episodes."""

    def plain(completions: list[Any], environments: list[Any], **_: Any) -> list[Any]:
        return [each.get_reward() if type(each) is kind else None for each in environments]

    async def awaited(completions: list[Any], environments: list[Any], **_: Any) -> list[Any]:
        return [await each.get_reward() if type(each) is kind else None for each in environments]

    function = awaited if has_async(kind, "get_reward") else plain
    function.__name__ = function.__qualname__ = kind.__name__
    return function


@dataclass(frozen=True)
class Itself:
    """A column's value that reaches a reward as it is, where others are copied."""

    value: Any

    def __deepcopy__(self, memo: Any) -> Any:
        return self.value


def _with_environment(problem: Problem, instance: Any) -> Problem:
    return replace(problem, row=problem.row | {"environments": Itself(instance)})
