"""From settings to the world that a run's episodes are played in."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from etude.config import Config
from etude.envs.adapters import adapter, with_run_settings
from etude.envs.custom import kind_of
from etude.envs.teams.guarded import find
from etude.envs.teams.protocol import Environment
from etude.envs.trl_style import Pool, TrlWorld, is_trl_style, reward_of
from etude.envs.world import CustomWorld, TeamWorld, World
from etude.errors import EtudeError
from etude.rewards.grader import Grader
from etude.utils import plugins

MakeGrader = Callable[[Sequence[Any]], Grader]


def open_world(config: Config, source: Callable[[str], Any], make_grader: MakeGrader) -> World:
    """`source` gives what a setting points at. `make_grader` takes rewards to add to those of the settings."""
    if not config.has_environment:
        return World(config, make_grader([]))
    if config.agent.use:
        from etude.envs.agents.world import AgentWorld

        return AgentWorld(config, make_grader([]) if config.reward.use else None, source("agent.use"))
    entry = source("team.use" if config.team.use else "environment.use")
    if isinstance(entry, Mapping) and not config.team.use:
        return _trl_world(config, make_grader, entry)
    found: Any = not config.team.use and adapter(entry)
    if found and issubclass(found, World):
        _check_it_is_in_charge(config)
        world: World = found(config, make_grader([]) if config.reward.use else None)
        return world
    if found:
        config = with_run_settings(config, found)
    found = found or find(entry)
    if issubclass(found if inspect.isclass(found) else type(found), Environment):
        if not config.team.use:
            raise EtudeError(f"{plugins.name_of(found)} is a team's environment, so name it in team.use.")
        return TeamWorld(config, found)
    kind = kind_of(found, config.team.args if config.team.use else config.environment.args)
    if not config.team.use and (config.environment.tools or is_trl_style(kind)):
        return _trl_world(config, make_grader, {None: found}, kind)
    _check_it_is_in_charge(config)
    return CustomWorld(config, make_grader([]) if config.reward.use else None, found, kind)


def _trl_world(
    config: Config, make_grader: MakeGrader, factories: Mapping[Any, Any], kind: type | None = None
) -> World:
    pools = {
        name: Pool(config, each, kind or kind_of(each, config.environment.args)) for name, each in factories.items()
    }
    kinds = list(dict.fromkeys(pool.kind for pool in pools.values()))
    if not kinds:
        raise EtudeError("environment.use is an empty dict. Give an environment for each name that the rows have.")
    if not (rewards := [reward for kind in kinds for reward in reward_of(kind)]) and not config.reward.use:
        raise EtudeError(
            f"{kinds[0].__name__} has no method `step`. If its methods are tools, as in TRL, give it a `get_reward` or "
            "set reward.use."
        )
    return TrlWorld(config, make_grader(rewards), pools)


def _check_it_is_in_charge(config: Config) -> None:
    """An environment that pays says for itself what answers the model, and what is right."""
    if config.tools.use or config.tools.mcp:
        raise EtudeError("environment.use and tools.use each say what answers the model. Set one of them.")
    if config.eval.reward or config.eval.threshold != 1:
        raise EtudeError("Accuracy is the environment's `success`, so eval.reward and eval.threshold do nothing.")
