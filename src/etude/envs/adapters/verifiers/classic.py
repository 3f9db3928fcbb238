"""The classic interface of `verifiers`, up to its version 0.3: `load_environment` gives a data set and a rubric."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import openai
import verifiers as vf

from etude.config import Config
from etude.envs.adapters.verifiers.library import Sets, divided, problem_of
from etude.envs.calls import EnvCall, close_all, run_all
from etude.envs.checks import as_step
from etude.envs.world import call_seconds
from etude.errors import EtudeError, brief
from etude.images.loading import DataImageLoader
from etude.protocols import Step
from etude.types import Problem, Row
from etude.utils import plugins
from etude.utils.interrupts import interruptible

if not hasattr(vf, "Environment"):
    raise EtudeError("An environment that has a `load_environment` needs: pip install 'verifiers<0.4'")


class PolicyClient(vf.OpenAIChatCompletionsClient):  # type: ignore[misc]
    """The library's client for one episode, which ends that episode where Etude's limits do."""

    def __init__(self, client: openai.AsyncOpenAI, turns: int) -> None:
        super().__init__(client)
        self._turns = turns

    async def get_native_response(self, *arguments: Any, **options: Any) -> Any:
        # On this error the library ends a rollout, and scores it as it stands.
        if not self._turns:
            raise vf.OverlongPromptError
        self._turns -= 1
        try:
            return await super().get_native_response(*arguments, **options)
        except openai.BadRequestError as error:
            if error.code == "context_length_exceeded":
                raise vf.OverlongPromptError from error
            raise

    async def raise_from_native_response(self, response: Any) -> None:
        """An empty reply is the model's own, to be scored, where the library would take it for a server's fault."""

    async def from_native_response(self, response: Any) -> Any:
        converted = await super().from_native_response(response)
        if not converted.message.tool_calls:
            converted.message.content = response.choices[0].message.content or ""
        return converted


class Classic:
    def __init__(self, name: str, load: Callable[..., Any], arguments: Row, config: Config) -> None:
        self._name, self._settings = name, config.environment
        self._loader, self.model_sees = DataImageLoader(Path(), config.data.fetch_images), False
        self._seconds = call_seconds(config)
        self._numbers: dict[str, int] = {}
        with interruptible():  # An environment installs signal handlers of its own, which this takes back.
            self._env = plugins.construct(load, arguments, "environment.args")

    def sets(self) -> Sets:
        train, evaluation = self._env.build_dataset(), self._env.build_eval_dataset()
        held_out = None if evaluation is None else self._problems(evaluation, "evaluation row")
        return divided(self._problems(train or [], "row"), held_out, self._settings.eval_seeds)

    def _problems(self, rows: Any, label: str) -> list[Problem]:
        problems = []
        for number, row in enumerate(rows, 1):
            place = f"{self._name}, {label} {number}"
            self._numbers[place] = row.pop("example_id")  # It would hide that a held-out row is a training row too.
            problems.append(problem_of(row["prompt"], row, place, self._loader))
        return problems

    @cached_property
    def _client(self) -> openai.AsyncOpenAI:
        """Episodes share its connections. A reply waits for its whole batch, so it has no timeout."""
        limits = type(openai.DEFAULT_CONNECTION_LIMITS)(max_connections=None)
        http = openai.DefaultAsyncHttpxClient(trust_env=False, limits=limits)
        return openai.AsyncOpenAI(api_key="unset", http_client=http, timeout=None, max_retries=0)

    async def play(self, problem: Problem, base_url: str, api_key: str) -> Row:
        client = PolicyClient(self._client.with_options(base_url=base_url, api_key=api_key), self._settings.turns)
        row = problem.row | {"example_id": self._numbers[problem.place]}
        state = await self._env.rollout(row, client, "policy", dict(self._env.sampling_args))
        error = state["error"]
        # A tool's error comes from the model's call, so that episode is scored.
        if (error and not isinstance(error, vf.ToolError)) or (
            state.get("prompt_too_long") and not state["trajectory"]
        ):
            await self._env.rubric.cleanup(state)
            cause = brief(error.__cause__ or error) if error else "a first prompt that fills the model's context"
            raise EtudeError(f"'{self._name}' failed on {problem.place} with {cause}.")
        return {"reward": 0.0, "played": state}

    def score(self, groups: Sequence[Sequence[Any]]) -> list[list[Step]]:
        name = f"The rubric of '{self._name}'"
        return run_all([EnvCall(name, "a group", partial(self._score, list(each))) for each in groups], self._seconds)

    async def _score(self, states: list[Any]) -> list[Step]:
        try:
            await self._env.rubric.score_group(states)
        finally:
            for state in states:
                await self._env.rubric.cleanup(state)
        return [as_step(None, state["reward"], True, state["metrics"]) for state in states]

    def close(self) -> None:
        # The library would tear an environment down only at exit, and on another event loop than it ran on.
        close_all([SimpleNamespace(close=self._env._teardown)], self._name)
