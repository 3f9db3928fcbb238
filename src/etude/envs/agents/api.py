"""The routes of OpenAI's API that Etude serves. A key lets its holder into one episode."""

import json
from collections.abc import Mapping, Sequence
from concurrent.futures import Future

from etude.envs.agents.chat import Refusal, Request
from etude.envs.agents.responses import Response, refused
from etude.envs.agents.session import RUNNING, Session, ended
from etude.types import Row

MAX_REQUEST_BYTES = 1 << 24


class ChatApi:
    def __init__(self, roles: Sequence[str]) -> None:
        self._roles = roles
        self.sessions: dict[str, Session] = {}
        """The episodes in progress, by key."""

    def respond(self, path: str, headers: Mapping[str, str], body: bytes) -> Future[Response]:
        """The caller cancels the future if its client hangs up."""
        future: Future[Response] = Future()
        try:
            session = self._session_of(headers.get("authorization", "").removeprefix("Bearer "))
            if path != "/v1/chat/completions":
                future.set_result(Response(json.dumps(self._models(path))))
            elif len(body) > MAX_REQUEST_BYTES:
                raise Refusal(f"The request is over the limit of {MAX_REQUEST_BYTES:,} bytes.", 413)
            else:
                retries = headers.get("x-stainless-retry-count", "")  # The `openai` client counts its own.
                session.submit(Request.parse(body), int(retries[:9]) if retries.isdecimal() else 0, future)
        except Refusal as refusal:
            future.set_result(refused(refusal))
        return future

    def _session_of(self, key: str) -> Session:
        session, caller = self.sessions.get(key), RUNNING.get(None)
        if session and caller and caller is not session and not caller.is_closed:
            raise Refusal(
                "This is another episode's key, so the reply would get that episode's reward. Episodes run side by "
                "side: keep the key and its client out of globals, os.environ and set_default_openai_client.",
                401,
                "invalid_api_key",
            )
        if not session:
            raise ended()
        return session

    def _models(self, path: str) -> Row:
        if path == "/v1/models":
            return {"object": "list", "data": list(map(_model, self._roles))}
        if (name := path.removeprefix("/v1/models/")) == path:
            raise Refusal("Etude serves only /v1/chat/completions. Have the agent use that API.", 404)
        role_of(name, self._roles)
        return _model(name)


def role_of(model: str, roles: Sequence[str]) -> str:
    """A lone role answers to any name."""
    if len(roles) > 1 and model not in roles:
        raise Refusal(f"The model must be one of agent.roles: {', '.join(roles)}.", 404, "model_not_found")
    return model if len(roles) > 1 else roles[0]


def _model(name: str) -> Row:
    return {"id": name, "object": "model", "created": 0, "owned_by": "etude"}
