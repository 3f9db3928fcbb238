"""An environment in Gymnasium's style, as an `Env`. Each episode has its own instance, which is never copied."""

import asyncio
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from etude.data.seeded import options_of, seed_of
from etude.envs.calls import has_async
from etude.envs.checks import as_step, checked_prompt
from etude.envs.factory import Factory
from etude.envs.spec import EnvSpec
from etude.errors import EtudeError
from etude.protocols import Env, Reply, Step
from etude.types import Problem
from etude.utils import plugins
from etude.utils.threads import SerialThread, in_thread

# How long a call in progress may delay `close`.
GRACE_SECONDS = 1.0


def gymnasium_spec(factory: Factory, turns: int, seconds: float) -> EnvSpec:
    name, kind = factory.name, factory.kind
    if factory.is_instance:
        raise EtudeError(f"Each episode needs its own {name}, so give the class, or a function that makes one.")
    make = partial(GymEnv, factory, is_async := has_async(kind, "reset", "step"))
    return EnvSpec(name, make, turns, needs_prompts=False, seconds=seconds, is_async=is_async, code=kind)


class GymEnv(Env):
    """The user's instance is made, called and closed on one thread, as a database connection needs.

    That is the shared event loop's thread if the instance is async. Otherwise it is its own, so that it may block.
    """

    def __init__(self, factory: Factory, is_async: bool, problem: Problem) -> None:
        self._factory, self._place = factory, problem.place
        self._thread = None if is_async else SerialThread()
        self._submit = self._thread and self._thread.submit
        self._instance: Any = None

    async def reset(self, problem: Problem) -> Any:
        result = await self._call("reset", partial(self._reset, problem), self._submit)
        text, _ = self._unpacked(result, "reset", "(text, info)")
        # From an `Env`, None would stand for the problem's own prompt. The runner checks anything else.
        return (
            checked_prompt(text, plugins.place_of(self._factory.kind, "reset"), self._place) if text is None else text
        )

    def _reset(self, problem: Problem) -> Any:
        self._instance = self._factory.make()
        given = {"seed": seed_of(problem), "options": options_of(problem)}
        taken = inspect.signature(type(self._instance).reset).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in taken.values())
        return self._instance.reset(**{name: value for name, value in given.items() if name in taken or takes_any})

    async def step(self, reply: Reply) -> Step:
        result = await self._call("step", partial(self._instance.step, str(reply)), self._submit)
        form = "(text, reward, terminated, truncated, info)"
        text, reward, terminated, truncated, info = self._unpacked(result, "step", form)
        return as_step(text, reward, terminated or truncated, info)

    async def close(self) -> None:
        closing = asyncio.ensure_future(self._call("close", self._close, self._thread and self._thread.submit_last))
        await asyncio.wait([closing], timeout=GRACE_SECONDS)
        # If its own thread is stuck in a call, closing it from another may be what ends that call.
        await (closing if self._instance is None else self._call("close", self._close, in_thread))

    def _close(self) -> Any:
        instance, self._instance = self._instance, None
        return instance.close() if hasattr(instance, "close") else None

    async def _call(self, method: str, function: Callable[[], Any], submit: Any) -> Any:
        """`submit` runs the function on some thread. Without it, the function runs here."""
        name = f"{self._factory.name}.{method}"
        guarded = partial(plugins.guarded, name, self._place, function)
        result = await asyncio.wrap_future(submit(guarded)) if submit else guarded()
        return await plugins.guarded_await(name, self._place, result) if inspect.isawaitable(result) else result

    def _unpacked(self, result: Any, method: str, form: str) -> tuple[Any, ...]:
        if not (isinstance(result, tuple | list) and len(result) == form.count(",") + 1):
            source = plugins.place_of(self._factory.kind, method)
            raise EtudeError(f"{source} returned {result!r:.80} on {self._place}. It must return {form}.")
        return tuple(result)
