"""Work that goes on beside the caller's."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

Result = TypeVar("Result")


def in_thread(function: Callable[..., Result], *arguments: Any) -> Future[Result]:
    """Call the function in a thread of its own which, unlike an executor's, does not keep the process from ending."""
    future: Future[Result] = Future()
    future.set_running_or_notify_cancel()
    threading.Thread(target=_settle, args=(future, partial(function, *arguments)), daemon=True).start()
    return future


def _settle(future: Future[Result], function: Callable[[], Result]) -> None:
    try:
        future.set_result(function())
    except BaseException as error:
        future.set_exception(error)


class SerialThread:
    """One thread that makes its calls in order, and does not keep the process from ending."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        threading.Thread(target=self._work, daemon=True).start()

    def submit(self, function: Callable[[], Result]) -> Future[Result]:
        future: Future[Result] = Future()
        self._calls.put((future, function))
        return future

    def submit_last(self, function: Callable[[], Result]) -> Future[Result]:
        future = self.submit(function)
        self._calls.put(None)
        return future

    def _work(self) -> None:
        for future, function in iter(self._calls.get, None):
            if future.set_running_or_notify_cancel():
                _settle(future, function)
