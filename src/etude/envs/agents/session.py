"""One run of a user's agent, and the requests that it has made."""

import asyncio
import inspect
import secrets
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from etude import plugins
from etude.envs.agents.chat import Refusal, Request
from etude.rewards.calling import event_loop
from etude.threads import in_thread
from etude.types import Problem

if TYPE_CHECKING:
    from etude.envs.agents.server import ChatServer


def ended() -> Refusal:
    return Refusal("This key belongs to no episode in progress.", 401, "invalid_api_key")


class Session:
    def __init__(self, agent: Callable[..., Any], name: str, server: "ChatServer") -> None:
        self._agent, self._name, self._server = agent, name, server
        self._key = f"etude-{secrets.token_urlsafe(24)}"
        self._lock = threading.RLock()
        self._requests: list[Request] = []
        self._unanswered: list[Request] = []
        self._waiter: Future[list[Request]] | None = None
        self._coroutine: Future[Any] | None = None
        self._is_closed = False
        self.outcome: Future[Any] = Future()
        """What the agent returns or raises."""

    def start(self, problem: Problem) -> None:
        """The agent gets a thread of its own or, if it is async, the shared event loop."""
        base_url = self._server.admit(self._key, self)
        self.outcome = in_thread(self._run, problem, base_url)
        self.outcome.add_done_callback(lambda _: self._wake())

    def _run(self, problem: Problem, base_url: str) -> Any:
        result = plugins.guarded(self._name, problem.place, self._agent, problem, base_url, self._key)
        if not inspect.isawaitable(result):
            return result
        guarded = plugins.guarded_await(self._name, problem.place, result)
        self._coroutine = asyncio.run_coroutine_threadsafe(guarded, event_loop())
        return self._coroutine.result()

    def submit(self, request: Request) -> None:
        with self._lock:
            if self._is_closed:
                raise ended()
            self._requests.append(request)
            self._wake()

    def next_requests(self) -> Future[list[Request]]:
        """Those made since the last call, once there is one. It gives none if the agent has returned or raised."""
        waiter: Future[list[Request]] = Future()
        waiter.set_running_or_notify_cancel()
        with self._lock:
            self._waiter = waiter
            self._wake()
        return waiter

    def _wake(self) -> None:
        with self._lock:
            has_ended = self.outcome.done()
            new = [] if has_ended else self._requests
            if self._waiter and (new or has_ended):
                # Each request holds the whole conversation, so those that are answered are let go.
                self._unanswered = [request for request in self._unanswered if not request.answer.done()]
                self._unanswered += self._requests
                waiter, self._waiter, self._requests = self._waiter, None, []
                waiter.set_result(new)

    def close(self) -> None:
        """An agent that is still running is cancelled if it is async, and otherwise refused at its next call."""
        self._server.dismiss(self._key)
        with self._lock:
            self._is_closed = True
            for request in [*self._unanswered, *self._requests]:
                if not request.answer.done():
                    request.answer.set_exception(ended())
        if self._coroutine:
            self._coroutine.cancel()
