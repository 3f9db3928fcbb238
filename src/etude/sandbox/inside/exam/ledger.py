"""Turns values into plain data and back, and remembers which objects the two sandboxes have in common.

A value crosses in one of three ways. An immutable one is copied. A container is mirrored: each side has its own, and
changes go along with every message. Anything else is lent: it stays where it is, and the other side gets a stand-in.
"""

import sys
import types
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import count
from operator import is_

from . import Any, values
from .stand_ins import awaited, members_of, stand_in_class
from .values import IMMUTABLE, MUTABLE, contents, find, load, root_of

ATOMS = {type(None), bool, int, float, str, bytes}
FUNCTIONS = (type, types.FunctionType, types.BuiltinFunctionType, types.MethodDescriptorType, types.ModuleType)
TESTS = "tests"
"""The name of the module in which tests run."""


class Ledger:
    def __init__(self, trusted: bool, scope: Mapping[str, Any], twins: Iterable[str]) -> None:
        """`trusted` is the tests' side. `twins` are classes that each side defines in its own `scope`."""
        self._trusted, self._scope, self._twins = trusted, scope, set(twins)
        self._fresh = count(trusted, 2)
        self._objects: dict[int, Any] = {}
        self._numbers: dict[int, int] = {}
        # For each mirrored value: its root class, what it last held, and whether it can be forgotten.
        self._mirrors: dict[int, tuple[Any, Any, bool]] = {}
        self._unsent: deque[int] = deque()
        self._described: dict[type, int] = {}
        self._unpacking = 0
        self._forgotten: list[int] = []
        self.lent: set[int] = set()
        self.sent_again: set[int] = set()
        """The `id` of each object that the other side has named since it first came."""

    def knows(self, value: Any) -> bool:
        return id(value) in self._numbers

    def pack(self, message: tuple[Any, ...]) -> tuple[Any, ...]:
        # A stand-in may be hashed while a message is unpacked, when the mirrors are half filled.
        settled = not self._unpacking
        self._unsent.extend(self._changed() if settled else ())
        body, changes = self._encode_all(message), []
        while self._unsent:
            held = self._remember(number := self._unsent.popleft())
            changes.append((number, held if type(held) is bytes else self._encode_all(held)))
            del held
        return body, changes, self._forget_unused() if settled else []

    def unpack(self, body: Any, changes: Any, forgotten: Any) -> tuple[Any, ...]:
        self._unpacking += 1
        try:
            message = self._decode_all(body)
            held = [(number, items if type(items) is bytes else self._decode_all(items)) for number, items in changes]
            # Sets and dicts last, since a key's hash may depend on its attributes.
            for number, items in sorted(held, key=lambda pair: issubclass(self._mirrors[pair[0]][0], set | dict)):
                values.fill(self._objects[number], self._mirrors[number][0], items)
                self._remember(number)
            # Not in an exchange that filling has caused, since the mirror may be the one being filled.
            self._forgotten += forgotten
            while self._forgotten and self._unpacking == 1:
                self._forget(self._forgotten.pop())
            return message
        finally:
            self._unpacking -= 1

    def _changed(self) -> list[int]:
        changed = []
        for number, (root, before, _) in self._mirrors.items():
            now = contents(self._objects[number], root)
            if not (now == before if type(now) is bytes else len(now) == len(before) and all(map(is_, now, before))):
                changed.append(number)
        return changed

    def _remember(self, number: int) -> Any:
        root, _, forgettable = self._mirrors[number]
        self._mirrors[number] = root, (held := contents(self._objects[number], root)), forgettable
        return held

    def _forget_unused(self) -> list[int]:
        """Drop the mirrors that this side no longer uses, and return their numbers."""
        forgotten = []
        for number in list(self._mirrors):
            if sys.getrefcount(self._objects[number]) == 2 and self._mirrors[number][2]:
                self._forget(number)
                forgotten.append(number)
        return forgotten

    def _forget(self, number: int) -> None:
        del self._mirrors[number], self._numbers[id(self._objects.pop(number))]

    def _enter(self, value: Any, number: int | None = None) -> int:
        if number in self._objects:
            raise ValueError(number)
        number = next(self._fresh) if number is None else number
        self._objects[number], self._numbers[id(value)] = value, number
        return number

    def _mirror(self, value: Any, root: Any, forgettable: bool) -> int:
        self._mirrors[number := self._enter(value)] = root, (), forgettable
        self._unsent.append(number)
        return number

    def _is_twin(self, kind: type) -> bool:
        return kind.__name__ in self._twins and self._scope.get(kind.__name__) is kind

    def _encode_all(self, items: tuple[Any, ...]) -> tuple[Any, ...]:
        return items if ATOMS.issuperset(map(type, items)) else tuple(map(self._encode, items))

    def _encode(self, value: Any) -> Any:
        kind = type(value)
        if kind in ATOMS:
            return value
        if kind is tuple:
            return "tuple", self._encode_all(value)
        if id(value) in self._numbers:
            return "known", self._numbers[id(value)]
        if kind in MUTABLE:
            return "mirror", self._mirror(value, kind, True), MUTABLE.index(kind), kind is deque and value.maxlen
        if kind in (types.FrameType, types.TracebackType):
            return None
        if issubclass(kind, type) and (self._is_twin(value) or values.is_common(value)):
            return self._encode_name(value)
        if self._trusted and issubclass(kind, FUNCTIONS) and (place := _importable(value)):
            return "import", self._enter(value), *place
        if issubclass(kind, type):
            return self._encode_class(value)
        if parts := values.taken_apart(value):
            return "copy", parts[0], self._encode_all(parts[1:])
        return self._encode_instance(value, kind, root_of(kind))

    def _encode_name(self, kind: type) -> Any:
        return ("twin", kind.__name__) if self._is_twin(kind) else ("class", kind.__module__, kind.__qualname__)

    def _encode_class(self, kind: type) -> Any:
        """Encode a class as a stand-in, even where the other side has the class itself."""
        if kind not in self._described:
            on_both_sides = self._is_twin(kind) or values.is_base(kind)
            ancestors = tuple(map(self._encode_base, kind.__mro__[0 if on_both_sides else 1 :]))
            self._described[kind] = number = next(self._fresh) if on_both_sides else self._enter(kind)
            self.lent |= set() if on_both_sides else {id(kind)}
            members = () if on_both_sides else members_of(kind)
            return "stand-in class", number, str(kind.__module__), kind.__qualname__, members, ancestors
        return "known", self._described[kind]

    def _encode_base(self, kind: type) -> Any:
        if self._is_twin(kind) or values.is_base(kind):
            return self._encode_name(kind)
        return self._encode_class(kind)

    def _encode_instance(self, value: Any, kind: type, root: Any) -> Any:
        twin = self._is_twin(kind)
        if issubclass(kind, BaseException) and (twin or values.is_base(kind)):
            reduced: Any = value.args if twin else value.__reduce__()[1]
            parts = self._encode_all((kind, reduced, value.args, tuple(vars(value).items()), value.__cause__))
            return "error", self._enter(value), parts
        if twin and issubclass(kind, load("enum", "Enum")):
            return "member", self._encode_name(kind), self._encode(value.value)
        if root is kind and root not in (object, *IMMUTABLE):
            # A view may be all that shows a change to the array under it.
            return "array", self._mirror(value, root, value.base is None), self._encode_all((value.shape, value.dtype))
        if twin and root is object:
            return "instance", self._mirror(value, root, True), self._encode_name(kind), ()
        data = (_as_root(value, root),) if root in IMMUTABLE else value.args if issubclass(kind, BaseException) else ()
        if twin and root is tuple:
            return "instance", None, self._encode_name(kind), self._encode_all(data)
        described, parts = self._encode_class(kind), self._encode_all(data)
        self.lent.add(id(value))
        number = self._mirror(value, root, False) if root in MUTABLE else self._enter(value)
        lent = "instance", number, described, parts
        return ("coroutine", lent) if kind is types.CoroutineType else lent

    def _decode_all(self, items: Any) -> tuple[Any, ...]:
        return tuple(map(self._decode, items) if tuple in set(map(type, items)) else items)

    def _decode(self, data: Any) -> Any:
        if type(data) is not tuple:
            return data
        value: Any
        match data:
            case "tuple", items:
                return self._decode_all(items)
            case "known", number:
                self.sent_again.add(id(value := self._objects[number]))
                return value
            case "mirror", number, index, limit:
                value = deque(maxlen=limit) if MUTABLE[index] is deque else MUTABLE[index]()
                self._mirrors[number] = type(value), (), True
            case "copy", maker, parts:
                return values.MAKERS[maker](*self._decode_all(parts))
            case "twin", name if name in self._twins:
                return self._scope[name]
            case "class", module, name if values.is_library(module) and values.is_common(load(module, name)):
                return find(module, name)
            case "import", number, module, name if not self._trusted:
                value = load(module, name)
            case "stand-in class", number, module, name, members, ancestors:
                value = stand_in_class(module, name, members, self._decode_all(ancestors))
            case "error", number, parts:
                value = _error(*self._decode_all(parts))
            case "member", ("twin", _) as kind, member:
                return self._decode(kind)(self._decode(member))
            case "array", number, layout:
                value = load("numpy").zeros(*self._decode_all(layout))
                self._mirrors[number] = type(value), (), True
            case "instance", number, described, parts:
                value = self._decode_instance(number, self._decode(described), self._decode_all(parts))
            case "coroutine", lent:
                return awaited(self._decode(lent))
            case _:
                raise ValueError(data)
        if number is not None:
            self._enter(value, number)
        return value

    def _decode_instance(self, number: int, kind: Any, parts: tuple[Any, ...]) -> Any:
        root, twin = root_of(kind), self._is_twin(kind)
        if root in MUTABLE or (twin and root is object):
            self._mirrors[number] = root, (), twin
        if issubclass(kind, BaseException):
            root = next(base for base in kind.__mro__ if type(base) is type and base.__module__ == "builtins")
        return (root if root in (*IMMUTABLE, *MUTABLE) or issubclass(root, BaseException) else object).__new__(
            kind, *parts
        )


def _importable(value: Any) -> tuple[str, str] | None:
    if type(value) is types.ModuleType:
        return value.__name__, ""
    module, name = getattr(value, "__module__", None) or "builtins", value.__qualname__
    return (module, name) if module != TESTS and find(module, name) is value else None


def _as_root(value: Any, root: Any) -> Any:
    """The value's data as its built-in root class holds it, whatever a subclass overrides."""
    if root in (tuple, frozenset):
        return tuple(root.__iter__(value))
    return complex(value) if root is complex else root.__getnewargs__(value)[0]


def _error(kind: Any, made_from: Any, args: Any, attributes: Any, cause: Any) -> BaseException:
    if not issubclass(kind, BaseException):
        raise ValueError(kind)
    error: BaseException = kind.__new__(kind, *made_from)
    with suppress(Exception):
        error.__init__(*made_from)  # type: ignore[misc]
    error.args, error.__cause__ = args, cause
    vars(error).update(attributes)
    return error
