"""Every distinct token that has been run under the present weights, as a prefix tree."""

import math
import mmap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import count, repeat

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from etude.models.packing import Indices

ROOT = -1
"""The parent of a sequence's first token."""
TAPE_BLOCK_BYTES = 32 << 20
MAX_VOCABULARY = 10_000_019  # A prime, so that the keys' hashes spread.


def untouched(*shape: int, in_order: bool = False) -> Tensor:
    """Floats that take memory only once they are written, and give it back when freed, whatever the allocator does."""
    size = math.prod(shape)
    pages = mmap.mmap(-1, 4 * max(1, size), access=mmap.ACCESS_COPY)
    if in_order:  # Large pages then waste nothing, and small ones' faults would add a third to the first sampling.
        with suppress(AttributeError, OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=torch.float32)[:size].view(shape)


class TokenTree:
    """Nodes are numbered as they come, so a parent's number is below its children's."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.parents: list[int] = []
        self.positions: list[int] = []
        self._children: dict[int, int] = {}
        """By parent × MAX_VOCABULARY + token. Pairs would keep the garbage collector busy."""

    def __len__(self) -> int:
        return len(self.tokens)

    def child(self, parent: int, token: int) -> int:
        """The node that continues `parent` with `token`, which is added if it is new."""
        node = self._children.setdefault(parent * MAX_VOCABULARY + token, new := len(self.tokens))
        if node == new:
            self.tokens.append(token)
            self.parents.append(parent)
            self.positions.append(0 if parent == ROOT else self.positions[parent] + 1)
        return node

    def add(self, sequence: Iterable[int], node: int = ROOT) -> int:
        for token in sequence:
            node = self.child(node, token)
        return node

    def longest_prefix(self, sequence: Iterable[int], node: int = ROOT) -> int:
        for token in sequence:
            if (following := self._children.get(node * MAX_VOCABULARY + token)) is None:
                break
            node = following
        return node

    def find(self, tokens: Sequence[int], parents: Sequence[int]) -> Indices:
        """The node here of each of another tree's, or -1."""
        found: list[int] = []
        for token, parent in zip(tokens, parents, strict=True):
            is_lost = parent != ROOT and found[parent] < 0
            key = (ROOT if parent == ROOT else found[parent]) * MAX_VOCABULARY + token
            found.append(-1 if is_lost else self._children.get(key, -1))
        return np.array(found, dtype=np.int64)

    def lineage(self, leaves: Iterable[int]) -> list[int]:
        """These nodes and their ancestors, in order."""
        seen = {ROOT}
        for node in leaves:
            while node not in seen:
                seen.add(node)
                node = self.parents[node]
        return sorted(seen)[1:]

    def subtree(self, lineage: Sequence[int]) -> tuple["TokenTree", dict[int, int]]:
        """A tree of only these nodes, and each one's number there."""
        tree, numbers = TokenTree(), {ROOT: ROOT}
        for node in lineage:
            numbers[node] = tree.child(numbers[self.parents[node]], self.tokens[node])
        return tree, numbers


class NodeStates:
    """What the kernels hold for each node of a tree: its place in it, its keys and values, and its last state."""

    def __init__(self, capacity: int, layers: int, key_heads: int, dim: int, width: int) -> None:
        self.capacity = capacity
        self.parents: NDArray[np.int32] = np.empty(capacity, dtype=np.int32)
        self.positions: NDArray[np.int32] = np.empty(capacity, dtype=np.int32)
        self.held = untouched(2 * layers * key_heads, capacity, dim)
        self.hidden = untouched(capacity, width)
        """Before the final norm."""
        self.node_bytes = 4 * (2 * layers * key_heads * dim + width)

    def copy_from(self, other: "NodeStates", sources: Indices, targets: Indices) -> None:
        theirs, ours = torch.from_numpy(sources), torch.from_numpy(targets)
        for own, given in zip([*self.held, self.hidden], [*other.held, other.hidden], strict=True):
            own.index_copy_(0, ours, given.index_select(0, theirs))

    def copy_first(self, other: "NodeStates", count: int) -> None:
        self.parents[:count], self.positions[:count] = other.parents[:count], other.positions[:count]
        self.held[:, :count], self.hidden[:count] = other.held[:, :count], other.hidden[:count]


class Tape:
    """A row of floats for each of the first nodes that ask for one, until `rows` are taken. It grows in blocks."""

    def __init__(self, rows: int, width: int) -> None:
        self._limit, self._width = rows, width
        self._block_rows = max(1, min(rows, TAPE_BLOCK_BYTES // (4 * width)))
        self._blocks: list[NDArray[np.float32]] = []
        self._starts = np.zeros(1, dtype=np.int64)
        """Each block's address, and then a zero."""
        self._taken = 0
        self._rows: dict[int, int] = {}

    def clear(self) -> None:
        self._taken, self._rows = 0, {}

    def take(self, nodes: Iterable[int]) -> None:
        new = [node for node in nodes if node not in self._rows][: self._limit - self._taken]
        self._rows.update(zip(new, count(self._taken)))
        self._taken += len(new)
        while self._taken > len(self._blocks) * self._block_rows:
            self._blocks.append(block := untouched(self._block_rows, self._width, in_order=True).numpy())
            self._starts = np.insert(self._starts, -1, block.ctypes.data)

    def rows(self, nodes: Iterable[int]) -> Indices:
        """-1 for a node that has none."""
        return np.fromiter(map(self._rows.get, nodes, repeat(-1)), np.int64)

    def addresses(self, nodes: Iterable[int]) -> Indices:
        """0 for a node that has none."""
        rows = self.rows(nodes)
        blocks, within = np.divmod(rows, self._block_rows)
        return np.where(rows < 0, 0, self._starts[blocks] + 4 * self._width * within)

    def write(self, rows: Indices, values: Tensor) -> None:
        for block, within, places in self._by_block(rows):
            block[within] = values.numpy()[places]

    def read(self, rows: Indices) -> Tensor:
        """A row of -1 is left unset."""
        values = torch.empty(len(rows), self._width)
        for block, within, places in self._by_block(rows):
            values.numpy()[places] = block[within]
        return values

    def _by_block(self, rows: Indices) -> Iterator[tuple[NDArray[np.float32], Indices, Indices | slice]]:
        """Each block that holds some of these rows, with their places in it and in `rows`."""
        blocks, within = np.divmod(rows, self._block_rows)
        for block in (distinct := set(blocks.tolist())) - {-1}:
            places = slice(None) if len(distinct) == 1 else np.flatnonzero(blocks == block)
            yield self._blocks[block], within[places], places

    def renumber(self, numbers: dict[int, int]) -> None:
        self._rows = {numbers[node]: row for node, row in self._rows.items() if node in numbers}
