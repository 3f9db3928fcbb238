"""Calls between two processes. Plain values are copied, and any other object stays where it is, behind a handle.

So tests compare real numbers and lists, whatever the code under test has done to its own interpreter.
"""

import builtins
import io
import operator
import os
import pickle
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from typing import Any

PLAIN: tuple[type, ...] = (type(None), bool, int, float, str, bytes, bytearray, list, tuple, dict, set, frozenset)
TYPES = {kind.__name__: kind for kind in (*PLAIN, complex, range, Counter, OrderedDict, deque)}
# Values that pickle would rebuild by calling whatever it is told to. These are rebuilt from their arguments.
REBUILT: dict[str, Callable[[Any], tuple[Any, ...]]] = {
    "builtins.complex": lambda value: (value.real, value.imag),
    "builtins.range": lambda value: (value.start, value.stop, value.step),
    "collections.Counter": lambda value: (dict(value),),
    "collections.OrderedDict": lambda value: (dict(value),),
    "collections.deque": lambda value: (list(value),),
    "datetime.date": lambda value: value.timetuple()[:3],
    "datetime.datetime": lambda value: (*value.timetuple()[:6], value.microsecond),
    "datetime.timedelta": lambda value: (value.days, value.seconds, value.microseconds),
    "decimal.Decimal": lambda value: (str(value),),
    "fractions.Fraction": lambda value: (value.numerator, value.denominator),
}


def call(function: Any, args: Any, keywords: Any) -> Any:
    """The arguments go back too, since a test may look at what was changed in place."""
    return function(*args, **keywords), args


OPERATIONS: dict[str, Callable[..., Any]] = {"call": call, "getitem": operator.getitem}
OPERATIONS |= {name: getattr(builtins, name) for name in ("getattr", "setattr", "bool", "len", "iter", "next", "str")}


class Gone(BaseException):
    """The other process has ended, or sends nonsense. Not an Exception, so that no test catches it."""


class Channel:
    def __init__(self, fd: int, operations: dict[str, Callable[..., Any]]) -> None:
        """`operations` are what the other side may ask of this one."""
        self._reader, self._writer = os.fdopen(fd, "rb"), os.fdopen(os.dup(fd), "wb")
        self._operations = operations
        self.kept: dict[int, Any] = {}
        self.handles: dict[int, Handle] = {}
        self.last_result: Any = None

    def send(self, *message: Any) -> None:
        data = io.BytesIO()
        _Packer(data, self).dump(message)
        try:
            self._writer.write(data.getvalue())
            self._writer.flush()
        except OSError:
            raise Gone from None

    def ask(self, operation: str, *args: Any) -> Any:
        self.send("ask", operation, args)
        return self.listen()

    def listen(self) -> Any:
        """Serve the other side until it answers."""
        while True:
            try:
                kind, first, second = _Unpacker(self._reader, self).load()
            except Exception:
                raise Gone from None
            if kind == "answer":
                return first
            if kind == "raise":
                known = getattr(builtins, str(first), None)
                raise (known if isinstance(known, type) and issubclass(known, Exception) else Exception)(second)
            try:
                self.send("answer", self._operations[first](*second), None)
            except Exception as error:
                self.report(error)

    def report(self, error: Exception) -> None:
        self.send("raise", next(k.__name__ for k in type(error).__mro__ if k.__module__ == "builtins"), str(error))


class Handle:
    """It equals only itself."""

    __slots__ = ("_channel", "_number")
    _channel: Channel
    _number: int

    def __init__(self, channel: Channel, number: int) -> None:
        object.__setattr__(self, "_channel", channel)
        object.__setattr__(self, "_number", number)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        result, changed = self._channel.ask("call", self, args, keywords)
        for own, theirs in zip(args, changed, strict=True):
            if isinstance(own, list | dict | set) and own != theirs:
                own.clear()
                (own.extend if isinstance(own, list) else own.update)(theirs)
        self._channel.last_result = result
        return result

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self._channel.ask("getattr", self, name)

    def __repr__(self) -> str:
        return "<an object>"


def _forward(operation: str) -> Callable[..., Any]:
    return lambda self, *args: self._channel.ask(operation, self, *args)


for _operation in ("setattr", "getitem", "bool", "len", "iter", "next", "str"):
    setattr(Handle, f"__{_operation}__", _forward(_operation))


class _Packer(pickle.Pickler):
    def __init__(self, file: Any, channel: Channel) -> None:
        super().__init__(file, 5)
        self._channel = channel

    def persistent_id(self, value: Any) -> Any:
        kind = type(value)
        if kind in PLAIN:
            return None
        if kind is Handle:
            return "yours", value._number
        if kind is type and TYPES.get(name := value.__name__) is value:
            return "type", name
        if (name := f"{kind.__module__}.{kind.__name__}") in REBUILT:
            return name, REBUILT[name](value)
        if kind.__name__ in ("dict_keys", "dict_items"):
            return kind.__name__, dict(value) if kind.__name__ == "dict_items" else dict.fromkeys(value)
        if kind.__module__ == "numpy" and hasattr(value, "tolist"):
            return "value", value.tolist()
        for base in PLAIN:
            if isinstance(value, base):
                return "value", base(value)
        self._channel.kept[id(value)] = value
        return "mine", id(value)


class _Unpacker(pickle.Unpickler):
    def __init__(self, file: Any, channel: Channel) -> None:
        super().__init__(file)
        self._channel = channel

    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(name)

    def persistent_load(self, pid: Any) -> Any:
        (kind, value), channel = pid, self._channel
        if kind in REBUILT:
            module, name = kind.split(".")
            return getattr(__import__(module), name)(*value)
        if kind in ("dict_keys", "dict_items"):
            return dict(value).keys() if kind == "dict_keys" else dict(value).items()
        if kind == "mine":
            return channel.handles.setdefault(value, Handle(channel, value))
        return value if kind == "value" else channel.kept[value] if kind == "yours" else TYPES[value]
