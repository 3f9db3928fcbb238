"""Whether a user's class fits a protocol, checked before a run begins."""

import inspect
from difflib import get_close_matches
from typing import Any

from etude.errors import EtudeError
from etude.utils.console import note
from etude.utils.plugins import class_of, overrides, place_of


def check_methods(found: Any, protocol: type, may_be_async: bool = False) -> None:
    """Refuse a method that could not be called as the protocol's is, and point out one that looks misspelt."""
    declared = dict(inspect.getmembers(protocol, inspect.isfunction))
    for name, member in inspect.getmembers(class_of(found), callable):
        if name.startswith("_") or not inspect.isfunction(member) or member is declared.get(name):
            continue
        if name not in declared:
            if (meant := get_close_matches(name, declared, 1, 0.85)) and not overrides(found, protocol, meant[0]):
                note(f"Etude never calls {place_of(found, name)}. Did you mean '{meant[0]}'?")
            continue
        parameters = list(inspect.signature(declared[name]).parameters)
        is_static = isinstance(inspect.getattr_static(class_of(found), name), staticmethod)
        try:
            inspect.signature(member).bind(*parameters[is_static:])
        except TypeError:
            raise EtudeError(f"{place_of(found, name)} must take ({', '.join(parameters)}).") from None
        if inspect.iscoroutinefunction(member) and not may_be_async:
            raise EtudeError(f"{place_of(found, name)} is async, and would never run. Make it a plain method.")
