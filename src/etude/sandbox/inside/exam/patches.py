"""Notices what tests change in the modules that a solution shares with them in plain Python."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress

from . import Any
from .values import find, load


class Patches:
    def __init__(self, targets: list[tuple[str, str]], skipped: tuple[str, ...]) -> None:
        """A target is an owner and an attribute. `skipped` are the solution's modules, whose stand-in is patched."""
        self._watched: dict[tuple[str, str, str], list[Any]] = {}
        self._variables = _variables()
        for owner, name in targets:
            module, _, path = owner.partition(".")
            if module not in skipped and f"{owner}.{name}" not in ("sys.stdout", "sys.stderr"):
                with suppress(ImportError, AttributeError, ValueError):
                    with suppress(ImportError):
                        module, path = load(owner).__name__, ""
                    original = _value(load(module, path), name)
                    self._watched[module, path, name] = [original, original]

    def changes(self) -> tuple[Any, Any]:
        """Each attribute with its new value, or with none once it is restored; and the environment, if it changed."""
        patches = []
        for (module, path, name), seen in self._watched.items():
            if (now := _value(find(module, path), name)) is not seen[1]:
                seen[1] = now
                patches.append((module, path, name) if now is seen[0] else (module, path, name, now))
        before, self._variables = self._variables, _variables()
        return tuple(patches), None if before == self._variables else self._variables


def _value(owner: Any, name: str) -> Any:
    """An attribute without binding, so that it is the same object each time."""
    return vars(owner).get(name)


def _variables() -> tuple[tuple[str, str], ...]:
    """The environment variables, except pytest's, which name the running test with its parameters."""
    return tuple(pair for pair in os.environ.items() if not pair[0].startswith("PYTEST"))


def share_seeds(modules: list[str], ask: Callable[..., Any]) -> None:
    def shared(module: str, seed: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **keywords: seed(*args, **keywords) or ask("seed", module, args, keywords)

    for module in modules:
        seed = load(module, "seed")
        vars(sys.modules[module])["seed"] = shared(module, seed)
