"""The fingerprint of a function, class or object, with the helpers and constants that it uses from the user's files.

It is a hash for each part, so that a change can be named. Libraries count by name alone.
"""

import datetime
import importlib.util
import inspect
import os
import re
import site
import sys
import sysconfig
import typing
from argparse import Namespace
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import cached_property, partial, partialmethod
from numbers import Number
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import xxhash

from etude.utils.fingerprints import bytecode
from etude.utils.fingerprints.named_files import NamedFiles
from etude.utils.fingerprints.source import Source, outline
from etude.utils.fingerprints.weights import weights_digest
from etude.utils.plugins import PACKAGE
from etude.utils.secrets import redacted, scrubbed

Parts = dict[str, str]
"""Hashes by the path to each part, as 'score > helper > LIMIT'. A function has two, of which either may match."""
Scope = Mapping[str, Any]

SEPARATOR = " > "
LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages(), PACKAGE)
PRINTABLE = (Number, bytes, range, Enum, datetime.date, datetime.time, datetime.timedelta, type(None))
CONTAINERS = (dict, list, tuple, deque, set, frozenset)
# The parts of the standard library's wrappers.
WRAPPED = {
    partial: ("func", "args", "keywords"),
    partialmethod: ("func", "args", "keywords"),
    MethodType: ("__func__", "__self__"),
    property: ("fget", "fset"),
    cached_property: ("func",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
LOCAL_PORT = re.compile(r"(//(?:localhost|127\.0\.0\.1)):\d+")
PORT_NAME = re.compile(r"(?i)(^|_)port$")
MAX_DEPTH = 50
# Texts longer than this are data, and are not searched for secrets and paths. So are the entries of a longer container.
SHORT = 500
# A longer container is data, and its entries are not names that the code looks up.
MAX_NAMES = 100


def changed_parts(before: Parts, after: Parts) -> list[str]:
    """The paths whose hashes differ. A path that only one side has lies under a changed part, and is left out."""
    return [path for path in after if path in before and not set(before[path].split()) & set(after[path].split())]


def changed_names(before: Parts, after: Parts) -> list[str]:
    """The names of the changed parts. The root's own body has an empty one."""
    paths = (reversed(path.split(SEPARATOR)) for path in changed_parts(before, after))
    return list(dict.fromkeys(next((name.strip() for name in path if not name.startswith("[")), "") for path in paths))


def _hash(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(ascii(value).encode())


class Fingerprinter:
    def __init__(self, root: Any, documented: bool, sources: dict[str, Source]) -> None:
        """`documented` says that a model is shown the docstrings and annotations. `sources` is a cache."""
        self._root, self._documented, self._sources = root, documented, sources
        self._package = str(getattr(getattr(root, "func", root), "__module__", "")).partition(".")[0]
        self._waiting: deque[tuple[str, Any]] = deque()
        self._parts: Parts = {}
        self._files = NamedFiles()
        self._spelled: set[str] = set()

    def parts(self) -> Parts:
        """The hash of each part as it is now. A part that is the code's own state differs from call to call."""
        self._parts, self._waiting = {}, deque([("", self._root)])
        known: dict[int, tuple[Any, str]] = {}
        while self._waiting:
            path, value = self._waiting.popleft()
            if id(value) not in known or isinstance(value, str):
                # The object's own hooks may raise anything, and its threads may be changing it.
                with suppress(Exception):
                    known[id(value)] = value, self._visit(path, value)
            if id(value) in known:
                self._parts[path] = known[id(value)][1]
        return self._parts | {f"{SEPARATOR}{name}": digest for name, digest in self._files.checksums().items()}

    def spelled_names(self) -> set[str]:
        """The strings in the code and in its constants. A reward that takes `**row` reads its columns by these."""
        self.parts()
        return self._spelled

    def _add(self, path: str, members: Iterable[tuple[str, Any]]) -> None:
        self._waiting.extend((f"{path}{SEPARATOR}{name}", value) for name, value in members)

    def _source(self, filename: str) -> Source:
        if filename not in self._sources:
            self._sources[filename] = Source(filename)
        return self._sources[filename]

    def _is_own(self, module: str | None) -> bool:
        """Whether a module is the user's own. The package that the root comes from is, even if it is installed."""
        package = str(module).partition(".")[0]
        if package == "etude" or package in sys.stdlib_module_names:
            return False
        found = sys.modules.get(package) or importlib.util.find_spec(package)
        places = getattr(found, "__path__", None) or getattr(found, "submodule_search_locations", None)
        file = getattr(found, "__file__", None) or getattr(found, "origin", None) or next(iter(places or ()), "")
        return package in (self._package, "__main__") or not file.startswith(LIBRARIES)

    def _visit(self, path: str, value: Any) -> str:
        if isinstance(value, FunctionType):
            return self._function(path, value)
        if inspect.isclass(value) and not typing.get_args(value):
            return self._class(path, value)
        if not path.endswith("[annotations]"):
            self._spelled.update(_strings_in(value))
        others: list[Any] = []
        data = self._data(value, path.rpartition(SEPARATOR)[2], others, MAX_DEPTH)
        if not (others and others[0] is value):
            self._add(path, ((f"[{number}]", other) for number, other in enumerate(others)))
            return _hash(data)
        return self._object(path, value)

    def _data(self, value: Any, name: str | None, others: list[Any], room: int) -> Any:
        """Plain data in a form that prints the same in any process. What is not plain goes into `others`."""
        if isinstance(value, str | os.PathLike):
            return value if name is None and isinstance(value, str) else _portable(os.fspath(value), name or "")
        if isinstance(value, PRINTABLE):
            return value
        if isinstance(value, re.Pattern):
            return value.pattern, value.flags
        if room and isinstance(value, dict):
            is_long = len(value) > SHORT or name is None
            pairs = [
                (
                    self._data(key, None, others, room - 1),
                    self._data(item, None if is_long else str(key), others, room - 1),
                )
                for key, item in value.items()
            ]
            return sorted(pairs, key=lambda pair: ascii(pair[0]))
        if room and isinstance(value, set | frozenset):
            # Functions and classes hash by their addresses, so a set of them has another order in each process.
            by_name = sorted(value, key=lambda item: str(getattr(item, "__qualname__", "")))
            return sorted(map(ascii, self._data(by_name, name, others, room)))
        if room and isinstance(value, CONTAINERS):
            return [self._data(item, None if len(value) > SHORT else name, others, room - 1) for item in value]
        others.append(value)
        return ...

    def _function(self, path: str, function: FunctionType) -> str:
        code, scope = function.__code__, function.__globals__
        closure = {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable is not set yet.
                closure[name] = cell.cell_contents
        if not self._is_own(scope.get("__name__")):
            # A decorator's wrapper holds the user's function, and what a factory makes holds its arguments.
            self._add(path, [("[0]", function.__wrapped__)] if hasattr(function, "__wrapped__") else closure.items())
            return _hash(function.__qualname__)
        source, names = self._source(code.co_filename), bytecode.names(code)
        parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
        self._add(path, [(p.name, p.default) for p in parameters if p.default is not p.empty])
        values = [*map(scope.get, names), *closure.values(), *(parameter.default for parameter in parameters)]
        self._files.note(code, names, values)
        self._spelled.update(*map(_strings_in, bytecode.constants(code)), (p.name for p in parameters))
        for read in bytecode.reads(code):
            is_global = read.name not in closure
            self._read(path, read, scope if is_global else closure, source, is_global, names)
            if read.name == "globals":
                self._add(path, ((f"globals() > {name}", scope[name]) for name in _functions_of(scope)))
        for name in bytecode.imports(code):
            whole = importlib.util.resolve_name(name, scope.get("__package__"))
            with suppress(ImportError):
                if self._is_own(whole) and importlib.util.find_spec(whole):
                    self._module(path, importlib.import_module(whole), names)
        shown = (function.__doc__, str(function.__annotations__)) if self._documented else None
        # Bytecode can differ with the layout and the version of Python, and the source may be missing.
        node = source.function(code)
        return _hash((bytecode.listing(code), shown)) + (f" {_hash(outline(node, self._documented))}" if node else "")

    def _read(
        self, path: str, read: bytecode.Read, scope: Scope, source: Source, is_global: bool, names: set[str]
    ) -> None:
        """Add the value that a function reads. Of a table only the entry that is read counts, and others may change."""
        name = label = read.name
        if name not in scope or name.startswith("__"):
            return
        value = scope[name]
        for kind, key in read.steps:
            if isinstance(value, ModuleType):
                if not (self._is_own(value.__name__) and key in vars(value)):
                    break
                source, name, is_global = self._source(getattr(value, "__file__", None) or ""), key, True
                scope, value = vars(value), vars(value)[key]
            else:
                members = value if kind == "item" else getattr(value, "__dict__", None)
                if not (isinstance(members, dict) and key in members):
                    break
                value, name = members[key], ""
            label += f".{key}"
        if isinstance(value, ModuleType):
            if self._is_own(value.__name__):
                self._module(path, value, names)
            self._parts[f"{path}{SEPARATOR}{label}"] = _hash(value.__name__.rpartition(".")[2])
            return
        if ("global" if is_global else "local", name) not in source.unrepeatable:
            self._add(path, [(label, value)])
        # The statement tells what the value cannot: a library object's arguments, or where a counter started.
        if is_global and name in source.assignments and not type(value).__module__.startswith("etude."):
            self._parts[f"{path}{SEPARATOR}{label} "] = _hash(source.assignments[name])
            if self._is_opaque(value) and name not in path.split(SEPARATOR):
                for inner in source.made_from(name):
                    if not PORT_NAME.search(str(inner.steps[-1][1] if inner.steps else inner.name)):
                        self._read(f"{path}{SEPARATOR}{name}", inner, scope, source, True, set())

    def _is_opaque(self, value: Any) -> bool:
        """Whether a value is a library's object that counts by its class alone, such as a schema's validator."""
        others: list[Any] = []
        self._data(value, None, others, 0)
        is_data = isinstance(value, (*CONTAINERS, *WRAPPED, Namespace, SimpleNamespace)) or not others
        is_data |= hasattr(type(value), "named_parameters")
        return not (is_data or inspect.isroutine(value) or self._is_own(type(value).__module__))

    def _module(self, path: str, module: ModuleType, names: set[str], within: tuple[ModuleType, ...] = ()) -> None:
        """Add the module's members that the function names anywhere, and all its functions if that uses `getattr`."""
        source = self._source(getattr(module, "__file__", None) or "")
        wanted = names.union(_functions_of(vars(module)) if "getattr" in names else ())
        for name in sorted(name for name in wanted & vars(module).keys() if not name.startswith("__")):
            if not isinstance(member := vars(module)[name], ModuleType):
                self._read(
                    f"{path}{SEPARATOR}{module.__name__}", bytecode.Read(name, ()), vars(module), source, True, names
                )
            elif self._is_own(member.__name__) and member not in within:
                self._module(path, member, names, (*within, module))

    def _class(self, path: str, kind: type) -> str:
        if not self._is_own(kind.__module__):
            return _hash(kind.__qualname__)
        members = {
            name: member
            for name, member in self._members(kind, kind)
            if not name.startswith(("__", "_abc")) or isinstance(member, FunctionType)
        }
        # A schema's fields are its annotations, and pydantic keeps their defaults and limits apart.
        fields = {"annotations": inspect.get_annotations(kind), "bases": kind.__bases__}
        limits = re.sub(r" at 0x\w+|[\w<>]+\.(?=[A-Za-z_<])", "", str(vars(kind).get("__pydantic_fields__")))
        self._add(path, [*members.items(), *((f"[{name}]", value) for name, value in fields.items())])
        return _hash((sorted(members), limits))

    def _members(self, value: Any, kind: type) -> Iterator[tuple[str, Any]]:
        """The attributes of a class or of its instance, less those that are set from the time or by chance."""
        methods = (member for base in kind.__mro__ if self._is_own(base.__module__) for member in vars(base).values())
        files = {method.__code__.co_filename for method in methods if isinstance(method, FunctionType)}
        slots = [] if value is kind else [name for base in kind.__mro__ for name in vars(base).get("__slots__", ())]
        attributes = {name: getattr(value, name, None) for name in slots if not name.startswith("__")}
        for name, member in (attributes | dict(getattr(value, "__dict__", {}))).items():
            if not any(("attribute", name) in self._source(file).unrepeatable for file in files):
                yield name, member

    def _object(self, path: str, value: Any) -> str:
        kind, torch = type(value), sys.modules.get("torch")
        if names := next((names for wrapper, names in WRAPPED.items() if isinstance(value, wrapper)), None):
            self._add(path, [(f"[{name}]", getattr(value, name)) for name in names])
            return _hash(kind.__name__)
        if arguments := typing.get_args(value):
            self._add(path, [("[arguments]", (typing.get_origin(value), arguments))])
            return _hash("generic")
        self._add(path, [("[class]", kind)])
        if torch and isinstance(value, torch.nn.Module | torch.Tensor):
            return weights_digest(value.named_parameters() if isinstance(value, torch.nn.Module) else [("", value)])
        if kind.__module__ == "numpy" and hasattr(value, "tobytes"):
            return _hash(value.tolist() if value.dtype.hasobject else xxhash.xxh3_64_hexdigest(value.tobytes()))
        if kind.__module__.partition(".")[0] == "pandas" and hasattr(value, "to_csv"):
            self._parts[f"{path}{SEPARATOR}[cells]"] = _hash(value.to_csv(lineterminator="\n"))
        attributes: Mapping[str, Any] = getattr(value, "__dict__", {})
        if "__wrapped__" in attributes:
            self._add(path, [("[0]", attributes["__wrapped__"])])
        elif value is self._root or self._is_own(kind.__module__) or isinstance(value, Namespace | SimpleNamespace):
            self._add(path, self._members(value, kind))
        # A library's function that was written in C has only its name.
        return _hash(getattr(value, "__name__", None) if inspect.isroutine(value) else kind.__qualname__)


def _strings_in(value: Any, room: int = MAX_DEPTH) -> Iterator[str]:
    """A string, or the strings and keys in a short container. A dict in a list is a row of data, and is left out."""
    if isinstance(value, str):
        yield value
    elif room and isinstance(value, CONTAINERS) and len(value) <= MAX_NAMES:
        yield from (text for entry in value if not isinstance(entry, dict) for text in _strings_in(entry, room - 1))


def _functions_of(scope: Scope) -> list[str]:
    """The functions of a module, any of which a computed name may choose. `main` holds settings, and is left out."""
    return [
        name
        for name, member in scope.items()
        if callable(member) and getattr(member, "__module__", None) == scope.get("__name__") and name != "main"
    ]


def _portable(text: Any, name: str) -> Any:
    """The text without what may differ when a run resumes: a secret, the project's place, or a local server's port."""
    if not isinstance(text, str) or len(text) > SHORT:
        return text
    if os.path.isabs(text) and os.path.exists(os.path.join(os.sep, text.split(os.sep)[1] or "?")):
        return os.path.basename(text)
    return LOCAL_PORT.sub(r"\1", scrubbed(redacted(text, name)))
