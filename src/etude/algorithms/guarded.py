"""A user's curriculum, allocator, objective or callback, held to its protocol."""

import copy
import inspect
import json
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from etude.errors import EtudeError
from etude.protocols import Callback, Component
from etude.types import State
from etude.utils import plugins
from etude.utils.conformance import check_methods
from etude.utils.console import note
from etude.utils.secrets.references import References

# The end of a state's key, for a tensor that was a NumPy array.
ARRAY = ".numpy"
# By this many snapshots a step or two has passed, and an object that learns has changed.
WATCHED_SNAPSHOTS = 4
RESERVED_METRICS = {"step", "tokens", "seconds", "reward", "accuracy", "length", "truncated", "entropy", "informative"}
RESERVED_METRICS |= {"all_wrong", "all_right", "lr", "loss", "grad_norm"}


class Guarded:
    """A user's object. What it lacks comes from the protocol, and its mistakes are told with their file and line."""

    def __init__(self, wrapped: Any, protocol: type[Component], arguments: Mapping[str, Any] | None = None) -> None:
        """`arguments` are those that the object was made with. Any secret in them is kept out of its saved state."""
        self._references = References(arguments or {})
        self.__wrapped__, self._protocol, self._name = wrapped, protocol, plugins.name_of(wrapped)
        self._snapshots = 0
        self._first_attributes: dict[str, str] = {}
        check_methods(wrapped, protocol)
        if not plugins.methods_of(wrapped, protocol) and type(wrapped) is not protocol:
            names = [name for name, member in vars(protocol).items() if inspect.isfunction(member)]
            raise EtudeError(
                f"{plugins.place_of(wrapped)} has none of the methods of etude.{protocol.__name__}: {', '.join(names)}."
            )

    def __getattr__(self, name: str) -> Any:
        default = getattr(self._protocol, name)
        if not inspect.isfunction(default):
            return plugins.guarded(f"{self._name}.{name}", None, getattr, self.__wrapped__, name, default)
        return partial(self._call, name)

    def _call(self, name: str, *arguments: Any) -> Any:
        method = plugins.method(self.__wrapped__, self._protocol, name)
        return plugins.guarded(f"{self._name}.{name}", None, method, *arguments)

    @property
    def metrics(self) -> dict[str, float]:
        metrics = plugins.guarded(f"{self._name}.metrics", None, getattr, self.__wrapped__, "metrics", {})
        if isinstance(metrics, Mapping) and (taken := RESERVED_METRICS.intersection(metrics)):
            raise EtudeError(
                f"{plugins.place_of(self.__wrapped__)} has the metric '{min(taken)}', which would replace Etude's. "
                f"Give it a prefix, as in '{self._protocol.__name__.lower()}/{min(taken)}'."
            )
        try:
            return {str(name): float(value) for name, value in metrics.items() if value is not None}
        except (TypeError, ValueError, AttributeError, RuntimeError):
            source = plugins.place_of(self.__wrapped__)
            raise EtudeError(f"{source} has metrics={metrics!r:.80}. They must be a dict of numbers.") from None

    def state(self) -> State:
        """The object's state is checked and copied, since it may be saved after the object has moved on."""
        self._warn_of_unsaved_changes()
        state, source = self._call("state"), partial(plugins.place_of, self.__wrapped__, "state")
        if not (isinstance(state, Mapping) and all(isinstance(key, str) for key in state)):
            raise EtudeError(f"{source()} returned {state!r:.80}. It must return a dict whose keys are text.")
        stored: State = {}
        for key, value in state.items():
            if isinstance(value, torch.Tensor):
                stored[key] = value.detach().clone()
            elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
                stored[key + ARRAY] = torch.from_numpy(value.copy())
            else:
                try:
                    stored[key] = self._references.hide(_as_json(value))
                except TypeError as error:
                    raise EtudeError(
                        f"{source()} has '{key}', which holds {error}. A checkpoint stores tensors, arrays of numbers, "
                        "and JSON: numbers, text, lists, and dicts whose keys are text."
                    ) from None
        return stored

    def restore(self, state: State) -> None:
        state = self._references.reveal(state)
        arrays = {key.removesuffix(ARRAY): value.numpy().copy() for key, value in state.items() if key.endswith(ARRAY)}
        self._call("restore", copy.deepcopy({k: v for k, v in state.items() if not k.endswith(ARRAY)}) | arrays)

    def _warn_of_unsaved_changes(self) -> None:
        self._snapshots += 1
        has_state = plugins.overrides(self.__wrapped__, self._protocol, "state")
        if has_state or self._protocol is Callback or self._snapshots not in (1, WATCHED_SNAPSHOTS):
            return
        attributes = getattr(self.__wrapped__, "__dict__", {})
        now = {name: _fingerprint(value) for name, value in attributes.items() if name != "metrics"}
        if self._snapshots == 1:
            self._first_attributes = now
        elif changed := [name for name, before in self._first_attributes.items() if before != now.get(name)]:
            note(
                f"{plugins.place_of(self.__wrapped__)} changes its '{changed[0]}' and has no `state` method, so a "
                "resumed run would start it afresh."
            )


def _as_json(value: Any) -> Any:
    """The value in JSON's types. Raises a TypeError for what JSON would change, except that a tuple becomes a list."""
    if isinstance(value, dict):
        if odd := [key for key in value if not isinstance(key, str)]:
            raise TypeError(f"the key {odd[0]!r:.40}")
        return {key: _as_json(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    value = value.item() if isinstance(value, np.generic) else value
    if not isinstance(value, str | int | float | None):
        raise TypeError(f"a {type(value).__name__}")
    return value


def _fingerprint(value: Any) -> str:
    """A text that changes when a plain value does. It is empty for any other object."""
    try:
        return json.dumps(value.tolist() if isinstance(value, np.ndarray) else value, skipkeys=True)
    except (TypeError, ValueError):
        return ""
