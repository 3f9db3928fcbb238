"""A deadline for a user's function, which must run in this process."""

import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from etude.utils.threads import in_thread

Result = TypeVar("Result")


class Overdue(BaseException):
    """A call ran past its deadline. Not an Exception, so that a reward's `except Exception` lets it through."""


class Deadline:
    """Gives each call in a batch `seconds` of its own. One watchdog thread serves the whole batch."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds

    def map(self, call: Callable[[Any], Result], items: list[Any]) -> list[Result]:
        """Call `call` on each item. `self.done` counts those that returned, and so says which raised or was overdue."""
        self.done = 0
        # Rewards often set alarms or hold a database connection, which need the calling thread.
        if threading.current_thread() is threading.main_thread() and hasattr(signal, "SIGUSR2"):
            return self._interrupting(call, items)
        outcome = in_thread(self._run, call, items)
        if self._stalled(outcome):
            raise Overdue  # The thread cannot be stopped, and is abandoned.
        return outcome.result()

    def _run(self, call: Callable[[Any], Result], items: list[Any]) -> list[Result]:
        results = []
        for item in items:
            results.append(call(item))
            self.done += 1
        return results

    def _stalled(self, future: Future[Any]) -> bool:
        """Wait until the future is settled or one call has taken too long, and return whether a call has."""
        tick = min(self.seconds / 4, 1.0)
        seen, waited = self.done, 0.0
        while not wait([future], tick).done:
            seen, waited = self.done, waited + tick if self.done == seen else 0.0
            if waited >= self.seconds:
                return True
        return False

    def _interrupting(self, call: Callable[[Any], Result], items: list[Any]) -> list[Result]:
        finished: Future[None] = Future()
        caller = threading.get_ident()

        def interrupt(*_: Any) -> None:
            if not finished.done():
                raise Overdue

        def watch() -> None:
            while self._stalled(finished):
                signal.pthread_kill(caller, signal.SIGUSR2)

        previous_handler = signal.signal(signal.SIGUSR2, interrupt)
        watchdog = in_thread(watch)
        try:
            return self._run(call, items)
        finally:
            finished.set_result(None)
            watchdog.result()
            signal.signal(signal.SIGUSR2, previous_handler)
