"""What a compiled model has computed under its present weights, so that no token is run twice."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from etude.engines.compiled import CompiledStack
from etude.engines.kernels import product
from etude.engines.token_tree import ROOT, Tape, TokenTree
from etude.models.attention import rms_norm
from etude.models.memory import IDLE_CACHE_BYTES
from etude.models.policy import Policy
from etude.types import Rollout

PRUNE_GROWTH = 1.25


@dataclass(eq=False)
class Bookmark:
    """While a rollout holds one, its tokens are the last to be dropped."""

    node: int


class PrefixCache:
    """It holds up to `capacity` tokens, and for the update the records of `taped` and the logits of `taped_logits`."""

    def __init__(self, policy: Policy, stack: CompiledStack, capacity: int, taped: int, taped_logits: int) -> None:
        self.stack, self._policy = stack, policy
        self._head = policy.network.get_output_embeddings()
        self._homes = policy.addresses()
        self.records, self.logits = Tape(taped, stack.record_width), Tape(taped_logits, self._head.out_features)
        self.capacity, self.states = capacity, stack.states(0)
        self.tree = TokenTree()
        self._stamp: object = None
        self._bookmarks: WeakSet[Bookmark] = WeakSet()
        self._ran = self._size_when_pruned = 0

    @property
    def has_own_weights(self) -> bool:
        """False while others stand in for them, such as the KL term's reference."""
        return self._policy.addresses() == self._homes

    def forget(self) -> None:
        self._stamp = None

    @torch.no_grad()
    def follow_weights(self) -> None:
        """Start afresh if they have changed."""
        if self._policy.stamp() == self._stamp:
            return
        if self.is_large:
            self.states = self.stack.states(self.states.capacity)
        self.tree, self._bookmarks = TokenTree(), WeakSet()
        self._ran = self._size_when_pruned = 0
        self.records.clear()
        self.logits.clear()
        self.stack.fused.sync()
        self.stack.bind()
        self._stamp, self._homes = self._policy.stamp(), self._policy.addresses()

    @property
    def is_large(self) -> bool:
        return len(self.tree) * self.states.node_bytes > IDLE_CACHE_BYTES

    def reserve(self, new: int) -> None:
        """Make room for so many more nodes, as far as `capacity` allows. Address space may be limited, as by ulimit."""
        needed, size = min(len(self.tree) + new, self.capacity), self.capacity
        if needed > self.states.capacity:
            while size // 2 >= needed:  # So that the old states and their copy never hold more than `capacity`.
                size //= 2
            before, self.states = self.states, self.stack.states(size)
            self.states.copy_first(before, self._ran)

    def prune(self, leaves: Iterable[int]) -> None:
        """Drop finished rollouts from a large tree. Finding them takes a walk, so it waits until the tree has grown."""
        if self.is_large and len(self.tree) > PRUNE_GROWTH * self._size_when_pruned:
            if len(wanted := self.wanted(leaves)) < len(self.tree) / 2:
                self.keep_only(wanted)
            self._size_when_pruned = len(self.tree)

    def unseen(self, rollout: Rollout) -> tuple[list[int], int]:
        """A rollout's tokens after its bookmark, and that node, so that a turn does not walk the whole conversation."""
        if not (isinstance(rollout.history, Bookmark) and rollout.history in self._bookmarks):
            return rollout.prompt + rollout.tokens, ROOT
        known = self.tree.positions[node := rollout.history.node] + 1
        return rollout.prompt[known:] + rollout.tokens[max(0, known - len(rollout.prompt)) :], node

    def bookmark(self, node: int) -> Bookmark:
        self._bookmarks.add(bookmark := Bookmark(node))
        return bookmark

    def wanted(self, leaves: Iterable[int]) -> list[int]:
        """These nodes, the bookmarked ones, and their ancestors."""
        return self.tree.lineage([*leaves, *(bookmark.node for bookmark in self._bookmarks)])

    def keep_only(self, lineage: Sequence[int]) -> dict[int, int]:
        """Returns the nodes' new numbers."""
        self.tree, numbers = self.tree.subtree(lineage)
        before, self.states, self._ran = self.states, self.stack.states(self.states.capacity), len(lineage)
        self.states.parents[: self._ran], self.states.positions[: self._ran] = self.tree.parents, self.tree.positions
        self.states.copy_from(before, np.array(lineage, dtype=np.int64), np.arange(self._ran))
        self.records.renumber(numbers)
        self.logits.renumber(numbers)
        self._bookmarks = WeakSet(bookmark for bookmark in self._bookmarks if bookmark.node in numbers)
        for bookmark in self._bookmarks:
            bookmark.node = numbers[bookmark.node]
        return numbers

    def run_new(self, tapes: bool) -> None:
        """Run the nodes that have been added to the tree."""
        tree, new = self.tree, slice(self._ran, len(self.tree))
        if not (nodes := range(new.start, new.stop)):
            return
        self.states.parents[new], self.states.positions[new] = tree.parents[new], tree.positions[new]
        if tapes:
            self.records.take(nodes)
        embedded = self.stack.fused.base.embed_tokens(torch.from_numpy(np.array(tree.tokens[new])))
        self.stack.run(self.states, np.arange(new.start, new.stop), embedded, self.records.addresses(nodes))
        self._ran = new.stop

    def outputs(self, nodes: list[int], tapes: bool) -> tuple[Tensor, Tensor]:
        """The last hidden states of nodes that have been run, and their logits."""
        hidden = rms_norm(self.stack.fused.base.norm, torch.from_numpy(self.states.hidden.numpy()[nodes]))
        logits = self.head(hidden)
        if tapes:
            self.logits.take(nodes)
            self.logits.write(self.logits.rows(nodes), logits)
        return hidden, logits

    def head(self, hidden: Tensor) -> Tensor:
        logits = product(hidden, self._head.weight)
        return logits if self._head.bias is None else logits.add_(self._head.bias)
