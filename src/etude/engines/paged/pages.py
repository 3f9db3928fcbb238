"""Which page of the cache holds each token.

A token's slot is its page × the page's size + its position within a page. Sequences share their full pages. One that
parts from another in the middle of a page gets a copy of that page's beginning.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from etude.models.packing import Indices


class Copies(NamedTuple):
    """Copies of keys and values between slots, which sequences need when they part in the middle of a page."""

    sources: Indices
    targets: Indices


class Pages:
    """The allocator of pages, which vLLM calls a block manager."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._previous: Indices = np.empty(0, dtype=np.int64)
        """The page before each in its sequences, or -1."""
        self._filled: Indices = np.empty(0, dtype=np.int64)
        self._free: list[int] = []
        """The free pages. The lowest is last, and is taken first."""

    def __len__(self) -> int:
        """The number of pages that have ever been in use at once."""
        return len(self._filled)

    @property
    def used(self) -> int:
        return len(self) - len(self._free)

    def _take(self, previous: Indices) -> Indices:
        if (short := len(previous) - len(self._free)) > 0:
            self._free[:0] = range(len(self) + short - 1, len(self) - 1, -1)
            self._previous, self._filled = (np.pad(column, (0, short)) for column in (self._previous, self._filled))
        pages = np.array([self._free.pop() for _ in previous], dtype=np.int64)
        self._previous[pages] = previous
        return pages

    def _plan(self, after: Indices, count: int) -> tuple[Indices, Indices, NDArray[np.bool_], Indices]:
        """For each slot: its page, the tokens there up to it, whether that needs a copy, and the pages to add."""
        pages, offsets = np.divmod(after, self.size)
        forks = (held := offsets + 1) < self.size
        # Of those that go on from a page's last token, the first may have the rest of the page.
        firsts = np.unique(after, return_index=True)[1]
        firsts = firsts[forks[firsts]]
        forks[firsts] = self._filled[pages[firsts]] != held[firsts]
        return pages, held, forks, (held + count - 1) // self.size

    def cost(self, after: Indices, count: int) -> int:
        """The pages that `extend` would take."""
        *_, forks, added = self._plan(after, count)
        return int(forks.sum() + added.sum())

    def extend(self, after: Indices, count: int) -> tuple[Indices, Copies]:
        """Allocate `count` slots after each of these slots, as [rows, count]. A new sequence begins after -1."""
        size, (pages, held, forks, added) = self.size, self._plan(after, count)
        table = np.repeat(pages[:, None], 1 + added.max(), 1)
        table[forks, 0] = self._take(self._previous[pages[forks]])
        for column in range(1, table.shape[1]):
            table[added >= column, column] = self._take(table[added >= column, column - 1])
        columns, offsets = np.divmod(held[:, None] + np.arange(count), size)
        own = np.take_along_axis(table, columns, 1)
        self._filled[own] = size
        self._filled[own[:, -1]] = offsets[:, -1] + 1
        rows, copied = np.nonzero(np.arange(size) < held[forks, None])
        return own * size + offsets, Copies(*(firsts[forks][rows] * size + copied for firsts in (pages, table[:, 0])))

    def tables(self, last_slots: Indices, lengths: Indices) -> Indices:
        """The page tables of the sequences that end in these slots, as [rows, pages]. A short row repeats its last."""
        lasts = (lengths - 1) // self.size
        walk = [last_slots // self.size]
        for _ in range(lasts.max()):
            walk.append(self._previous[walk[-1]])
        return np.take_along_axis(np.stack(walk, 1), (lasts[:, None] - np.arange(len(walk))).clip(0), 1)

    def count(self, slots: Indices) -> int:
        """The number of pages that these slots lie in."""
        return int(np.count_nonzero(np.bincount(slots // self.size)))

    def keep(self, slots: Indices) -> None:
        """Free all but these slots, which must include their sequences' earlier tokens."""
        self._filled[:] = 0
        np.maximum.at(self._filled, slots // self.size, slots % self.size + 1)
        self._free = np.flatnonzero(self._filled == 0)[::-1].tolist()
