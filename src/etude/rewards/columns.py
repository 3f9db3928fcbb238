"""The names that a reward function spells out. One that takes `**row` reads its columns by them."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

from etude.utils.fingerprints.bytecode import nested

MAX_ENTRIES = 100


def spelled_names(function: Any) -> set[str]:
    """The texts in its code and defaults, and in those of the helpers and constants that it uses from its module."""
    names: set[str] = set()
    modules: set[str] = set()
    waiting, seen = [function], {}
    while waiting:
        if id(value := waiting.pop()) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, str):
            names.add(value)
        else:
            waiting += _parts(value, modules, is_first=not modules)
    return names


def _parts(value: Any, modules: set[str], is_first: bool) -> Iterator[Any]:
    """`modules` gains the module of the first function or object met. Other modules' code is a library's."""
    match value:
        case partial():
            yield from (*value.args, *value.keywords.values(), value.func)
        case MethodType():
            yield from (value.__self__, value.__func__)
        case tuple() | list() | set() | frozenset() | dict() if len(value) <= MAX_ENTRIES:
            # A list of rows is data that the function can reach, and says nothing of what it reads.
            yield from (entry for entry in value if not isinstance(entry, dict))
        case CodeType():
            yield from value.co_consts
            yield from value.co_varnames[: value.co_argcount + value.co_kwonlyargcount]
        case FunctionType() if is_first or value.__module__ in modules:
            modules.add(value.__module__)
            yield from (value.__code__, value.__defaults__, *(value.__kwdefaults__ or {}).values())
            for cell in value.__closure__ or ():
                with suppress(ValueError):  # A variable that is not yet set.
                    yield cell.cell_contents
            used = (name for code in nested(value.__code__) for name in code.co_names)
            yield from (value.__globals__[name] for name in used if name in value.__globals__)
        case _ if hasattr(value, "__dict__") and (is_first or type(value).__module__ in modules):
            modules.add(type(value).__module__)
            yield from vars(value).values()
            yield from (entry for kind in type(value).__mro__[:-1] for entry in vars(kind).values())
