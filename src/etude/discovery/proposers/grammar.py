"""What can be said about a state, found from its fields' shapes and values. Their names and the task play no part.

Expressions are JAX source, about a state `s`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations

import numpy as np

from etude.discovery.arena import Probe
from etude.discovery.describing import cells, is_grid
from etude.discovery.programs import accessor
from etude.discovery.proposers.quantities import Quantity, Structure, entry, length
from etude.discovery.simulators.worlds import Array, Fields

# A whole-numbered field with so few values is a category, and a cell's value that so few cells have is a thing.
MAX_CATEGORIES, MAX_COPIES, MAX_THINGS = 8, 4, 12
MAX_RAW_SIZE, MAX_POINTS, MAX_STRUCTURED, MAX_ENTRIES = 32, 24, 64, 256
ANY = -1

HELPERS = {
    "distance": """def distance(a, b):
    return jnp.abs(a - b).sum() if a.dtype.kind == "i" else jnp.linalg.norm(a - b)""",
    "same": "def same(a, b):\n    return (a == jnp.array(b)).all()",
    "matches": f"""def matches(grid, pattern):
    pattern = jnp.array(pattern)
    return ((grid.reshape(*grid.shape[:2], -1) == pattern) | (pattern == {ANY})).all(-1)""",
    "nearest": """def nearest(mask, here):
    places = jnp.indices(mask.shape).reshape(2, -1).T
    steps = jnp.where(mask.ravel(), jnp.abs(places - here).sum(1), mask.size)
    return jnp.where(mask.any(), places[steps.argmin()], here)""",
    "turned": """def turned(vector, quarters):
    x, y = vector
    return jnp.array([[x, y], [-y, x], [-x, -y], [y, -x]])[quarters % 4]""",
    "around": """def around(mask, here, quarters):
    places = here + jnp.array([[1, 0], [0, 1], [-1, 0], [0, -1]])
    return jnp.roll(mask[places[:, 0], places[:, 1]], quarters)""",
    "into_frame": """def into_frame(quaternion, vector):
    twice = 2 * jnp.cross(vector, quaternion[1:])
    return vector + quaternion[0] * twice + jnp.cross(twice, quaternion[1:])""",
    "summed": """def summed(reward):
    return sum(reward.values()) if isinstance(reward, dict) else reward[0] if isinstance(reward, tuple) else reward""",
}


@dataclass(frozen=True, eq=False)
class Point:
    name: str
    expression: str
    samples: Array
    read: Callable[[Fields], Array]
    present: str | None = None
    """For a thing in a grid, an expression for whether it is there. An absent one is taken to be at the agent."""


@dataclass(frozen=True)
class PointPair:
    a: Point
    b: Point
    span: float
    """The mean distance between the two points."""

    @property
    def name(self) -> str:
        return f"{self.a.name} to {self.b.name}"

    @property
    def distance(self) -> str:
        return f"distance({self.a.expression}, {self.b.expression})"

    @property
    def on_grid(self) -> bool:
        return self.a.samples.dtype.kind != "f"

    @property
    def quantity(self) -> Quantity:
        def read(fields: Fields) -> Array:
            return np.asarray(np.linalg.norm(self.a.read(fields) - self.b.read(fields), 1 if self.on_grid else 2, 1))

        return Quantity(self.name, self.distance, read, (f"({self.b.expression} - {self.a.expression})",))


def _values_of(name: str, fields: Fields) -> Array:
    return np.asarray(fields[name], float).reshape(len(fields[name]), -1)


def _is_equal(name: str, value: Array, fields: Fields) -> Array:
    return np.asarray((_values_of(name, fields) == np.ravel(value)).all(1), float)


def _matches(samples: Array, pattern: tuple[int, ...]) -> Array:
    return np.asarray(((cells(samples) == pattern) | (np.array(pattern) == ANY)).all(2))


def _place_of(name: str, pattern: tuple[int, ...], agent: Point | None, fields: Fields) -> Array:
    mask = _matches(fields[name], pattern)
    places = np.stack(np.divmod(mask.argmax(1), fields[name].shape[2]), 1)
    return np.where(mask.any(1, keepdims=True), places, agent.read(fields) if agent else 0).astype(int)


def _turned(vectors: Array, quarters: Array) -> Array:
    x, y = vectors.T
    return np.array([[x, y], [-y, x], [-x, -y], [y, -x]])[quarters % 4, :, np.arange(len(x))]


def _commonest_share(rows: Array) -> float:
    return float(np.unique(rows, axis=0, return_counts=True)[1].max() / len(rows))


class Grammar:
    def __init__(self, probe: Probe) -> None:
        self.raw: list[str] = []
        self.conditions: dict[str, str] = {}
        self.quantities: list[Quantity] = []
        """Those that are worth paying for at random."""
        self.readable: list[Quantity] = []
        """All in which a clue may be found, conditions and distances too."""
        self._entries: list[Quantity] = []
        self.surroundings: list[str] = []
        self.quarters = "0"
        """An expression for the quarter turns that bring a vector on a grid into the agent's frame."""
        self.quaternion: str | None = None
        self._points: list[Point] = []
        self._agent: Point | None = None
        fields = {
            name: values.astype(np.float64 if values.dtype.kind == "f" else np.int64)
            for name, values in probe.after.items()
        }
        varying = {name: values for name, values in fields.items() if (values != values[0]).any()} or fields
        for name, samples in varying.items():
            self._read_field(name, samples, is_clock=bool((samples == probe.before[name] + 1).all()))
        if self._agent:
            self._find_heading(probe, varying)
        for name, samples in varying.items():
            if is_grid(samples):
                self._read_grid(name, samples)
        self.pairs = [
            PointPair(a, b, span)
            for a, b in combinations(self._points[:MAX_POINTS], 2)
            if (a.samples.shape[1], a.samples.dtype) == (b.samples.shape[1], b.samples.dtype)
            and (span := float(np.linalg.norm(a.samples - b.samples, axis=1).mean()))
        ]
        structure = Structure(self._entries[:MAX_STRUCTURED], probe)
        self.quantities += [*self._entries, *structure.plain()]
        self.readable = [each for each in self.readable if each.name in self.conditions]
        self.readable += [*(pair.quantity for pair in self.pairs), *self.quantities, *structure.others()]
        self.raw = self.raw or [f"jnp.ravel({accessor(next(iter(varying)), 's')})[:{MAX_ENTRIES}]"]

    def _read_field(self, name: str, samples: Array, is_clock: bool) -> None:
        expression, shape, whole = accessor(name, "s"), samples.shape[1:], samples.dtype.kind != "f"
        flat = samples.reshape(len(samples), -1)
        if is_grid(samples) or flat.shape[1] > MAX_ENTRIES:
            return
        self.raw += [expression] if flat.shape[1] <= MAX_RAW_SIZE or not whole else []
        if whole and len(values := np.unique(samples, axis=0)) <= MAX_CATEGORIES and flat.shape[1] <= 4:
            for value in values.tolist():
                self.conditions[f"{name} is {value}"] = condition = f"same({expression}, {value})"
                self.readable.append(Quantity(f"{name} is {value}", condition, partial(_is_equal, name, value)))
        elif shape in ((2,), (3,)):
            self._points.append(Point(name, expression, samples, partial(_values_of, name)))
            self._agent = self._agent or (self._points[-1] if whole and shape == (2,) else None)
        elif shape == (4,) and np.allclose(np.linalg.norm(samples, axis=1), 1, atol=1e-3):
            self.quaternion = self.quaternion or expression
            self.raw.append(f"into_frame({expression}, jnp.array([0.0, 0.0, 1.0]))")
        if not whole or (not shape and not is_clock and len(np.unique(samples)) > 4):
            entries = [entry(name, expression, int(index)) for index in np.flatnonzero(flat.std(0))]
            self._entries += entries[:MAX_STRUCTURED]
            if len(entries) > 1:
                size = replace(length(entries), name=f"size of {name}", parts=(expression,))
                self.quantities.append(replace(size, expression=f"jnp.linalg.norm({expression})"))

    def _find_heading(self, probe: Probe, fields: dict[str, Array]) -> None:
        """A field of four values is a heading if turning the agent's moves by it makes them all alike."""
        assert self._agent
        moves = self._agent.samples - probe.before[self._agent.name].astype(np.int64)
        moved = moves.any(1)
        for name, samples in fields.items():
            if samples.ndim == 1 and np.unique(samples).tolist() == [0, 1, 2, 3] and moved.any():
                alike = {sign: _commonest_share(_turned(moves[moved], sign * samples[moved])) for sign in (1, -1)}
                if max(alike.values()) > 0.9:
                    self.quarters = f"{max(alike, key=alike.__getitem__)} * {accessor(name, 's')}"
                    self.conditions = {k: v for k, v in self.conditions.items() if not k.startswith(f"{name} is")}

    def _read_grid(self, name: str, samples: Array) -> None:
        flat, grid = cells(samples), accessor(name, "s")
        kinds, counts = np.unique(flat[::16].reshape(-1, flat.shape[2]), axis=0, return_counts=True)
        here = self._agent.expression if self._agent else "jnp.zeros(2, int)"
        # Whole values, and values of the first channel alone.
        patterns = [tuple(kind) for kind in kinds[np.argsort(-counts, kind="stable")].tolist()][: 4 * MAX_THINGS]
        patterns += [(pattern[0], *[ANY] * (len(pattern) - 1)) for pattern in patterns]
        seen: set[bytes] = set()
        for pattern in dict.fromkeys(patterns):
            mask = _matches(samples, pattern)
            expression, copies = f"matches({grid}, {pattern})", mask.sum(1)
            if mask.tobytes() in seen:
                continue
            seen.add(mask.tobytes())
            if copies.max() > MAX_COPIES and self._agent:
                self.surroundings.append(f"around({expression}, {here}, {self.quarters})")
            elif copies.max() <= MAX_COPIES and (copies > 0).mean() > 0.6:
                read, place = partial(_place_of, name, pattern, self._agent), f"nearest({expression}, {here})"
                places = np.stack(np.divmod(mask.argmax(1), samples.shape[2]), 1)
                self._points.append(Point(f"{name} {pattern}", place, places, read, f"{expression}.any()"))

    def from_agent(self, pair: PointPair) -> list[PointPair]:
        """The pairs of the agent with each of two other points."""
        if self._agent is pair.a or self._agent is pair.b:
            return []
        return [each for each in self.pairs if self._agent in (each.a, each.b) and {each.a, each.b} & {pair.a, pair.b}]

    def offset(self, pair: PointPair) -> list[str]:
        """Features that say where one point is from another: each from the agent, in its frame, where there is one."""
        if pair.on_grid and self._agent and pair.a.samples.shape[1] == 2:
            others = [point for point in (pair.a, pair.b) if point is not self._agent]
            vectors = [f"turned({point.expression} - {self._agent.expression}, {self.quarters})" for point in others]
            return [*vectors, *(f"jnp.sign({vector})" for vector in vectors)]
        vector = f"{pair.b.expression} - {pair.a.expression}"
        if self.quaternion and pair.a.samples.shape[1] == 3:
            vector = f"into_frame({self.quaternion}, {vector})"
        return [vector, f"jnp.tanh(({vector}) / {pair.span / 8:.2g})"]
