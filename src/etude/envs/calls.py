"""Calls to an environment's code, which may be plain or async, and may raise or hang."""

import asyncio
import inspect
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any

from etude.errors import EtudeError
from etude.rewards.calling import event_loop
from etude.rewards.deadline import Deadline, Overdue
from etude.utils import plugins
from etude.utils.console import note

# How long a batch waits for all its episodes to close.
CLOSE_SECONDS = 15.0


@dataclass(frozen=True)
class EnvCall:
    """A function to call. Its name and its problem's place are for messages."""

    name: str
    place: str | None
    function: Callable[[], Any]
    is_timed: bool = False
    """Whether a future that it returns has a deadline. A built-in environment's future keeps its own time."""
    may_lag: bool = False
    """Whether its result is None, should it stall once other episodes have ended."""

    def start(self, seconds: float | None = None) -> Any:
        """Its result, the `EtudeError` that it failed with, or a `Pending` if it goes on in the background."""
        try:
            result = plugins.guarded(self.name, self.place, self.function)
        except EtudeError as error:
            return error
        if isinstance(result, Future):
            is_timed = self.is_timed
        elif is_timed := inspect.isawaitable(result):
            awaited = plugins.guarded_await(self.name, self.place, result)
            result = asyncio.run_coroutine_threadsafe(awaited, event_loop())
        else:
            return result
        return Pending(self, result, time.monotonic() + seconds if seconds and is_timed else math.inf)

    def overdue(self, seconds: float | None) -> EtudeError:
        return EtudeError(
            f"{self.name} gave no answer within {seconds:g} seconds on {self.place}. If it needs longer, raise "
            "reward.timeout."
        )


@dataclass(frozen=True)
class Pending:
    """A call that has not answered yet."""

    call: EnvCall
    future: Future[Any]
    deadline: float


def start_all(calls: list[EnvCall], seconds: float | None) -> list[Any]:
    """Start each call. Plain functions run here, one by one, since they may hold what only this thread can use."""
    if not (seconds and calls):
        return [call.start() for call in calls]
    deadline = Deadline(seconds)
    try:
        return deadline.map(lambda call: call.start(seconds), calls)
    except Overdue:
        raise calls[min(deadline.done, len(calls) - 1)].overdue(seconds) from None


def run_all(calls: list[EnvCall], seconds: float | None) -> list[Any]:
    """Make the calls and wait for their results, or raise the first failure."""
    started = start_all(calls, seconds)
    try:
        return [_result(outcome, seconds) for outcome in started]
    finally:
        for outcome in started:
            if isinstance(outcome, Pending):
                outcome.future.cancel()


def _result(outcome: Any, seconds: float | None) -> Any:
    if isinstance(outcome, EtudeError):
        raise outcome
    if not isinstance(outcome, Pending):
        return outcome
    try:
        return outcome.future.result(None if math.isinf(outcome.deadline) else seconds)
    except TimeoutError:
        raise outcome.call.overdue(seconds) from None


def close_all(envs: Sequence[Any], name: str) -> None:
    """Call each one's `close`, if it has one. A failure is told, and does not keep the others open."""
    started = [EnvCall(f"{name}.close", None, env.close).start() for env in envs if hasattr(env, "close")]
    done, late = wait([outcome.future for outcome in started if isinstance(outcome, Pending)], CLOSE_SECONDS)
    faults = [str(outcome) for outcome in started if isinstance(outcome, EtudeError)]
    faults += [str(future.exception()) for future in done if future.exception()]
    faults += [f"{name}.close gave no answer within {CLOSE_SECONDS:g} seconds."] * len(late)
    if faults:
        note(f"{len(faults)} of {len(envs)} episodes did not close. {faults[0]}")


def has_async(kind: type, *methods: str) -> bool:
    return any(inspect.iscoroutinefunction(getattr(kind, name, None)) for name in methods)
