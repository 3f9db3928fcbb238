"""The current interface of `verifiers`, `verifiers.v1`: a taskset's tasks, each played through a harness and scored."""

import asyncio
import copy
import uuid
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import httpx
import verifiers.v1 as vf
from verifiers.v1.clients import EvalClientConfig, ModelContext, resolve_client
from verifiers.v1.utils.loaders import load_environment, load_taskset, resolve_env_config

from etude.config import Config
from etude.envs.adapters.verifiers.chat_harness import MODEL_SEES
from etude.envs.adapters.verifiers.library import Sets, divided, problem_of
from etude.envs.adapters.verifiers.seats import seated
from etude.envs.calls import close_all
from etude.envs.checks import as_step
from etude.errors import EtudeError
from etude.images.loading import DataImageLoader
from etude.protocols import Step
from etude.types import Problem, Row

# Any variable but the default, with which the library would read the user's own key for its cloud.
NO_KEY = "ETUDE_NO_KEY"


class Tasksets:
    def __init__(self, name: str, arguments: Row, config: Config) -> None:
        """`arguments` are the taskset's config, but for `env`, the environment's, and `eval`, the held-out set's."""
        self._name, self._settings = name, config.environment
        self._loader, self.model_sees = DataImageLoader(Path(), config.data.fetch_images), False
        taskset = {key: value for key, value in arguments.items() if key not in ("env", "eval")} | {"id": name}
        given = arguments.get("env", {})
        ours = {"taskset": taskset, "interception": given.get("interception", {}) | {"type": "server"}}
        self._env = load_environment(seated(resolve_env_config(copy.deepcopy(given | ours)), given, config))
        self._held_out = "eval" in arguments and resolve_env_config({"taskset": taskset | arguments["eval"]}).taskset
        self._tasks: dict[str, Any] = {}
        self._serving: Serving | None = None

    def sets(self) -> Sets:
        count, held_out = self._settings.seeds, self._settings.eval_seeds
        if self._held_out:
            evaluation = self._problems(load_taskset(self._held_out), "evaluation task", held_out)
            return divided(self._problems(self._env.taskset, "task", count), evaluation, held_out)
        problems = self._problems(self._env.taskset, "task", held_out + count)
        if self._env.taskset.INFINITE:
            return Sets(problems[held_out:], problems[:held_out])
        return divided(problems, None, held_out)

    def _problems(self, taskset: Any, label: str, if_endless: int) -> list[Problem]:
        problems = []
        for number, task in enumerate(islice(taskset, if_endless if taskset.INFINITE else None)):
            self._tasks[place := f"{self._name}, {label} {number}"] = task
            # Its position would hide that a held-out task is a training task too.
            row = task.data.model_dump(mode="json", exclude={"idx"}, exclude_none=True)
            problems.append(problem_of(row.get("prompt"), row, place, self._loader))
        return problems

    async def play(self, problem: Problem, base_url: str, api_key: str) -> Row:
        MODEL_SEES.set(self.model_sees)
        self._serving = self._serving or Serving(self._env)
        episode, client = await self._serving.play(self._tasks[problem.place], base_url, api_key)
        if not episode.ok:
            error = [*episode.errors, *(error for trace in episode.traces for error in trace.errors)][-1]
            raise EtudeError(f"'{self._name}' failed on {problem.place} with {error.type}: {error.message[-400:]}")
        ours = [trace for trace in episode.traces if trace.agent.config.client == client]
        if len(ours) != 1 or not ours[0].agent.trainable:
            raise EtudeError(
                f"Etude trains one run of one agent in an episode, and '{self._name}' gave the policy these: "
                f"{', '.join(trace.agent.name for trace in ours) or 'none'}. Give each other agent a `model` and a "
                "`client` of its own in environment.args.env."
            )
        return {"reward": 0.0, "played": ours[0]}

    def score(self, groups: Sequence[Sequence[Any]]) -> list[list[Step]]:
        return [[as_step(None, trace.reward, True, _figures(trace)) for trace in traces] for traces in groups]

    def close(self) -> None:
        close_all([self._serving] if self._serving else [], self._name)
        self._serving = None


def _figures(trace: Any) -> Row:
    return {name: reward.score for name, reward in trace.rewards.items() if reward} | dict(trace.metrics)


class Serving:
    """An environment's servers, which one task must start and stop."""

    def __init__(self, env: Any) -> None:
        self._env, self._stop = env, asyncio.Event()
        self._started: asyncio.Future[None] = asyncio.Future()
        self._holding = asyncio.ensure_future(self._hold())

    async def _hold(self) -> None:
        self._relay = resolve_client(EvalClientConfig(api_key_var=NO_KEY, base_url="http://127.0.0.1"))
        await self._relay.close()
        # A reply waits for its whole batch, and a proxy must not see its key.
        limits = httpx.Limits(max_keepalive_connections=0)
        async with (
            httpx.AsyncClient(trust_env=False, timeout=None, limits=limits) as self._relay.client,
            self._env.serving(),
        ):
            self._started.set_result(None)
            await self._stop.wait()

    async def play(self, task: Any, base_url: str, api_key: str) -> tuple[Any, Any]:
        """The library's episode, and the config of the client that led to the policy."""
        await asyncio.wait([self._started, self._holding], return_when="FIRST_COMPLETED")
        if self._holding.done():
            self._holding.result()
        # The library reads a key from a variable and keeps a client for each. Here each episode has its own key.
        config = EvalClientConfig(base_url=base_url, api_key_var=NO_KEY, headers={"x-episode": uuid.uuid4().hex})
        relay, clients = copy.copy(self._relay), self._env._interception.clients
        relay.base_url, relay.api_key = base_url, api_key
        clients[entry := config.model_dump_json()] = relay
        try:
            [slot] = self._env.slots(task)
            return await self._env.run_slot(slot, ModelContext("policy", config, vf.Sampling())), config
        finally:
            del clients[entry]

    async def close(self) -> None:
        self._stop.set()
        if self._started.done():  # A failure to start has been told through the episodes.
            await self._holding
