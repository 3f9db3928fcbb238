"""Lets a saved state name the argument that held a secret, so that it is restored with the secret's current value."""

from collections.abc import Iterator, Mapping
from typing import Any

from etude.utils.secrets.scrubbing import HIDDEN, SHORTEST
from etude.utils.secrets.settings import redacted


class References:
    def __init__(self, arguments: Mapping[str, Any]) -> None:
        found = sorted(_secrets(dict(arguments), redacted(dict(arguments)), ""), key=lambda pair: -len(pair[0]))
        self._pairs = [(secret, f"{HIDDEN}[{place}]") for secret, place in found if len(secret) >= SHORTEST]

    def hide(self, state: Any) -> Any:
        return _replaced(state, self._pairs)

    def reveal(self, state: Any) -> Any:
        return _replaced(state, [(reference, secret) for secret, reference in self._pairs])


def _secrets(given: Any, hidden: Any, place: str) -> Iterator[tuple[str, str]]:
    if isinstance(given, dict | list):
        for key in given if isinstance(given, dict) else range(len(given)):
            yield from _secrets(given[key], hidden[key], f"{place}/{key}")
    elif isinstance(given, str) and given != hidden:
        yield given, place


def _replaced(value: Any, pairs: list[tuple[str, str]]) -> Any:
    if pairs and isinstance(value, dict):
        return {key: _replaced(inner, pairs) for key, inner in value.items()}
    if pairs and isinstance(value, list):
        return [_replaced(inner, pairs) for inner in value]
    for old, new in pairs if isinstance(value, str) else ():
        value = value.replace(old, new)
    return value
