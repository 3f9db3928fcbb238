"""The tokens that have been run under the present weights, as a prefix tree."""

from collections.abc import Iterable, Sequence

import numpy as np

from etude.models.packing import Indices

ROOT = -1
"""The parent of a sequence's first token."""


class PrefixTree:
    """A tree with a node for each token. Nodes are numbered as they come, so a parent's is below its children's.

    Two children of a node may have one key, if a backend had to run a token again. Lookups find the newer.
    """

    def __init__(self) -> None:
        self._size = 0
        self._columns = np.empty((4, 0), dtype=np.int64)
        self._older: dict[tuple[int, int], int] = {}
        """The children other than a node's newest, by parent and key."""
        self._reserve(0)
        self._newest[ROOT] = ROOT

    def __len__(self) -> int:
        return self._size

    @property
    def parents(self) -> Indices:
        return self._columns[1, : self._size]

    @property
    def positions(self) -> Indices:
        return self._columns[2, : self._size]

    def keys(self, nodes: Indices | slice) -> Indices:
        """Each node's token id or, in an image, the value of its `ImageToken`."""
        return self._columns[0, nodes]

    def length(self, node: int) -> int:
        """The length of the sequence that ends at this node."""
        return self._positions[node] + 1

    def parent(self, node: int) -> int:
        return self._parents[node]

    def _reserve(self, new: int) -> None:
        """Make room for `new` more nodes. The arrays' last place is the root's, so that ROOT indexes it."""
        if self._size + new >= self._columns.shape[1]:
            before, self._columns = self._columns, np.full((4, 2 * (self._size + new) + 64), ROOT)
            if before.size:
                self._columns[:, : self._size], self._columns[:, ROOT] = before[:, : self._size], before[:, ROOT]
            # Reading one entry is several times faster through a memoryview than through numpy.
            self._keys, self._parents, self._positions, self._newest = (column.data for column in self._columns)

    def _find(self, parent: int, key: int) -> int:
        child = self._newest[parent]
        return child if child < 0 or self._keys[child] == key else self._older.get((parent, key), ROOT)

    def child(self, parent: int, key: int, since: int = 0) -> int:
        """The node that continues `parent` with `key`. It is added unless there is one numbered `since` or later."""
        if (node := self._find(parent, key)) >= since:
            return node
        self._reserve(1)
        node, self._size = self._size, self._size + 1
        if (sibling := self._newest[parent]) >= 0:
            self._older[parent, self._keys[sibling]] = sibling
        self._keys[node], self._parents[node], self._newest[parent] = key, parent, node
        self._positions[node] = self._positions[parent] + 1
        return node

    def longest_prefix(self, keys: Sequence[int], node: int = ROOT, since: int = 0) -> int:
        """The last node that these keys lead to from `node`, through nodes numbered `since` or later."""
        done = 0
        while done < len(keys) and (child := self._find(node, keys[done])) >= since:
            node, done = child, done + 1
            # A prompt's nodes are numbered in a row, and are compared at once.
            if count := min(len(keys) - done, self._size - node - 1) * (self._newest[node] == node + 1):
                own, parents = self._columns[:2, node + 1 : node + 1 + count]
                follows = (own == keys[done : done + count]) & (parents == np.arange(node, node + count))
                matched = count if follows.all() else int(follows.argmin())
                node, done = node + matched, done + matched
        return node

    def add(self, keys: Sequence[int], node: int = ROOT, since: int = 0) -> int:
        """Add these keys after `node`, reusing nodes numbered `since` or later. Returns the last key's node."""
        known = self.longest_prefix(keys, node, since)
        if not (new := keys[self.length(known) - self.length(node) :]):
            return known
        chain = self.grow([self.child(known, new[0], len(self))], len(new) - 1)[:, 0]
        self._columns[0, chain] = new
        return int(chain[-1])

    def grow(self, leaves: Sequence[int], count: int) -> Indices:
        """Add a chain of `count` nodes under each leaf, to `name` later. Returns all, as [1 + count, leaves]."""
        self._reserve(new := count * len(leaves))
        nodes = np.concatenate([leaves, np.arange(self._size, self._size + new)]).reshape(1 + count, -1)
        _, parents, positions, newest = self._columns
        parents[nodes[1:]], newest[nodes[:-1]] = nodes[:-1], nodes[1:]
        positions[nodes] = positions[nodes[0]] + np.arange(1 + count)[:, None]
        self._size += new
        return nodes

    def name(self, nodes: Indices, keys: Indices) -> None:
        """Set the keys of nodes that `grow` added."""
        self._columns[0, nodes] = keys

    def find(self, keys: Sequence[int], parents: Sequence[int]) -> Indices:
        """For each node of another tree, given by its keys and parents, the matching node of this tree, or -1."""
        found: list[int] = []
        for key, parent in zip(keys, parents, strict=True):
            own = ROOT if parent == ROOT else found[parent]
            found.append(-1 if own < 0 <= parent else self._find(own, key))
        return np.array(found, dtype=np.int64)

    def lineage(self, leaves: Iterable[int]) -> Indices:
        """These nodes and their ancestors, in order."""
        # Each round doubles the number of generations that are marked.
        ancestors, marked = np.append(self.parents, ROOT), np.zeros(self._size + 1, dtype=bool)
        marked[list(leaves)] = True
        for _ in range(int(self.positions.max(initial=0)).bit_length()):
            marked[ancestors[marked]] = True
            ancestors = ancestors[ancestors]
        return np.flatnonzero(marked[:-1])

    def keep(self, lineage: Indices) -> Indices:
        """Drop the nodes outside `lineage`. Returns each old node's new number, or ROOT. ROOT may index the result."""
        numbers, nodes = np.full(self._size + 1, ROOT), np.arange(len(lineage))
        numbers[lineage] = nodes
        keys, parents, positions = self._columns[:3, lineage]
        parents, self._size = numbers[parents], len(lineage)
        self._columns[:3, : self._size], self._columns[3] = (keys, parents, positions), ROOT
        np.maximum.at(self._columns[3], parents, nodes)
        older = np.flatnonzero(self._columns[3, parents] != nodes)
        self._older = dict(
            zip(zip(parents[older].tolist(), keys[older].tolist(), strict=True), older.tolist(), strict=True)
        )
        return numbers
