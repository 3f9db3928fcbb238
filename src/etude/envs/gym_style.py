"""A text environment in Gymnasium's style, as an `Env`. Each episode has its own instance, which is never copied."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from etude.data.seeded import options_of, seed_of
from etude.envs.hosting import Hosted
from etude.envs.spec import as_reward, checked_prompt, has_async
from etude.errors import EtudeError
from etude.protocols import Env, Prompt, Reply, Step
from etude.types import Problem
from etude.utils import plugins

SUCCESS_KEYS = ("success", "is_success")
MAX_DETAILS = 20


def is_gym_style(kind: type) -> bool:
    """An `Env` takes a problem where this takes a seed."""
    reset = getattr(kind, "reset", None)
    return callable(reset) and not {"seed", "options"}.isdisjoint(inspect.signature(reset).parameters)


def as_step(text: Any, reward: Any, done: Any, info: Any) -> Step:
    """`info` may say whether it was a success, and its other numbers are logged."""
    info = info if isinstance(info, Mapping) else {}
    success = next((info[key] for key in SUCCESS_KEYS if key in info), None)
    numbers = ((str(key), as_reward(value)) for key, value in info.items() if key not in SUCCESS_KEYS)
    details = dict([(key, number) for key, number in numbers if number is not None][:MAX_DETAILS])
    # An empty observation is still a turn.
    observation = [{"role": "user", "content": text}] if isinstance(text, str) else text
    return Step(reward, observation, None, bool(done), success, details)


class GymEnv(Env):
    def __init__(self, kind: type, make: Callable[[], Any]) -> None:
        self._kind, self._name = kind, kind.__name__
        self._hosted = Hosted(make, has_async(kind, "reset", "step"))

    async def reset(self, problem: Problem) -> Prompt:
        self._place = problem.place
        given = {"seed": seed_of(problem), "options": options_of(problem)}
        taken = inspect.signature(self._kind.reset).parameters  # type: ignore[attr-defined]
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in taken.values())
        arguments = {name: value for name, value in given.items() if name in taken or takes_any}
        result = await self._hosted.call(f"{self._name}.reset", self._place, lambda env: env.reset(**arguments))
        text, _ = self._unpacked(result, "reset", "(text, info)")
        return checked_prompt(text, plugins.place_of(self._kind, "reset"), self._place)

    async def step(self, reply: Reply) -> Step:
        result = await self._hosted.call(f"{self._name}.step", self._place, lambda env: env.step(str(reply)))
        form = "(text, reward, terminated, truncated, info)"
        text, reward, terminated, truncated, info = self._unpacked(result, "step", form)
        return as_step(text, reward, terminated or truncated, info)

    async def close(self) -> None:
        await self._hosted.close(f"{self._name}.close")

    def _unpacked(self, result: Any, method: str, form: str) -> tuple[Any, ...]:
        if not (isinstance(result, tuple | list) and len(result) == form.count(",") + 1):
            source = plugins.place_of(self._kind, method)
            raise EtudeError(f"{source} returned {result!r:.80} on {self._place}. It must return {form}.")
        return tuple(result)
