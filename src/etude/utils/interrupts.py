"""Ctrl-C, and a scheduler's SIGTERM, stop a run only where its state is whole."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def handled_by(handler: Callable[[int, Any], Any] | signal.Handlers) -> Iterator[None]:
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
    """Make both SIGINT and SIGTERM raise KeyboardInterrupt."""
    return handled_by(signal.default_int_handler)


class _Delay:
    received = 0

    def __call__(self, number: int, _: Any) -> None:
        self.received += 1
        if self.received > 1:
            raise KeyboardInterrupt


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Delay a signal until the block ends. A second signal takes effect at once."""
    if isinstance(signal.getsignal(signal.SIGINT), _Delay):
        yield  # The outer block ends later.
        return
    delay = _Delay()
    with handled_by(delay):
        yield
    if delay.received:
        raise KeyboardInterrupt
