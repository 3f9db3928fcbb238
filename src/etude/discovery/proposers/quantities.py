"""Numbers that can be computed from a state, and the structure that random play shows in a flat vector.

Each has JAX source, about a state `s`, for programs, and a NumPy function for the mutator's own statistics.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from etude.discovery.arena import Probe
from etude.discovery.simulators.worlds import Array, Fields

# Every two entries are compared only in a state with at most so many.
MAX_COMPARED = 24
# An entry is a speed if it is so closely correlated with the change in another.
IS_RATE = 0.9


@dataclass(frozen=True, eq=False)
class Quantity:
    name: str
    expression: str
    read: Callable[[Fields], Array]
    parts: tuple[str, ...] = ()
    """For a length, the expressions of the vector's entries."""


def entry(field: str, expression: str, index: int) -> Quantity:
    def read(fields: Fields) -> Array:
        return np.asarray(fields[field], float).reshape(len(fields[field]), -1)[:, index]

    return Quantity(f"{field} {index}", f"jnp.ravel({expression})[{index}]", read)


def difference(a: Quantity, b: Quantity) -> Quantity:
    return Quantity(f"{a.name} less {b.name}", f"({a.expression} - {b.expression})", lambda s: a.read(s) - b.read(s))


def total(name: str, parts: Sequence[Quantity]) -> Quantity:
    return Quantity(
        name, f"({' + '.join(p.expression for p in parts)})", lambda s: np.sum([p.read(s) for p in parts], 0)
    )


def length(parts: Sequence[Quantity]) -> Quantity:
    expressions = tuple(part.expression for part in parts)
    return Quantity(
        f"length of {', '.join(part.name for part in parts)}",
        f"jnp.linalg.norm(jnp.array([{', '.join(expressions)}], float))",
        lambda s: np.asarray(np.linalg.norm([part.read(s) for part in parts], axis=0)),
        expressions,
    )


def _angle(x: Quantity, y: Quantity) -> Quantity:
    expression = f"jnp.arctan2({y.expression}, {x.expression})"
    return Quantity(f"angle of {x.name}", expression, lambda s: np.arctan2(y.read(s), x.read(s)))


def _through(function: str, quantity: Quantity) -> Quantity:
    name, expression = f"{function} of {quantity.name}", f"jnp.{function}({quantity.expression})"
    return Quantity(name, expression, lambda s: getattr(np, function)(quantity.read(s)))


class Structure:
    """What random play shows of some entries: which are angles, speeds and goals. Their names play no part."""

    def __init__(self, entries: Sequence[Quantity], probe: Probe) -> None:
        self._entries, self._probe = entries, probe
        values = {each: each.read(probe.after) for each in entries}
        circles = [
            (x, y) for x, y in combinations(entries, 2) if np.allclose(np.hypot(values[x], values[y]), 1, atol=1e-3)
        ]
        self.angles = [_angle(x, y) for x, y in circles]
        self.goals = [each for each in entries if (each.read(probe.before) == values[each]).all()]
        """The entries that differ only from one episode to the next."""
        changes = [self._change(each) for each in entries if each not in self.goals]
        changes += [np.sin(self._change(angle)) for angle in self.angles]
        self.speeds = [each for each in entries if any(_correlated(values[each], change) for change in changes)]

    def _change(self, quantity: Quantity) -> Array:
        return np.asarray(quantity.read(self._probe.after) - quantity.read(self._probe.before))

    def plain(self) -> list[Quantity]:
        """The derived quantities that are few enough to try at random."""
        return [*self._tip(), *([length(self.speeds)] if self.speeds else [])]

    def others(self) -> Iterator[Quantity]:
        """The rest, which are worth trying only on evidence."""
        entries = self._entries
        yield from self.angles
        runs = [entries[start : start + size] for size in (2, 3) for start in range(len(entries) - size + 1)]
        yield from map(length, runs)
        if len(entries) <= MAX_COMPARED:
            yield from (difference(a, b) for a, b in combinations(entries, 2))
            for one, other in combinations(runs, 2):
                is_goal = sorted(set(run) <= set(self.goals) for run in (one, other)) == [False, True]
                if is_goal and len(one) == len(other) and not set(one) & set(other):
                    yield length(list(map(difference, one, other)))

    def _tip(self) -> list[Quantity]:
        """Where a chain would end, if its links were equal and these were its joints."""
        if not 2 <= len(self.angles) <= 4:
            return []
        turns = [total("turn", self.angles[: count + 1]) for count in range(len(self.angles))]
        return [total(f"{way} of the tip", [_through(way, turn) for turn in turns]) for way in ("cos", "sin")]


def _correlated(these: Array, those: Array) -> bool:
    return bool(these.std() and those.std() and abs(np.corrcoef(these, those)[0, 1]) > IS_RATE)
