"""One run of a user's agent, and the requests that it has made."""

import asyncio
import inspect
import secrets
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from etude.envs.agents.chat import Answer, Body, Refusal, Request
from etude.envs.agents.request_images import RequestImages
from etude.envs.agents.responses import Response, answered, refused
from etude.rewards.calling import event_loop
from etude.types import Problem
from etude.utils import plugins
from etude.utils.threads import in_thread

RUNNING: ContextVar["Session"] = ContextVar("session")
"""The episode that the calling thread or task belongs to."""


def ended() -> Refusal:
    return Refusal("This key belongs to no episode in progress.", 401, "invalid_api_key")


class Server(Protocol):
    """A session needs a server that sends it the requests with its key, from `admit` until `dismiss`."""

    def admit(self, key: str, session: "Session") -> str: ...

    def dismiss(self, key: str) -> None: ...


@dataclass
class _Asked:
    """A request, and the client's latest attempt at it."""

    answer: Future[Answer]
    retries: int
    response: Future[Response]


class Session:
    """An agent at work on a problem. It has a thread of its own or, if it is async, the shared event loop."""

    def __init__(
        self, agent: Callable[..., Any], name: str, server: Server, fetches_images: bool, problem: Problem
    ) -> None:
        self._agent, self._name, self._server = agent, name, server
        self.images = RequestImages(fetches_images)
        self._key = f"etude-{secrets.token_urlsafe(24)}"
        self._lock = threading.RLock()
        self._requests: list[Request] = []
        self._asked: dict[int, list[_Asked]] = {}
        self._waiter: Future[bool] | None = None
        self._coroutine: Future[Any] | None = None
        self.is_closed = False
        self.outcome = in_thread(self._run, problem.copy(), server.admit(self._key, self))
        """What the agent returns or raises."""
        self.outcome.add_done_callback(lambda _: self._wake())

    def _run(self, problem: Problem, base_url: str) -> Any:
        RUNNING.set(self)
        result = plugins.guarded(self._name, problem.place, self._agent, problem, base_url, self._key)
        if not inspect.isawaitable(result):
            return result
        guarded = plugins.guarded_await(self._name, problem.place, result)
        self._coroutine = asyncio.run_coroutine_threadsafe(guarded, event_loop())
        return self._coroutine.result()

    def submit(self, request: Request, retries: int, response: Future[Response]) -> None:
        """A retry gets the first attempt's reply. `retries` is the client's own count, if it gives one."""
        with self._lock:
            if self.is_closed:
                raise ended()
            alike = self._asked.setdefault(request.digest, [])
            abandoned = [asked for asked in alike if asked.response.cancelled()]
            # The client may have given up just as its response was sent.
            if earlier := abandoned or [asked for asked in alike if asked.retries < retries]:
                asked = earlier[-1]
                asked.retries, asked.response = retries, response
            else:
                alike.append(asked := _Asked(request.answer, retries, response))
                self._requests.append(request)
                self._wake()
        asked.answer.add_done_callback(partial(_deliver, request.body, response))

    def next_event(self) -> Future[bool]:
        """Gives True once there is a request to take, or the agent has returned or raised."""
        waiter: Future[bool] = Future()
        waiter.set_running_or_notify_cancel()
        with self._lock:
            self._waiter = waiter
            self._wake()
        return waiter

    def take_requests(self) -> list[Request]:
        """The requests made since the last call. There are none once the agent has returned or raised."""
        with self._lock:
            requests, self._requests = self._requests, []
        return [] if self.outcome.done() else requests

    def _wake(self) -> None:
        with self._lock:
            if self._waiter and (self._requests or self.outcome.done()):
                waiter, self._waiter = self._waiter, None
                waiter.set_result(True)

    def close(self) -> None:
        """An agent that is still running is cancelled if it is async, and otherwise refused at its next call."""
        self._server.dismiss(self._key)
        with self._lock:
            self.is_closed, asked, self._asked = True, self._asked, {}
        for answer in (each.answer for alike in asked.values() for each in alike if not each.answer.done()):
            answer.set_exception(ended())
        if self._coroutine:
            self._coroutine.cancel()


def _deliver(body: Body, response: Future[Response], answer: Future[Answer]) -> None:
    if response.set_running_or_notify_cancel():
        try:
            response.set_result(answered(body, answer.result()))
        except Refusal as refusal:
            response.set_result(refused(refusal))
        except Exception as error:  # A future's callback would swallow it, and leave the client waiting.
            response.set_exception(error)
