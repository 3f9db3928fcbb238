"""The world of `agent.use`."""

import inspect
from functools import partial
from typing import Any

from etude.config import Config
from etude.envs.agents.open_files import FileBudget
from etude.envs.agents.server import ChatServer
from etude.envs.agents.session import Session
from etude.envs.custom import check_models, check_roles
from etude.envs.spec import EnvSpec
from etude.envs.world import World
from etude.errors import EtudeError
from etude.rewards.calling import CALL_SECONDS
from etude.rewards.functions import function_name
from etude.rewards.grader import Grader
from etude.types import ACTOR
from etude.utils import plugins


class AgentWorld(World):
    needs_prompts, pays = False, True

    def __init__(self, config: Config, grader: Grader | None, entry: Any) -> None:
        super().__init__(config, grader)
        agent = plugins.load(entry, "agent", {}) if isinstance(entry, str) else entry
        name, settings = function_name(agent), config.agent
        try:
            inspect.signature(agent).bind("problem", "base_url", "api_key", **settings.args)
        except TypeError as error:
            raise EtudeError(
                f"The agent {name} must be a function of (problem, base_url, api_key) and any agent.args: {error}."
            ) from None
        check_roles("agent", roles := settings.roles or [ACTOR])
        check_models(config.team.models, roles)
        self._server = ChatServer(roles, files := FileBudget())
        self._spec = EnvSpec(
            name,
            partial(Session, partial(agent, **settings.args), name, self._server),
            settings.calls,
            roles,
            config.reward.timeout or CALL_SECONDS,
            max_failures=settings.max_failures,
            is_agent=True,
            is_async=True,
            section="agent",
            max_open=files.episodes // (1 + config.engine.depth),
        )

    def spec(self) -> EnvSpec:
        return self._spec

    def close(self) -> None:
        self._server.close()
        super().close()
