"""Checks and conversions of what an environment declares and returns."""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from etude.errors import EtudeError
from etude.protocols import Prompt, Step
from etude.rewards.types import MAX_REWARD
from etude.types import ACTOR

MAX_ROLES = 32
SUCCESS_KEYS = ("success", "is_success")
MAX_DETAILS = 20


def check_roles(name: str, roles: Any) -> None:
    """Refuse roles that could not name folders and metrics."""
    if not (
        isinstance(roles, list | tuple)
        and all(isinstance(role, str) and role.replace("-", "_").isidentifier() for role in roles)
        and 0 < len(roles) == len({role.lower() for role in roles}) <= MAX_ROLES
    ):
        raise EtudeError(
            f"{name}.roles is {roles!r:.80}. It must list 1 to {MAX_ROLES} different names of letters, "
            "digits, - and _, as in ('writer', 'critic')."
        )


def check_models(models: Sequence[str], roles: Sequence[str]) -> None:
    if models and len(models) != len(roles):
        raise EtudeError(f"team.models must name a model for each of these, in order: {', '.join(roles)}.")


def checked_prompt(prompt: Any, source: str, place: str, role: str = ACTOR) -> Prompt:
    """The prompt, if it is text or messages. Its images must have been `marked`."""
    messages = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]
    are_messages = all(
        isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))
        for message in messages
    )
    if not (are_messages and prompt):
        whom = "" if role == ACTOR else f" for the role '{role}'"
        raise EtudeError(
            f"{source} returned {prompt!r:.80}{whom} on {place}. It must give text, an image, a list of texts and "
            "images, or a list of messages with a 'role' and a 'content'."
        )
    checked: Prompt = prompt
    return checked


def checked_step(step: Any, source: str, place: str, may_observe: bool = True) -> Step:
    """The step with a plain reward and success. Unless `may_observe`, only a prompt can continue the episode."""
    if not isinstance(step, Step):
        raise EtudeError(f"{source} returned {step!r:.80} on {place}. It must return an etude.Step.")
    if (reward := as_reward(step.reward)) is None:
        raise EtudeError(
            f"{source} gave reward={step.reward!r:.40} on {place}. It must be a finite number, within ±{MAX_REWARD:g}."
        )
    if not step.done and step.prompt is None:
        if step.observation is None or not may_observe:
            needs = "an `observation` or a `prompt`" if may_observe else "a `prompt` for the next role"
            raise EtudeError(f"{source} gave a Step on {place} that is not `done`, so it needs {needs}.")
        checked_prompt(step.observation, f"{source}, as its observation,", place)
    success = as_success(step.success)
    return step if reward is step.reward and success is step.success else replace(step, reward=reward, success=success)


def as_reward(value: Any) -> float | None:
    """The value as a float, or None if it is not a number that a reward may be."""
    value = value.item() if hasattr(value, "item") and not getattr(value, "ndim", 0) else value
    return float(value) if isinstance(value, numbers.Real) and abs(float(value)) <= MAX_REWARD else None


def as_success(value: Any) -> bool | None:
    """The value as a verdict. None says nothing, and a share under 1 is not success."""
    share = as_reward(value)
    return None if value is None else bool(value) if share is None else share >= 1


def as_step(text: Any, reward: Any, done: Any, info: Any) -> Step:
    """A step from Gymnasium's parts. `info` may say whether it was a success, and its other numbers are logged."""
    info = info if isinstance(info, Mapping) else {}
    success = next((info[key] for key in SUCCESS_KEYS if key in info), None)
    figures = ((str(key), as_reward(value)) for key, value in info.items() if key not in SUCCESS_KEYS)
    details = dict([(key, number) for key, number in figures if number is not None][:MAX_DETAILS])
    # An empty observation is still a turn.
    observation = [{"role": "user", "content": text}] if isinstance(text, str) else text
    return Step(reward, observation, None, bool(done), success, details)
