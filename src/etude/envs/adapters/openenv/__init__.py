"""An environment on an OpenEnv server, with a session for each episode."""

import asyncio
import json
from concurrent.futures import Future
from functools import cache
from typing import Any

import httpx2

from etude.clients.hosts import is_local
from etude.data.seeded import options_of, seed_of
from etude.envs.adapters.openenv.sessions import Session, Sessions
from etude.envs.checks import as_step
from etude.envs.spec import HoldsSession, Invalid
from etude.errors import EtudeError
from etude.images import Image
from etude.images.lazy import map_images
from etude.images.loading import BASE64_STARTS
from etude.models.thoughts import after_thought
from etude.protocols import Observation, Reply, Step
from etude.rewards.calling import CALL_SECONDS, event_loop
from etude.types import Problem, Row
from etude.utils import plugins

_sessions_of = cache(lambda url, headers, limit, seconds: Sessions(url, dict(headers), limit, seconds))


class OpenEnv(HoldsSession):
    """A reply is the action's field `action`. The model sees the observation's field `observation`, or all as JSON."""

    def __init__(
        self,
        url: str,
        action: str | None = None,
        observation: str | None = None,
        headers: dict[str, str] | None = None,
        sessions: int = 256,
        seconds: float = CALL_SECONDS,
    ) -> None:
        if not (isinstance(sessions, int) and sessions > 0):
            raise EtudeError(f"environment.args.sessions is {sessions!r}, and must be a whole number over 0.")
        sent = tuple((headers or {}).items())
        self._sessions: Sessions = _sessions_of(url, sent, sessions, seconds)
        self._fields = _action_fields(url, sent, action)
        self._observation = observation
        self._session: Session | None = None
        self._has_moved = False

    async def reset(self, problem: Problem) -> Observation:
        options = map_images(options_of(problem) or {}, Image.data_url)
        self._place, self._arguments = problem.place, options | {"seed": seed_of(problem)}
        self._session = await self._sessions.open(self._arguments, to_play=False)
        return self._shown(self._session.opening)

    def step(self, reply: Reply) -> Future[Step]:
        """The client times each message, and the wait for a free session is not timed."""
        stepping = plugins.guarded_await("OpenEnv.step", self._place, self._step(after_thought(reply)))
        return asyncio.run_coroutine_threadsafe(stepping, event_loop())

    async def _step(self, said: str) -> Step:
        session = await self._own_session()
        try:
            result = await session.client.step(self._action(said))
        except RuntimeError as error:
            if "VALIDATION_ERROR" not in str(error):
                raise
            # Left out as a failure, such a reply would never be discouraged.
            told = f"That is not a valid action. Its schema: {json.dumps(self._fields)}"
            return Invalid(observation=told, details={"invalid": 1.0})
        info = {"invalid": 0} | (result.metadata or {})
        return as_step("" if result.done else self._shown(result), result.reward or 0.0, result.done, info)

    async def _own_session(self) -> Session:
        assert self._session
        first = self._session
        if self._has_moved or first.is_open:
            self._sessions.keep(first)
        else:
            self._session = await self._sessions.open(self._arguments, to_play=True)
            if self._shown(self._session.opening) != self._shown(first.opening):
                raise EtudeError(
                    f"The OpenEnv server gave two different first observations on {self._place}. It allows "
                    f"{self._sessions.limit} sessions, so an episode may be reset twice. Make its problem from the "
                    "seed, or raise its max_concurrent_envs and environment.args.sessions."
                )
        self._has_moved = True
        return self._session

    def _action(self, said: str) -> Row:
        """The reply as the one field, or as a JSON object of them. It is for the server to say if that is valid."""
        (name, field), *others = self._fields.items()
        kinds = {kind.get("type") for kind in [field, *field.get("anyOf", [])]}
        if not others and "string" in kinds:
            return {name: said}
        try:
            value = json.loads(said.removeprefix("```json").strip("`"))
        except (ValueError, RecursionError):
            value = said
        return value if others and isinstance(value, dict) else {name: value}

    def _shown(self, result: Any) -> Observation:
        # The server repeats its metadata, which is for the trainer, inside the observation.
        shown = {name: value for name, value in result.observation.items() if name != "metadata"}
        if self._observation and self._observation not in shown:
            raise EtudeError(f"environment.args.observation must be one of these fields: {', '.join(shown)}.")
        value = shown[self._observation] if self._observation else shown
        if isinstance(value, str) and value.startswith(("data:image/", *BASE64_STARTS)):
            return [{"type": "image", "image": f"data:;base64,{value.rpartition(',')[2]}"}]
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    async def close(self) -> None:
        if self._session:
            await self._sessions.close(self._session)


@cache
def _action_fields(url: str, headers: tuple[tuple[str, str], ...], chosen: str | None) -> Row:
    """The schemas of the fields that a reply fills: the one chosen, those required, `message`, or else all."""
    address = f"{url.rstrip('/')}/schema".replace("ws", "http", url.startswith("ws"))
    response = httpx2.get(address, headers=headers, timeout=CALL_SECONDS, trust_env=not is_local(address))
    schema = response.raise_for_status().json()["action"]
    fields = {name: field for name, field in schema["properties"].items() if name != "metadata"}
    if chosen and chosen not in fields:
        raise EtudeError(f"environment.args.action must be one of these fields: {', '.join(fields)}.")
    if not fields:
        raise EtudeError(f"The actions of {url} have no fields. If it serves tools, give its /mcp in tools.mcp.")
    names = [chosen] if chosen else schema.get("required") or (["message"] if "message" in fields else fields)
    return {name: fields[name] for name in names}


Adapter = OpenEnv
