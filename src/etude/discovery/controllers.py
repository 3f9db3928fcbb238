"""Finds a program that solves the task itself, and shows the agent the action to copy.

The test is of behaviour. A copier, which learns nothing but which entry to copy, takes the agent's place. If it does
about as well as the agent, the program has done the work, unless a copier of plain features, such as the offset to a
goal, does so too.

The test misses an action that is spread over several entries, a planner's waypoint, a controller for part of the
task or in the reward, and a controller for a task that heading straight for the goal also solves.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy.stats import rankdata

from etude.discovery.arena import Arena
from etude.discovery.episodes import play
from etude.discovery.interface import Interface
from etude.discovery.simulators.worlds import Array, Fields, Step
from etude.types import Row

# The agent must gain this much over an untrained policy for there to be anything to explain.
LEAST_GAIN = 0.2
# The share of the agent's gain that makes a copier suspect, and the share of the copier's that acquits it.
SUSPECT, ACQUITS = 0.7, 0.75
EPISODES_EACH, BINS, GAINS = 32, 16, (1, 2, 4)
SAME_FEATURE = 0.98
MAX_FRAMED_ENTRIES = 12


@dataclass(frozen=True)
class Copier:
    entries: list[int]
    choose: Callable[[Array], Array]
    """A function from those entries, as [worlds, entries], to a policy's choices."""


def plain_features(entries: Array) -> Array:
    """A state's entries and their differences. For a small one, also lengths, bearings, and offsets in any frame."""
    count = entries.shape[1]
    first, second = np.array(list(combinations(range(count), 2)), int).reshape(-1, 2).T
    parts = [entries, differences := entries[:, first] - entries[:, second]]
    if 2 <= count <= MAX_FRAMED_ENTRIES:
        points = entries[:, :-1] + 1j * entries[:, 1:]
        apart = second[second < count - 1], first[second < count - 1]
        offsets = np.concatenate([points, points[:, apart[0]] - points[:, apart[1]]], 1)
        headings = np.concatenate([entries, np.angle(points)], 1)
        framed = (offsets[:, :, None] * np.exp(-1j * headings)[:, None]).reshape(len(entries), -1)
        parts += [np.angle(np.exp(1j * differences)), np.abs(offsets), np.angle(offsets), framed.real, framed.imag]
        parts += [np.angle(framed), np.angle(-framed)]
    return np.concatenate(parts, 1, dtype=np.float32)


def _correlations(these: Array, those: Array) -> Array:
    scores = [(values - values.mean(0)) / (values.std(0) + 1e-12) for values in (these, those)]
    return np.asarray(scores[0].T @ scores[1] / len(these))


def are_plain(shown: Array, plain: Array) -> bool:
    """Whether each shown entry is constant, or is a plain feature, its sign, or any squashed form of it."""
    forms = (shown, plain), (shown, np.sign(plain)), (rankdata(shown, axis=0), rankdata(plain, axis=0))
    likeness = np.max([np.abs(_correlations(*pair)).max(1) for pair in forms], 0)
    return bool(((likeness >= SAME_FEATURE) | (np.ptp(shown, axis=0) == 0)).all())


def _continuous_copiers(seen: Array, chosen: Array) -> list[Copier]:
    """Each action follows the entry that it is most like, or the actions follow a run of entries in order."""
    chosen = chosen.clip(-1, 1)
    likeness, size = _correlations(seen, chosen), chosen.shape[1]
    picks = [np.abs(likeness).argmax(0)]
    if 1 < size <= seen.shape[1]:
        start = max(range(seen.shape[1] - size + 1), key=lambda at: np.abs(likeness[at:].diagonal()).sum())
        picks.append(np.arange(start, start + size))
    copiers = []
    for entries in picks:
        own = seen[:, entries]
        slope = np.sign(likeness[entries, range(size)]) * chosen.std(0) / (own.std(0) + 1e-12)
        fitted = chosen.mean(0) - slope * own.mean(0)
        lines = [(slope, fitted), *((gain * slope, 0 * fitted) for gain in GAINS)]
        copiers += [Copier(entries.tolist(), lambda x, a=a, b=b: a * x + b) for a, b in lines]  # type: ignore[misc]
    return copiers


