"""Which harness plays each agent of a `verifiers.v1` environment, and where."""

import inspect
import sys
from typing import Any

import verifiers.v1 as vf
from verifiers.v1.utils.loaders import default_harness_id, harness_class, harness_config_type, task_type

from etude.config import Config
from etude.envs.adapters.verifiers import chat_harness
from etude.errors import EtudeError
from etude.types import Row
from etude.utils.console import note

# The library imports a harness by an id without dots.
CHAT = "etude_chat"
sys.modules[CHAT] = chat_harness


def seated(env: Any, given: Row, config: Config) -> Any:
    """An environment's config, with a local chat in place of the library's default: a shell in a paid cloud sandbox."""
    seats = {}
    for name, seat in env:
        if isinstance(seat, vf.AgentConfig):
            chosen = {*given.get(name, ()), *type(env).model_fields[name].default.model_fields_set}
            runtime = seat.runtime if "runtime" in chosen else vf.SubprocessConfig()
            seats[name] = _seat(name, seat, runtime, env.taskset.id, config)
    return _without_retries(env.model_copy(update=seats))


def _without_retries(settings: Any) -> Any:
    """An environment's or an agent's config. A retry's replies would join the failed attempt's, and share a reward."""
    if settings.retries.max_retries:
        note("`retries` is ignored where it would run the policy again. An episode that fails is left out instead.")
    return settings.model_copy(update={"retries": vf.RetryConfig()})


def _seat(name: str, seat: Any, runtime: Any, taskset: str, config: Config) -> Any:
    task, default = task_type(taskset), taskset if default_harness_id(taskset) == taskset else "null"
    harness = seat.harness or harness_config_type(default)(id=default)
    if isinstance(runtime, vf.SubprocessConfig):
        if (harness_class(harness.id).EXECUTES_CODE or _uses_runtime(task)) and not config.sandbox.allow_unisolated:
            raise EtudeError(
                f"'{taskset}' runs programs, which the model may have written. Give it a container, as with "
                f"""environment.args.env='{{{name} = {{runtime = {{type = "docker"}}}}}}'. """
                "To run them on this machine with your rights, set sandbox.allow_unisolated=true."
            )
        # Only the library's own program asks leave before each tool call.
        if harness.id == "null" and not any(hasattr(member, "intercept") for member in _methods(task)):
            harness = vf.HarnessConfig(id=CHAT)
    seat = seat.model_copy(update={"harness": harness, "runtime": runtime})
    if seat.client:  # Another model plays it.
        return seat
    turns = min(filter(None, (seat.max_turns, config.environment.turns)))
    return _without_retries(seat).model_copy(update={"max_turns": turns})


def _methods(task: type) -> list[Any]:
    """The methods that a task adds to the library's, or overrides."""
    members = inspect.getmembers(task, inspect.isfunction)
    return [member for name, member in members if member is not getattr(vf.Task, name, None) and name != "validate"]


def _uses_runtime(task: Any) -> bool:
    return task.NEEDS_CONTAINER or any("runtime" in inspect.signature(method).parameters for method in _methods(task))
