"""The types that both sandboxes have, and how their values are taken apart and put together.

The tests' side builds only what is listed here, so it compares real numbers and lists whatever the solution sends.
"""

import sys
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, MappingView
from itertools import chain

from . import Any

IMMUTABLE: tuple[Any, ...] = (int, float, complex, str, bytes, tuple, frozenset)
MUTABLE: tuple[Any, ...] = (list, OrderedDict, defaultdict, Counter, dict, set, deque, bytearray)
MIXINS = ("abc", "collections", "collections.abc", "enum", "numbers")
UNEXPORTED = {kind.__name__: kind for kind in vars(types).values() if isinstance(kind, type)}

# The arguments with which each class makes a copy.
ARGUMENTS: dict[str, Callable[[Any], tuple[Any, ...]]] = {
    "builtins.complex": lambda value: (value.real, value.imag),
    "builtins.range": lambda value: (value.start, value.stop, value.step),
    "builtins.slice": lambda value: (value.start, value.stop, value.step),
    "datetime.date": lambda value: value.timetuple()[:3],
    "datetime.datetime": lambda value: (*value.timetuple()[:6], value.microsecond, value.tzinfo),
    "datetime.time": lambda value: (value.hour, value.minute, value.second, value.microsecond, value.tzinfo),
    "datetime.timedelta": lambda value: (value.days, value.seconds, value.microseconds),
    "datetime.timezone": lambda value: value.__getinitargs__(),
    "decimal.Decimal": lambda value: (str(value),),
    "fractions.Fraction": lambda value: (value.numerator, value.denominator),
    "pathlib.PosixPath": lambda value: (str(value),),
    "pathlib.PurePosixPath": lambda value: (str(value),),
    "uuid.UUID": lambda value: (value.hex,),
}
# What `inspect` needs of a function's code. Its constants could be a test's answers.
CODE_FIELDS = ("co_name", "co_flags", "co_argcount", "co_posonlyargcount", "co_kwonlyargcount", "co_varnames")


def name_of(kind: type) -> str:
    return f"{str(kind.__module__).partition('.')[0]}.{kind.__name__}"


def find(module: str, name: str) -> Any:
    """What an imported module has under a dotted name, or None."""
    found: Any = sys.modules.get(module)
    if not issubclass(type(found), types.ModuleType):
        return None  # It may be the solution's stand-in.
    for part in filter(None, name.split(".")):
        found = getattr(found, part, None)
    return UNEXPORTED.get(name) if found is None and module == "builtins" else found


def load(module: str, name: str = "") -> Any:
    __import__(module)
    return find(module, name)


def is_library(module: str) -> bool:
    """Whether a module is of NumPy, pandas or the standard library, but not unittest, whose errors skip tests."""
    package = module.partition(".")[0]
    known = package in sys.stdlib_module_names or package in ("numpy", "pandas")
    return known and package != "unittest" and "__main__" not in module


def is_base(kind: Any) -> bool:
    """Whether a stand-in may inherit from the class itself."""
    # A mixin that holds data has a layout in memory that a stand-in lacks.
    mixin = kind.__module__ in MIXINS and not issubclass(kind, MappingView | int | str)
    wanted = kind in (object, *IMMUTABLE, *MUTABLE) or mixin or issubclass(kind, BaseException)
    return wanted and is_library(str(kind.__module__)) and find(kind.__module__, kind.__qualname__) is kind


def is_common(kind: Any) -> bool:
    """Whether the class is harmless for a solution to name."""
    if name_of(kind) in (*ARGUMENTS, "builtins.bool", "builtins.NoneType", "numpy.ndarray") or _is_scalar(kind):
        return find(kind.__module__, kind.__qualname__) is kind
    return is_base(kind)


def _is_scalar(kind: type) -> bool:
    return kind.__module__ == "numpy" and issubclass(kind, sys.modules["numpy"].generic)