def _lookup(values: Array, chosen: Array, size: int) -> tuple[float, Callable[[Array], Array]]:
    """The commonest action for each value, or range of values, and the share of the choices that it explains."""
    levels = np.unique(values)
    edges = (levels[1:] + levels[:-1]) / 2
    if len(levels) > max(BINS, size):
        edges = np.union1d(np.quantile(values, np.arange(1, BINS) / BINS), [0])
    counts = np.bincount(np.searchsorted(edges, values) * size + chosen, minlength=(len(edges) + 1) * size)
    table = counts.reshape(-1, size)
    return table.max(1).sum() / len(values), lambda x: table.argmax(1)[np.searchsorted(edges, x[:, 0])]


def _discrete_copiers(seen: Array, chosen: Array, size: int) -> list[Copier]:
    """One entry names the action; or a run of entries scores the actions; or flags, one on at a time, name them."""
    likeness = _correlations(seen, np.eye(size, dtype=np.float32)[chosen])
    likeliest = np.argsort(-np.abs(likeness).max(1))[:512].tolist()
    lookups = sorted(((*_lookup(seen[:, at], chosen, size), at) for at in likeliest), key=lambda found: -found[0])
    copiers = [Copier([entry], choose) for _, choose, entry in lookups[:3]]
    for sign in (1, -1) if size <= seen.shape[1] else ():
        start = max(range(seen.shape[1] - size + 1), key=lambda at: sign * likeness[at:].diagonal().sum())
        copiers.append(Copier(list(range(start, start + size)), lambda x, sign=sign: (sign * x).argmax(1)))  # type: ignore[misc]
    used = np.flatnonzero(np.bincount(chosen, minlength=size) > 0.02 * len(chosen))
    flags = likeness.argmax(0)[used]
    if np.isin(seen[:, flags], (0, 1)).all() and (seen[:, flags].sum(1) == 1).mean() > 0.9:
        copiers.append(Copier(flags.tolist(), lambda x: used[x.argmax(1)]))
    return copiers


def _best_copier(
    arena: Arena, seen: Array, chosen: Array, see: Callable[[Array | None, Step | None, Fields], Array], worlds: int
) -> tuple[Copier, float]:
    """The copier that succeeds most often, and its rate. They play side by side, each in a share of the worlds."""
    actions = arena.actions
    copiers = _discrete_copiers(seen, chosen, actions.size) if actions.discrete else _continuous_copiers(seen, chosen)
    copiers = copiers[:worlds]
    places = np.arange(worlds) % len(copiers)

    def actor(taken: Array | None, step: Step | None, current: Fields) -> Array:
        values = see(taken, step, current)
        return actions.taken(np.array([c.choose(values[:, c.entries]) for c in copiers])[places, range(worlds)])

    rounds = -(-EPISODES_EACH * len(copiers) // worlds)
    success = play(arena, actor, 1, worlds, rounds * worlds, 0).success.reshape(rounds, worlds)
    rates = [float(success[:, places == place].mean()) for place in range(len(copiers))]
    return copiers[int(np.argmax(rates))], max(rates)


def find_controller(
    arena: Arena, interface: Interface, moves: tuple[Array, Array, Array], rates: tuple[float, float], worlds: int
) -> Row | None:
    """The entries that give the action away, and their copier's success. `rates` are the untrained and the agent's."""
    (seen, entries, chosen), (untrained, trained) = moves, rates
    if trained - untrained < LEAST_GAIN:
        return None

    def observations(taken: Array | None, step: Step | None, current: Fields) -> Array:
        return interface.begin(current) if taken is None or step is None else interface.advance(taken, step)[0]

    copier, copied = _best_copier(arena, seen, chosen, observations, worlds)
    if copied - untrained < SUSPECT * (trained - untrained):
        return None
    if entries.shape[1]:
        plain = plain_features(entries)
        if are_plain(seen[:, copier.entries], plain):
            return None
        pointed = _best_copier(arena, plain, chosen, lambda *now: plain_features(arena.small_entries(now[2])), worlds)
        if pointed[1] - untrained >= ACQUITS * (copied - untrained):
            return None
    return {"entries": copier.entries, "copied_success": copied}
