"""The world of `agent.use`."""

import inspect
from dataclasses import replace
from functools import partial
from typing import Any

from etude.config import Config
from etude.envs.agents.server import ChatServer
from etude.envs.agents.session import Session
from etude.envs.checks import check_roles
from etude.envs.spec import EnvSpec
from etude.envs.world import World, call_seconds
from etude.errors import EtudeError
from etude.rewards.functions import function_name
from etude.rewards.grader import Grader
from etude.types import ACTOR, Problem
from etude.utils import plugins


class AgentWorld(World):
    """An agent, and the chat server that all its episodes share."""

    def __init__(self, config: Config, grader: Grader | None, entry: Any, **changes: Any) -> None:
        """`changes` are to the spec, for a library whose environments play as agents."""
        agent = plugins.load(entry, "agent", {}) if isinstance(entry, str) else entry
        name, settings = function_name(agent), config.agent
        try:
            inspect.signature(agent).bind("problem", "base_url", "api_key", **settings.args)
        except TypeError as error:
            raise EtudeError(
                f"The agent {name} must be a function of (problem, base_url, api_key) and any agent.args: {error}."
            ) from None
        check_roles("agent", roles := settings.roles or [ACTOR])
        self._server = ChatServer(roles)
        spec = EnvSpec(
            name,
            partial(Session, partial(agent, **settings.args), name, self._server, config.data.fetch_images),
            settings.calls,
            roles,
            kind="agent",
            needs_prompts=False,
            seconds=call_seconds(config),
            is_async=True,
            max_failures=settings.max_failures,
            max_open=self._server.max_episodes // (1 + config.engine.depth),
            section="agent",
        )
        super().__init__(config, grader, replace(spec, **changes))

    def openings(self, problems: list[Problem]) -> list[Problem]:
        return problems  # An agent's first request is not known until it runs.

    def close(self) -> None:
        self._server.close()
        super().close()
