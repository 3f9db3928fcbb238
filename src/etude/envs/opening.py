"""From settings to a `World`: the one place that chooses an adapter for what the user has given."""

import importlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from etude.config import Config
from etude.config.agents import ADAPTERS
from etude.envs.adapters.gymnasium import gymnasium_spec
from etude.envs.adapters.state_passing import BUILT_IN, TeamWorld
from etude.envs.adapters.trl import TrlWorld
from etude.envs.calls import has_async
from etude.envs.checks import check_roles
from etude.envs.factory import Factory
from etude.envs.spec import EnvSpec
from etude.envs.world import World, call_seconds
from etude.errors import EtudeError, brief, suggestion
from etude.protocols import Env
from etude.rewards.grader import Grader
from etude.utils import plugins
from etude.utils.conformance import check_methods

MakeGrader = Callable[[Sequence[Any]], Grader]


def open_world(config: Config, source: Callable[[str], Any], make_grader: MakeGrader) -> World:
    """`source` gives what a setting points at. `make_grader` takes rewards to add to those of the settings."""
    if config.team.use:
        return _team_world(config, Factory(find(source("team.use")), config.team.args, "team"))
    if config.environment.use:
        return _environment_world(config, source("environment.use"), make_grader)
    if config.agent.use:
        from etude.envs.agents.world import AgentWorld

        return AgentWorld(config, make_grader([]) if config.reward.use else None, source("agent.use"))
    return World(config, make_grader([]))


def find(entry: Any) -> Any:
    """The class or object that `environment.use` or `team.use` names."""
    if not isinstance(entry, str):
        return entry
    if entry in BUILT_IN:
        return BUILT_IN[entry]
    if plugins.is_reference(entry):
        return plugins.load(entry, "environment", {}, "class")
    raise EtudeError(
        f"Unknown environment '{entry}'.{suggestion(entry, BUILT_IN)} Use {', '.join(map(repr, BUILT_IN))}, "
        "'file.py:Class' or 'package.module:Class'."
    )


def adapter(name: str) -> type:
    """The class for another library's environments. Its package is an extra of the same name."""
    try:
        kind: type = importlib.import_module(f"etude.envs.adapters.{name.replace('-', '_')}").Adapter
    except ImportError as error:
        raise EtudeError(
            f"environment.use={name} needs its package: pip install 'etude-rl[{name}]' ({brief(error)})"
        ) from error
    return kind


def _team_world(config: Config, factory: Factory) -> World:
    team = config.team
    if factory.style == "state-passing":
        return TeamWorld(config, factory.make_shared())
    if factory.style == "gymnasium":
        raise EtudeError(f"{factory.name} is in Gymnasium's style, for one agent, so name it in environment.use.")
    spec = env_spec(factory, team.turns, call_seconds(config))
    if team.method == "single" or team.alpha != 1:
        key = "team.method=single" if team.method == "single" else "team.alpha"
        raise EtudeError(f"{key} needs a subclass of etude.teams.Environment, and {factory.name} is an Env.")
    return World(config, None, replace(spec, kind="team"))


def _environment_world(config: Config, entry: Any, make_grader: MakeGrader) -> World:
    settings, seconds = config.environment, call_seconds(config)
    if isinstance(entry, Mapping):
        return TrlWorld(config, make_grader, {name: Factory(each, settings.args) for name, each in entry.items()})
    if settings.use not in ADAPTERS:
        factory = Factory(find(entry), settings.args)
    elif issubclass(kind := adapter(entry), World):
        return kind(config, _added_rewards(config, make_grader))
    else:
        offered = {"turns": settings.turns, "instructions": settings.instructions, "seconds": seconds}
        taken = {name: value for name, value in offered.items() if name in inspect.signature(kind).parameters}
        factory = Factory(kind, taken | settings.args)
    if factory.style == "state-passing":
        raise EtudeError(f"{factory.name} is a team's environment, so name it in team.use.")
    if factory.style == "trl" or settings.tools:
        return TrlWorld(config, make_grader, {None: factory})
    grader, spec = _added_rewards(config, make_grader), env_spec(factory, settings.turns, seconds)
    if len(spec.roles) > 1:
        raise EtudeError(f"{factory.name} has several roles, so name it in team.use, and not in environment.use.")
    return World(config, grader, replace(spec, roles=Env.roles, max_failures=settings.max_failures))


def env_spec(factory: Factory, turns: int, seconds: float) -> EnvSpec:
    """The spec of an `Env`, or of an environment in Gymnasium's style. Each role moves once in a turn."""
    kind = factory.kind
    plugins.require(kind, Env, "step")
    if factory.style == "gymnasium":
        return gymnasium_spec(factory, turns, seconds)
    reset = getattr(kind, "reset", None)
    if inspect.isfunction(reset) and list(inspect.signature(reset).parameters) == ["self"]:
        raise EtudeError(
            f"{plugins.place_of(kind, 'reset')} must take (self, seed=None, options=None) in Gymnasium's style, or "
            "(self, problem) as an etude.Env."
        )
    check_methods(kind, Env, may_be_async=True)
    check_roles(factory.name, roles := factory.peek(lambda env: getattr(env, "roles", Env.roles)))
    moves, is_async = turns * len(roles), has_async(kind, "reset")
    return EnvSpec(factory.name, lambda _: factory.make(), moves, roles, seconds=seconds, is_async=is_async, code=kind)


def _added_rewards(config: Config, make_grader: MakeGrader) -> Grader | None:
    """Any rewards to add to an environment that pays, and so says itself what answers the model and what is right."""
    if config.tools.use or config.tools.mcp:
        raise EtudeError("environment.use and tools.use each say what answers the model. Set one of them.")
    if config.eval.reward or config.eval.threshold != 1:
        raise EtudeError("Accuracy is the environment's `success`, so eval.reward and eval.threshold do nothing.")
    return make_grader([]) if config.reward.use else None
