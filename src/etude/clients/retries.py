"""The one policy for trying again, which servers, commands and reward functions share."""

import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import Any

from tenacity import RetryCallState, Retrying, retry_if_exception_type, stop_after_attempt, wait_exponential

from etude.errors import EtudeError

FIRST_WAIT_SECONDS, MAX_WAIT_SECONDS = 1.0, 60.0
# A run does better to save and stop than to sit out a longer Retry-After.
MAX_RETRY_AFTER_SECONDS = 900.0


class Outage(Exception):
    """A failure that may pass. `wait` is the seconds for which a server asked to be left alone."""

    def __init__(self, reason: str, wait: float = 0.0, status: int = 0) -> None:
        too_long = f"; it asks for a wait of {wait:,.0f} s" * (wait > MAX_RETRY_AFTER_SECONDS)
        super().__init__(reason + too_long)
        self.wait, self.status, self.tries = wait, status, 1


class Refusal(EtudeError):
    """A server's answer that the same request would get again."""

    def __init__(self, reason: str, status: int) -> None:
        super().__init__(reason)
        self.status = status


def retrying(retries: int, before_wait: Callable[[Outage], None]) -> Retrying:
    """A caller that tries a function again after each `Outage`, up to `retries` times, and then raises the last."""
    backoff = wait_exponential(FIRST_WAIT_SECONDS, MAX_WAIT_SECONDS)

    def outage(state: RetryCallState) -> Any:
        return state.outcome and state.outcome.exception()

    def asks_too_much(state: RetryCallState) -> bool:
        return bool(outage(state).wait > MAX_RETRY_AFTER_SECONDS)

    return Retrying(
        retry=retry_if_exception_type(Outage),
        wait=lambda state: max(backoff(state), outage(state).wait),
        stop=lambda state: stop_after_attempt(retries + 1)(state) or asks_too_much(state),
        after=lambda state: setattr(outage(state), "tries", state.attempt_number),
        before_sleep=lambda state: before_wait(outage(state)),
        reraise=True,
    )


def retry_after(error: BaseException) -> float:
    """The seconds to wait that an HTTP library's error carries, in `retry-after-ms` or `Retry-After`, or else 0."""
    given = getattr(getattr(error, "response", None), "headers", None) or getattr(error, "headers", None)
    headers = {str(name).lower(): str(value) for name, value in getattr(given, "items", list)()}
    for name, unit in (("retry-after-ms", 1e-3), ("retry-after", 1.0)):
        with suppress(KeyError, ValueError):
            if 0 <= (seconds := float(headers[name]) * unit) < float("inf"):
                return seconds
    with suppress(KeyError, ValueError, OverflowError):
        date = parsedate_to_datetime(headers["retry-after"])
        return max(0.0, date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time.time())
    return 0.0
