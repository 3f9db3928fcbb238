"""The routes of OpenAI's API that Etude serves, and the API of a run's agents."""

import json
from collections.abc import Mapping, Sequence
from concurrent.futures import Future

from etude.envs.agents.chat import Refusal, Request
from etude.envs.agents.responses import Response, refused
from etude.envs.agents.session import RUNNING, Session, ended
from etude.types import Row

# A client sends all of a conversation's images again in each turn.
MAX_REQUEST_BYTES = 1 << 26
COMPLETIONS = "/v1/chat/completions"


class ChatApi:
    """The API of a run's agents, in which a key lets its holder into one episode."""

    def __init__(self, roles: Sequence[str]) -> None:
        self._roles = roles
        self.sessions: dict[str, Session] = {}
        """The episodes in progress, by key."""

    def respond(self, path: str, headers: Mapping[str, str], body: bytes) -> Future[Response]:
        """The caller cancels the future if its client hangs up."""
        future: Future[Response] = Future()
        try:
            session = self._session_of(bearer_key(headers))
            if path != COMPLETIONS:
                future.set_result(models_at(path, self._roles))
            else:
                retries = headers.get("x-stainless-retry-count", "")  # The `openai` client counts its own.
                request = Request.parse(within_limit(body))
                session.submit(request, int(retries[:9]) if retries.isdecimal() else 0, future)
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


def bearer_key(headers: Mapping[str, str]) -> str:
    return headers.get("authorization", "").removeprefix("Bearer ")


def within_limit(body: bytes) -> bytes:
    if len(body) > MAX_REQUEST_BYTES:
        raise Refusal(f"The request is over the limit of {MAX_REQUEST_BYTES:,} bytes.", 413)
    return body


def models_at(path: str, roles: Sequence[str]) -> Response:
    """The response at any path but that of chat completions. Each role is listed as a model."""
    if path == "/v1/models":
        return Response(json.dumps({"object": "list", "data": list(map(_model, roles))}))
    if (name := path.removeprefix("/v1/models/")) == path:
        raise Refusal(f"Etude serves only {COMPLETIONS} and /v1/models. Have the client use that API.", 404)
    role_of(name, roles)
    return Response(json.dumps(_model(name)))


def role_of(model: str, roles: Sequence[str]) -> str:
    """The role that a request's `model` names. A lone role answers to any name."""
    if len(roles) > 1 and model not in roles:
        raise Refusal(f"The model must be one of the roles: {', '.join(roles)}.", 404, "model_not_found", "model")
    return model if len(roles) > 1 else roles[0]


def _model(name: str) -> Row:
    return {"id": name, "object": "model", "created": 0, "owned_by": "etude"}