def taken_apart(value: Any) -> tuple[Any, ...] | None:
    """The name of a maker in `MAKERS` and its arguments, for a value that is simply copied."""
    kind = type(value)
    name = name_of(kind)
    if name in ARGUMENTS:
        return "call", kind, *ARGUMENTS[name](value)
    if kind is frozenset:
        return "call", kind, tuple(value)
    if value is Ellipsis or value is NotImplemented:
        return "constant", value is Ellipsis
    if name == "dataclasses._FIELD_BASE":  # `asdict` tells fields by its identity.
        return "field", value.name
    if name in ("builtins.dict_keys", "builtins.dict_items"):
        return name, tuple(value)
    if kind is types.CodeType:
        return "code", *(getattr(value, field) for field in CODE_FIELDS)
    if _is_scalar(kind):
        return "scalar", value.dtype, value.tobytes()
    if kind.__module__ == "numpy.dtypes":
        return "dtype", tuple(value.descr) if value.names else value.char if value.kind == "T" else value.str
    if name in ("pandas.DataFrame", "pandas.Series", "pandas.Index", "pandas.RangeIndex", "pandas.DatetimeIndex"):
        return _table_apart(value)
    return None


def _table_apart(value: Any) -> tuple[Any, ...]:
    if value.ndim == 2:
        return "table", tuple(column for _, column in value.items()), value.index, value.columns
    return "column", value.to_numpy(), str(value.dtype), value.name, getattr(value, "index", None)


def _table(columns: tuple[Any, ...], index: Any, names: Any) -> Any:
    table = load("pandas").DataFrame({place: column.array for place, column in enumerate(columns)}, index)
    return table.set_axis(names, axis=1)


def _column(cells: Any, dtype: str, name: Any, index: Any) -> Any:
    if index is None:
        return load("pandas").Index(cells, dtype, name=name)
    return load("pandas").Series(cells, index, dtype, name)


def _call(kind: Any, *args: Any) -> Any:
    return kind(*args) if kind is frozenset or (is_common(kind) and name_of(kind) in ARGUMENTS) else None


MAKERS: dict[str, Callable[..., Any]] = {
    "call": _call,
    "constant": lambda is_ellipsis: Ellipsis if is_ellipsis else NotImplemented,
    "field": lambda name: load("dataclasses", "_FIELD") if name == "_FIELD" else name,
    "builtins.dict_keys": lambda keys: dict.fromkeys(keys).keys(),
    "builtins.dict_items": lambda items: dict(items).items(),
    "code": lambda *fields: types.SimpleNamespace(**dict(zip(CODE_FIELDS, fields, strict=True))),
    "scalar": lambda dtype, data: load("numpy").frombuffer(data, dtype)[0] if dtype.itemsize else dtype.type(),
    "dtype": lambda layout: load("numpy").dtype(list(layout) if type(layout) is tuple else layout),
    "table": _table,
    "column": _column,
}


def root_of(kind: type) -> Any:
    """The built-in class that holds an instance's data."""
    held = (base for base in kind.__mro__ if base in (*IMMUTABLE, *MUTABLE) or name_of(base) == "numpy.ndarray")
    return next(held, object)


def attributes(value: Any) -> dict[str, Any]:
    state: Any = object.__getstate__(value) or {}
    return dict((state[0] or {}) | state[1] if isinstance(state, tuple) else state)


def contents(value: Any, root: Any) -> Any:
    """What a mutable value holds now: bytes, or a flat tuple. A subclass's own methods are left out of it."""
    if root in (list, set, deque):
        return tuple(root.__iter__(value))
    if root is object:
        return tuple(chain.from_iterable(attributes(value).items()))
    if issubclass(root, dict):
        factory = [vars(root)["default_factory"].__get__(value)] if root is defaultdict else []
        return (*chain.from_iterable(root.items(value)), *factory)
    if root is bytearray:
        return bytes(value)
    return tuple(value.flat) if value.dtype.hasobject else value.tobytes()


def fill(value: Any, root: Any, held: Any) -> None:
    """The reverse of `contents`, in place."""
    if root in (list, set, deque, bytearray):
        root.clear(value)
        (root.update if root is set else root.extend)(value, held)
    elif root is object or issubclass(root, dict):
        if root is not object:
            root.clear(value)
        for name in list(attributes(value)) if root is object else ():
            object.__delattr__(value, name)
        for key, item in zip(held[::2], held[1::2], strict=False):
            (object.__setattr__ if root is object else root.__setitem__)(value, key, item)
        if root is defaultdict:
            vars(root)["default_factory"].__set__(value, held[-1])
    elif value.dtype.hasobject:
        for place, item in zip(load("numpy").ndindex(value.shape), held, strict=True):
            value[place] = item
    elif held:
        value[...] = load("numpy").frombuffer(held, value.dtype).reshape(value.shape)
