"""A user's own environment, named in `environment.use` or `team.use`."""

import asyncio
import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from etude.envs.gym_style import GymEnv, is_gym_style
from etude.envs.hosting import close_all
from etude.envs.spec import EnvSpec, checked_prompt, has_async, overdue
from etude.errors import EtudeError
from etude.protocols import Env, Prompt
from etude.rewards.calling import event_loop
from etude.rewards.deadline import Deadline, Overdue
from etude.types import ACTOR, Problem
from etude.utils import plugins
from etude.utils.conformance import check_methods

MAX_ROLES = 32
TRIED_RESETS = 16


def check_roles(name: str, roles: Any) -> None:
    """Roles name folders and metrics."""
    if not (
        isinstance(roles, list | tuple)
        and all(isinstance(role, str) and role.replace("-", "_").isidentifier() for role in roles)
        and 0 < len(roles) == len({role.lower() for role in roles}) <= MAX_ROLES
    ):
        raise EtudeError(
            f"{name}.roles is {roles!r:.80}. It must list 1 to {MAX_ROLES} different names of letters, "
            "digits, - and _, as in ('writer', 'critic')."
        )


def check_models(models: Sequence[str], roles: Sequence[str]) -> None:
    if models and len(models) != len(roles):
        raise EtudeError(f"team.models must name a model for each of these, in order: {', '.join(roles)}.")


def _is_factory(found: Any) -> bool:
    return inspect.isclass(found) or (callable(found) and not hasattr(found, "step"))


def kind_of(found: Any, arguments: Mapping[str, Any]) -> type:
    """The class of an environment that is given as a class, an instance, or a function that makes one."""
    if inspect.isclass(found) or not _is_factory(found):
        return plugins.class_of(found)
    kind: type = _peek(partial(plugins.construct, found, copy.deepcopy(arguments), "environment.args"), type)
    return kind


def custom_spec(
    found: Any,
    arguments: Mapping[str, Any],
    turns: int,
    seconds: float,
    is_team: bool,
    max_failures: float = 0.5,
    kind: type | None = None,
) -> EnvSpec:
    """`found` is a class or a function, which is called for each episode, or an instance, which is forked."""
    section = "team" if is_team else "environment"
    is_factory, kind = _is_factory(found), kind or kind_of(found, arguments)
    name = kind.__name__

    def make() -> Any:
        if is_factory:
            return plugins.construct(found, copy.deepcopy(arguments), f"{section}.args")
        return plugins.guarded(f"{name}.fork", None, plugins.method(found, Env, "fork"))

    if arguments and not is_factory:
        raise EtudeError(f"{section}.args are for a class, and {section}.use is an object that is already made.")
    plugins.require(kind, Env, "step")
    if is_gym_style(kind):
        if is_team:
            raise EtudeError(f"{name} is in Gymnasium's style, for one agent, so name it in environment.use.")
        if not is_factory:
            raise EtudeError(f"Each episode needs its own {name}, so give the class, or a function that makes one.")
        make_gym, is_async = partial(GymEnv, kind, make), has_async(kind, "reset", "step")
        return EnvSpec(name, make_gym, turns, (ACTOR,), seconds, False, kind, max_failures, is_async=is_async)
    reset = getattr(kind, "reset", None)
    if inspect.isfunction(reset) and list(inspect.signature(reset).parameters) == ["self"]:
        raise EtudeError(
            f"{plugins.place_of(kind, 'reset')} must take (self, seed=None, options=None) in Gymnasium's style, or "
            "(self, problem) as an etude.Env."
        )
    check_methods(kind, Env, may_be_async=True)
    roles: Sequence[str] = _peek(make, lambda env: getattr(env, "roles", Env.roles))
    check_roles(name, roles)
    if len(roles) > 1 and not is_team:
        raise EtudeError(f"{name} has several roles, so name it in team.use, and not in environment.use.")
    is_async = has_async(kind, "reset")
    if is_team:
        return EnvSpec(name, make, turns * len(roles), roles, seconds, True, kind, is_async=is_async)
    return EnvSpec(name, make, turns, (ACTOR,), seconds, False, kind, max_failures, is_async=is_async)


def _peek(make: Callable[[], Any], read: Callable[[Any], Any]) -> Any:
    """What only an instance can tell."""
    env = make()
    try:
        return read(env)
    finally:
        close_all([env], type(env).__name__)


def with_first_prompts(spec: EnvSpec, problems: list[Problem]) -> list[Problem]:
    """A reset may be costly, so only a few are made. Too long a prompt among the rest is noticed in its step."""
    prompts = _first_prompts(spec, problems[:TRIED_RESETS])
    shown = [replace(problem, prompt=prompt) for problem, prompt in zip(problems, prompts, strict=False)]
    return shown + problems[TRIED_RESETS:]


def _first_prompts(spec: EnvSpec, problems: Sequence[Problem]) -> list[Prompt]:
    """Where episodes may fail, a reset that does gives the problem's own prompt, unless too many do."""
    name, seconds, faults = f"{spec.name}.reset", spec.seconds, list[EtudeError]()
    assert seconds

    def reset(env: Any, problem: Problem) -> Prompt:
        call = partial(plugins.guarded, name, problem.place, plugins.method(env, Env, "reset"))
        try:
            [prompt] = Deadline(seconds).map(call, [problem.copy()])
            if inspect.iscoroutine(prompt):
                guarded = asyncio.wait_for(plugins.guarded_await(name, problem.place, prompt), seconds)
                prompt = asyncio.run_coroutine_threadsafe(guarded, event_loop()).result(seconds)
        except (Overdue, TimeoutError):
            raise overdue(name, seconds, problem.place) from None
        if prompt is None and not problem.has_prompt:
            raise EtudeError(f"{name} gave no prompt, and {problem.place} has none. Return one, or set data.train.")
        return problem.prompt if prompt is None else checked_prompt(prompt, name, problem.place)

    prompts = []
    for problem in problems:
        env = spec.make_for(problem)
        try:
            prompts.append(reset(env, problem))
        except EtudeError as error:
            faults.append(error)
            if len(faults) > (spec.max_failures or 0) * len(problems):
                raise faults[0] from faults[0].__cause__
            prompts.append(problem.prompt)
        finally:
            close_all([env], spec.name)
    return prompts
