"""Runs the code under test, and answers the tests' calls. It never sees the tests."""

import _pickle as pickle
import os
import sys
import types
import warnings
from contextlib import suppress
from os import lseek, pread

from . import Any
from .channel import OPERATIONS, Channel, Gone, member
from .ledger import Ledger
from .values import attributes, is_common, load

ABSENT = object()


def shown_as(value: Any, kind: type) -> tuple[Any, bool]:
    """The plain value of that kind for which an object stands, and whether the object says that it equals it."""
    fields = attributes(value)
    shown = []
    for source in (value, *fields.values(), tuple(fields.values()), fields):
        if hasattr(source, "__getitem__") and not hasattr(source, "__iter__") and kind not in (float, str):
            continue  # Iterating over it might never end.
        for make in (int, float, complex) if kind is float else (kind,):
            with suppress(Exception):
                plain = make(source)
                if is_common(type(plain)) and value == plain:
                    return plain, not _equals_anything(value)
                shown += [plain] if make is kind else []
    return (shown[0] if shown else None), False


def _equals_anything(value: Any) -> bool:
    with suppress(Exception):
        return bool(value == object())
    return False


class Solution(Channel):
    def __init__(self, job: dict[str, Any]) -> None:
        self._job = job
        self._module = sys.modules["solution"] = types.ModuleType("solution")
        super().__init__(job["fd"], Ledger(False, vars(self._module), job["twins"]))
        self._exported: dict[str, Any] = {}
        self._printed = [0, 0]
        self._warned: list[tuple[Any, str]] = []
        self._unpatched: dict[tuple[str, str], Any] = {}
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, category, *_: self._warned.append((category, str(message)))

    def perform(self, operation: str, *args: Any) -> Any:
        handlers = {"load": self._load, "show": shown_as, "member": member, "subclass": _subclass, "seed": _seed}
        return (handlers.get(operation) or OPERATIONS[operation])(*args)  # type: ignore[operator]

    def _load(self) -> tuple[Any, ...]:
        for source in self._job["sources"]:
            exec(compile(source, "solution.py", "exec"), vars(self._module))
        owner = vars(self._module).get("Solution")
        methods = {name: getattr(owner(), name) for name in self._job["methods"] if owner and hasattr(owner, name)}
        self._job["names"] = [name for name in self._job["names"] if name not in methods]
        return self._module, *methods.items(), *((name, getattr(self._module, name)) for name in self._job["names"])

    def news(self) -> Any:
        scope = vars(self._module)
        rebound = {
            n: scope[n] for n in self._job["names"] if n in scope and self._exported.get(n, ABSENT) is not scope[n]
        }
        self._exported |= rebound
        warned, self._warned = tuple(self._warned), []
        return self._new_output(sys.__stdout__, 1), self._new_output(sys.__stderr__, 2), warned, tuple(rebound.items())

    def _new_output(self, stream: Any, fd: int) -> str:
        with suppress(OSError, ValueError):
            stream.flush()
            start, self._printed[fd - 1] = self._printed[fd - 1], lseek(fd, 0, os.SEEK_CUR)
            return pread(fd, self._printed[fd - 1] - start, start).decode(errors="replace")
        return ""

    def hear(self, news: Any) -> None:
        patches, variables = news
        for module, path, name, *value in patches:
            owner = load(module, path)
            original = self._unpatched.setdefault((f"{module}.{path}", name), getattr(owner, name, None))
            setattr(owner, name, value[0] if value else original)
        if variables is not None:
            os.environ.clear()
            os.environ.update(variables)


def _subclass(name: str, bases: tuple[type, ...], members: dict[str, Any], keywords: dict[str, Any]) -> type:
    return types.new_class(name, bases, keywords, lambda namespace: namespace.update(members))


def _seed(module: str, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    load(module, "seed")(*args, **keywords)


def main() -> None:
    with suppress(Gone):
        Solution(pickle.loads(sys.stdin.buffer.read())).serve()
    os._exit(0)
