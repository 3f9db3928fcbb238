"""Where a user's object lives during its episode, and how it is closed."""

import asyncio
import inspect
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from functools import partial
from typing import Any

from etude.errors import EtudeError
from etude.rewards.calling import event_loop
from etude.utils import plugins
from etude.utils.console import note
from etude.utils.threads import SerialThread, in_thread

# How long a call in progress may delay `close`, and how long a batch waits for all its episodes to close.
GRACE_SECONDS, CLOSE_SECONDS = 1.0, 15.0


class Hosted:
    """An object that is made, called and closed on one thread, as a database connection needs.

    That is the shared event loop's if the object is async. Otherwise it is its own, so that it may block.
    """

    def __init__(self, make: Callable[[], Any], is_async: bool) -> None:
        self._make = make
        self._thread = None if is_async else SerialThread()
        self._instance: Any = None

    async def call(self, name: str, place: str | None, use: Callable[[Any], Any]) -> Any:
        """`use` is given the object. `name` and `place` are for a message, should it raise."""

        def run() -> Any:
            if self._instance is None:
                self._instance = self._make()
            return use(self._instance)

        return await self._run(name, place, run, self._thread.submit if self._thread else None)

    async def close(self, name: str) -> None:
        closing = asyncio.ensure_future(self._run(name, None, self._close, self._thread and self._thread.submit_last))
        await asyncio.wait([closing], timeout=GRACE_SECONDS)
        # If its own thread is stuck in a call, closing it from another may be what ends that call.
        await (closing if self._instance is None else self._run(name, None, self._close, in_thread))

    def _close(self) -> Any:
        instance, self._instance = self._instance, None
        return instance.close() if hasattr(instance, "close") else None

    @staticmethod
    async def _run(name: str, place: str | None, function: Callable[[], Any], submit: Any) -> Any:
        guarded = partial(plugins.guarded, name, place, function)
        result = await asyncio.wrap_future(submit(guarded)) if submit else guarded()
        return await plugins.guarded_await(name, place, result) if inspect.isawaitable(result) else result


def close_all(envs: Sequence[Any], name: str) -> None:
    """Call each one's `close`, if it has one. A failure is told, and does not keep the others open."""
    closing, faults = [], []
    for env in envs:
        try:
            result = plugins.guarded(f"{name}.close", None, env.close) if hasattr(env, "close") else None
        except EtudeError as error:
            faults.append(str(error))
            continue
        if inspect.isawaitable(result):
            guarded = plugins.guarded_await(f"{name}.close", None, result)
            closing.append(asyncio.run_coroutine_threadsafe(guarded, event_loop()))
    done, late = wait(closing, CLOSE_SECONDS)
    faults += [str(future.exception()) for future in done if future.exception()]
    faults += [f"{name}.close gave no answer within {CLOSE_SECONDS:g} seconds."] * len(late)
    if faults:
        note(f"{len(faults)} of {len(envs)} episodes did not close. {faults[0]}")
