"""Classes and objects that stand for those of the other sandbox, and pass on what is done to them."""

import types
from collections.abc import Callable
from contextlib import suppress

from . import Any
from .values import find

ARITHMETIC = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and xor or"
OTHERS = (
    "eq ne lt le gt ge hash bool neg pos abs invert int float complex index round trunc floor ceil repr str format "
    "bytes fspath array len getitem setitem delitem missing contains iter next reversed call get set delete "
    "enter exit await aiter anext aenter aexit"
)
# Not NumPy's hooks, with which an object could answer `allclose` itself.
OPERATORS = {f"__{side}{name}__" for name in ARITHMETIC.split() for side in ("", "r", "i")}
OPERATORS |= {f"__{name}__" for name in OTHERS.split()}
# A stand-in has its own values of these attributes, but the real object's are the ones that are wanted.
THEIRS = ("__dict__", "__doc__", "__module__", "__annotations__", "__cause__")
OURS = ("with_traceback", "__traceback__", "__context__", "__suppress_context__", "__notes__")


def is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def is_stand_in(value: Any) -> bool:
    return type(type(value)) is StandInClass or type(value) is StandInClass


def _ask(operation: str, *args: Any) -> Any:
    return StandInClass.channel.ask(operation, *args)


def _attribute(self: Any, name: str) -> Any:
    get_locally: Any = type.__getattribute__ if type(self) is StandInClass else object.__getattribute__
    if name in OURS or name.startswith("__array_") or not StandInClass.channel.ledger.knows(self):
        return get_locally(self, name)
    if name in THEIRS and not (name == "__module__" and type(self) is StandInClass):
        with suppress(AttributeError):
            return _ask("getattr", self, name)
        return get_locally(self, name)
    if name == "__class__":
        # So that `isinstance` knows a generator or a file.
        real = (
            find(*type.__getattribute__(type(self), "__origin_name__"))
            if get_locally is object.__getattribute__
            else None
        )
        return real if type(real) is not StandInClass and isinstance(real, type) else type(self)
    if is_special(name):
        with suppress(AttributeError):
            return get_locally(self, name)
    return _ask("getattr", self, name)


def _set_attribute(self: Any, name: str, value: Any) -> None:
    if name in OURS:
        object.__setattr__(self, name, value)
    else:
        _ask("setattr", self, name, value)


def _operator(name: str, owner: Any = None) -> Callable[..., Any]:
    """A method that passes an operator to the other side. With an `owner`, as that class defines it, for `super()`."""
    return lambda self, /, *args, **keywords: StandInClass.channel.operate(self, name, owner, args, keywords)


class _Member:
    """An attribute of a stand-in class, fetched from the other side. Only `super()` finds one."""

    def __init__(self, owner: type, name: str) -> None:
        self._owner, self._name = owner, name

    def __get__(self, instance: Any, kind: Any = None) -> Any:
        return _ask("member", kind if instance is None else instance, self._name, self._owner)


async def awaited(stand_in: Any) -> Any:
    """Await an object of the other side. Each side has its own event loop, so they take turns."""
    import asyncio

    poll = _ask("await", stand_in)
    try:
        while not (done := poll()):
            await asyncio.sleep(0.001)
    except asyncio.CancelledError:
        poll(cancel=True)
        raise
    return done[0]


class StandInClass(type):
    channel: Any

    def __new__(cls, name: str, bases: tuple[type, ...], members: dict[str, Any], **keywords: Any) -> Any:
        """Make a subclass of a stand-in in the other sandbox, where its base lives."""
        cell = members.pop("__classcell__", types.CellType())
        cell.cell_contents = _ask("subclass", name, bases, members, keywords)
        return cell.cell_contents

    def mro(cls) -> list[type]:
        return [cls, *type.__getattribute__(cls, "__dict__")["__ancestors__"]]

    def __bool__(cls) -> bool:
        return True

    __getattribute__ = _attribute
    __setattr__ = _set_attribute
    __delattr__ = lambda cls, name: _ask("delattr", cls, name)  # noqa: E731
    __call__, __iter__, __len__ = map(_operator, ("__call__", "__iter__", "__len__"))
    __getitem__, __contains__ = map(_operator, ("__getitem__", "__contains__"))


def members_of(kind: type) -> tuple[str, ...]:
    """The names of a class's members, for its stand-in. An operator that is set to None has a leading `-`."""
    named = ((name, value) for name, value in vars(kind).items() if isinstance(name, str))
    return tuple(f"-{name}" if value is None and name in OPERATORS else name for name, value in named)


def stand_in_class(module: str, name: str, members: tuple[str, ...], ancestors: tuple[type, ...]) -> type:
    namespace = {
        "__module__": module,
        "__qualname__": name,
        "__origin_name__": (module, name),
        "__ancestors__": ancestors,
        "__getattribute__": _attribute,
        "__setattr__": _set_attribute,
        "__delattr__": lambda self, name: _ask("delattr", self, name),
        "__dir__": lambda self: _ask("dir", self),
        "__copy__": lambda self: _ask("copy", self),
        "__deepcopy__": lambda self, _: _ask("deepcopy", self),
        "__repr__": _operator("__repr__"),
        "__str__": _operator("__str__"),
    }
    bases = tuple(base for base in ancestors if type(base) is type)
    # A subclass of int or tuple has a layout in memory of its own, which its subclasses must inherit.
    sized = [base for base in ancestors if type(base) is StandInClass and type.__getattribute__(base, "__itemsize__")]
    kind = type.__new__(StandInClass, name.rpartition(".")[2], (*sized[:1], *bases), namespace)
    for member in members:
        if member.startswith("-") and member[1:] in OPERATORS:
            type.__setattr__(kind, member[1:], None)
        elif member == "__await__":
            type.__setattr__(kind, member, lambda self: awaited(self).__await__())
        elif member == "__get__" and (module, name) == ("builtins", "function"):
            type.__setattr__(
                kind,
                member,
                lambda self, instance, _=None: self if instance is None else types.MethodType(self, instance),
            )
        elif member in OPERATORS or member == "__init__":
            type.__setattr__(kind, member, _operator(member, kind))
        elif not is_special(member):
            type.__setattr__(kind, member, _Member(kind, member))
    return kind
