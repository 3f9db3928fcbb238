"""Ctrl-C, and a scheduler's SIGTERM, stop a run only where its state is whole."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def _handled_by(handler: Callable[[int, Any], Any]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    usual = {number: signal.signal(number, handler) for number in SIGNALS}
    try:
        yield
    finally:
        for number, previous in usual.items():
            signal.signal(number, previous)


def interruptible() -> AbstractContextManager[None]:
    """Either signal raises KeyboardInterrupt."""
    return _handled_by(signal.default_int_handler)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """A signal takes effect when the block ends. A second one takes effect at once."""
    received: list[int] = []

    def remember(number: int, _: Any) -> None:
        received.append(number)
        if len(received) > 1:
            raise KeyboardInterrupt

    with _handled_by(remember):
        yield
    if received:
        raise KeyboardInterrupt
