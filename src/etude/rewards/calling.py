"""Calling a user's reward function: against a deadline, side by side if it is async, and again if it raises."""

import asyncio
import inspect
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from etude.clients.retries import Outage, retry_after, retrying
from etude.errors import EtudeError, brief
from etude.rewards.deadline import Deadline, Overdue
from etude.rewards.types import RETRIES, Context
from etude.utils.console import NoteOnce
from etude.utils.plugins import where

CALL_SECONDS = 60
CONCURRENT_CALLS = 64


@cache
def event_loop() -> asyncio.AbstractEventLoop:
    """The process's one background event loop. A reward's client may be bound to the loop that it first ran on."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


@dataclass(frozen=True)
class Raised:
    """The outcome of a call that failed."""

    error: BaseException


class Caller:
    def __init__(self, name: str, retries: int) -> None:
        self._name = name
        self._retries = retries
        self._note_once = NoteOnce()

    def run(
        self, calls: Sequence[Callable[[], Any]], places: Sequence[str], seconds: float, context: Context
    ) -> list[Any]:
        """The calls' results. `places` says what each is about, for messages."""
        results: dict[int, Any] = {}
        failures: Counter[int] = Counter()
        due: dict[int, Outage] = {}
        """The calls that have failed, and have not been waited for."""

        def try_all() -> None:
            waiting = [index for index in range(len(calls)) if index not in results]
            for index, outcome in zip(waiting, _try([calls[index] for index in waiting], seconds), strict=False):
                if not isinstance(outcome, Raised):
                    results[index] = outcome
                    continue
                error, failures[index] = outcome.error, failures[index] + 1
                message = self._failure(error, places[index], seconds, failures[index])
                if failures[index] > self._retries or context.is_trial or not isinstance(error, Exception):
                    raise EtudeError(message) from error
                due[index] = Outage(message.removesuffix("."), retry_after(error))

        def result(index: int) -> Any:
            if not due and index not in results:
                try_all()
            if index in results:
                return results[index]
            raise max(due.values(), key=lambda outage: outage.wait)

        def before_wait(outage: Outage) -> None:
            context.count(RETRIES, len(due))
            due.clear()
            self._note_once(f"{outage}. A call is tried up to {self._retries} times more (reward.retries).")

        policy = retrying(self._retries, before_wait)
        try:
            return [results[index] if index in results else policy(result, index) for index in range(len(calls))]
        except Outage as outage:
            raise EtudeError(f"{outage}. The same command resumes.") from None

    def _failure(self, error: BaseException, place: str, seconds: float, tries: int) -> str:
        if isinstance(error, Overdue):
            return (
                f"The reward '{self._name}' gave no answer within {seconds:g} seconds on {place}. "
                "If it needs longer, raise reward.timeout."
            )
        repeated = f" It was tried {tries} times." if tries > 1 else ""
        return f"The reward '{self._name}' failed on {place} with {brief(error)}{where(error)}.{repeated}"


def _try(calls: list[Callable[[], Any]], seconds: float) -> list[Any]:
    """The calls' outcomes, up to the first failure. No more are begun then, since a server may want a pause."""
    outcomes: list[Any] = []
    try:
        Deadline(seconds).map(lambda call: outcomes.append(call()), calls)
    except (Exception, Overdue, SystemExit) as error:
        outcomes = [*outcomes[: len(calls) - 1], Raised(error)]
    return _awaited(outcomes, seconds) if any(map(inspect.isawaitable, outcomes)) else outcomes


def _awaited(outcomes: list[Any], seconds: float) -> list[Any]:
    gate = asyncio.Semaphore(CONCURRENT_CALLS)

    async def settle(outcome: Any) -> Any:
        async with gate:
            try:
                return await outcome if inspect.isawaitable(outcome) else outcome
            except (Exception, SystemExit) as error:
                return Raised(error)

    futures = [asyncio.run_coroutine_threadsafe(settle(outcome), event_loop()) for outcome in outcomes]
    settled = []
    try:
        # Timed from this thread, which also catches a coroutine that blocks the loop.
        for future in futures:
            settled.append(future.result(seconds))
    except TimeoutError:
        settled.append(Raised(Overdue()))
    finally:
        for future in futures:
            future.cancel()
    return settled
