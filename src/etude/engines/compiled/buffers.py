"""The compiled kernels' memory for each token: the KV cache, and the activations that are saved for the update."""

import math
import mmap
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import count, repeat

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from etude.models.packing import Indices

BUFFER_BLOCK_BYTES = 32 << 20


def lazy_empty(*shape: int) -> Tensor:
    """An fp32 tensor that takes memory only once it is written, and returns it when freed, whatever the allocator."""
    size = math.prod(shape)
    pages = mmap.mmap(-1, 4 * max(1, size), access=mmap.ACCESS_COPY)
    # Small pages' faults would add a third to the first sampling, and attention would miss the TLB for every key.
    with suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=torch.float32)[:size].view(shape)


class NodeStates:
    """For each node of a tree: its parent and position, its keys and values, and its last hidden state."""

    def __init__(self, capacity: int, layers: int, key_heads: int, dim: int, width: int) -> None:
        self.capacity = capacity
        self.parents: NDArray[np.int32] = np.empty(capacity, dtype=np.int32)
        self.positions: NDArray[np.int32] = np.empty(capacity, dtype=np.int32)
        self.kv = lazy_empty(2 * layers * key_heads, capacity, dim)
        self.hidden = lazy_empty(capacity, width)
        """The last layer's output, before the final norm."""
        self.node_bytes = 4 * (2 * layers * key_heads * dim + width)

    def copy_from(self, other: "NodeStates", sources: Indices, targets: Indices) -> None:
        theirs, ours = torch.from_numpy(sources), torch.from_numpy(targets)
        for own, given in zip([*self.kv, self.hidden], [*other.kv, other.hidden], strict=True):
            own.index_copy_(0, ours, given.index_select(0, theirs))

    def copy_first(self, other: "NodeStates", count: int) -> None:
        self.parents[:count], self.positions[:count] = other.parents[:count], other.positions[:count]
        self.kv[:, :count], self.hidden[:count] = other.kv[:, :count], other.hidden[:count]


class ActivationBuffer:
    """Saved activations or logits: a row of floats for each of the first `rows` nodes to ask. It grows in blocks."""

    def __init__(self, rows: int, width: int) -> None:
        self._limit, self._width = rows, width
        self._block_rows = max(1, min(rows, BUFFER_BLOCK_BYTES // (4 * width)))
        self._blocks: list[NDArray[np.float32]] = []
        self._starts = np.zeros(1, dtype=np.int64)
        """Each block's address, and then a zero."""
        self._taken = 0
        self._rows: dict[int, int] = {}

    def clear(self) -> None:
        self._taken, self._rows = 0, {}

    def take(self, nodes: Iterable[int]) -> None:
        """Give each of these nodes a row, while any are left."""
        new = [node for node in nodes if node not in self._rows][: self._limit - self._taken]
        self._rows.update(zip(new, count(self._taken)))
        self._taken += len(new)
        while self._taken > len(self._blocks) * self._block_rows:
            self._blocks.append(block := lazy_empty(self._block_rows, self._width).numpy())
            self._starts = np.insert(self._starts, -1, block.ctypes.data)

    def rows(self, nodes: Iterable[int]) -> Indices:
        """Each node's row, or -1 if it has none."""
        return np.fromiter(map(self._rows.get, nodes, repeat(-1)), np.int64)

    def addresses(self, nodes: Iterable[int]) -> Indices:
        """The address of each node's row, or 0 if it has none."""
        rows = self.rows(nodes)
        blocks, within = np.divmod(rows, self._block_rows)
        return np.where(rows < 0, 0, self._starts[blocks] + 4 * self._width * within)

    def write(self, rows: Indices, values: Tensor) -> None:
        for block, within, places in self._by_block(rows):
            block[within] = values.numpy()[places]

    def read(self, rows: Indices) -> Tensor:
        """A copy of these rows. The result is left unset where a row is -1."""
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

    def renumber(self, numbers: Indices) -> None:
        self._rows = {int(numbers[node]): row for node, row in self._rows.items() if numbers[node] >= 0}
