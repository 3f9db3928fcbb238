"""Ctrl-C, and a scheduler's SIGTERM, stop a run only where its state is whole."""

import inspect
import math
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FrameType
from typing import Any

SIGNALS = (signal.SIGINT, signal.SIGTERM)
# An interrupt waits this long for an import, which may be of a user's file that never ends.
IMPORT_SECONDS, RETRY_SECONDS = 120, 0.05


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
    if isinstance(signal.getsignal(signal.SIGINT), _AfterImports):
        return nullcontext()
    return handled_by(signal.default_int_handler)


def _import_depth(frame: FrameType | None) -> int:
    return sum(each.f_code.co_name == "_find_and_load" for each, _ in traceback.walk_stack(frame))


class _AfterImports:
    """A handler that raises KeyboardInterrupt, or sends itself the signal again if an import is under way."""

    def __init__(self) -> None:
        self._depth = _import_depth(inspect.currentframe())  # The job itself may have been started by an import.
        self._deadline = math.inf
        self.retry: threading.Timer | None = None

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.retry:
            self.retry.cancel()
        self._deadline = min(self._deadline, time.monotonic() + IMPORT_SECONDS)
        if _import_depth(frame) <= self._depth or time.monotonic() > self._deadline:
            self.retry, self._deadline = None, math.inf
            raise KeyboardInterrupt
        self.retry = threading.Timer(RETRY_SECONDS, signal.raise_signal, [number])
        self.retry.start()


@contextmanager
def interruptible_between_imports() -> Iterator[None]:
    """Delay an interrupt until any import has ended. A half-imported library stays broken for the process's life."""
    if isinstance(signal.getsignal(signal.SIGINT), _AfterImports | _Delay):
        yield
        return
    with handled_by(handler := _AfterImports()):
        try:
            yield
        finally:
            if handler.retry:
                handler.retry.cancel()
    if handler.retry:
        raise KeyboardInterrupt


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
