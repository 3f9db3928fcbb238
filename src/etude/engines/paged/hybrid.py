"""The recurrent states of a hybrid model, which has linear-attention layers, and how prompts go on from them."""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from etude.engines.backend import ForwardBatch
from etude.engines.paged.cache import State, resized
from etude.engines.paged.layouts import Chains, Prefill
from etude.engines.prefix_tree import ROOT
from etude.models import recurrence
from etude.models.attention import Layout
from etude.models.hardware import to_device
from etude.models.packing import Indices


class RecurrentStates:
    """The states of the last batch's outputs, and snapshots of others, since a state cannot be cut back as keys can."""

    def __init__(self, snapshots: int, device: torch.device) -> None:
        self._most, self._device = snapshots, device
        self.working: State = {}
        """The outputs' states, as [rows, ...]. Decoding changes the first rows in place."""
        self.rows: dict[int, int] = {}
        self.snapshots: OrderedDict[int, State] = OrderedDict()
        """Copies of states, by node. The least recently used is evicted first."""

    def clear(self) -> None:
        self.rows, self.snapshots = {}, OrderedDict()

    def reserve(self, rows: int) -> None:
        for name, store in self.working.items():
            if len(store) < rows:
                self.working[name] = resized(store, rows)

    def arrange(self, parents: Sequence[int]) -> Indices:
        """Put these nodes' states in the first rows, moving as few as may be. Returns each one's row."""
        sources = np.array([self.rows[parent] for parent in parents])
        stays = np.zeros(len(sources), dtype=bool)
        stays[np.unique(sources, return_index=True)[1]] = True
        stays &= sources < len(sources)
        rows = sources.copy()
        rows[~stays] = np.setdiff1d(np.arange(len(sources)), sources[stays])
        if not stays.all():
            moved, holes = to_device(np.stack([sources[~stays], rows[~stays]]), self._device)
            for store in self.working.values():
                store.index_copy_(0, holes, store.index_select(0, moved))
        return rows

    def put(self, states: Mapping[tuple[int, str], Tensor], rows: Tensor, total: int) -> None:
        """Write the leading entries of these stacked states in these rows of `working`, which has `total` rows."""
        for name, stacked in states.items():
            if name not in self.working:
                self.working[name] = stacked.new_empty(total, *stacked.shape[1:])
            self.working[name].index_copy_(0, rows, stacked[: len(rows)])

    def save(self, node: int, state: State) -> None:
        if node not in self.snapshots:
            self.snapshots[node] = {name: part.clone() for name, part in state.items()}
        self.snapshots.move_to_end(node)
        while len(self.snapshots) > self._most:
            self.snapshots.popitem(last=False)

    def hold(self, node: int) -> None:
        if (row := self.rows.get(node)) is not None:
            self.save(node, {name: store[row] for name, store in self.working.items()})

    def renumber(self, numbers: Indices) -> None:
        self.rows = {int(numbers[node]): row for node, row in self.rows.items() if numbers[node] >= 0}
        self.snapshots = OrderedDict(
            (int(numbers[node]), s) for node, s in self.snapshots.items() if numbers[node] >= 0
        )


class HybridPrefill(Prefill):
    """A prefill that also runs recurrent layers, from the `initial` states, and keeps the `wanted` tokens' states."""

    def __init__(self, chains: Chains, parents: Indices, initial: Sequence[State | None], wanted: list[int]) -> None:
        """A parent of -1 - k is the k-th initial state. None is the state before any token."""
        super().__init__(chains)
        self._scan = recurrence.TreeScan(parents, wanted, chains.paging.device)
        self._initial, self._wanted = initial, wanted
        self.states: State = {}
        """The states after the wanted tokens, as [wanted, ...]."""

    def convolve(self, layer: int, inputs: Tensor, weights_kc: Tensor) -> Tensor:
        empty = inputs.new_zeros(len(weights_kc) - 1, inputs.shape[1])
        before = torch.stack([state[layer, "inputs"] if state else empty for state in self._initial])
        self.states[layer, "inputs"] = self._scan.latest(inputs, before, self._wanted)
        return self._scan.convolve(inputs, weights_kc, before)

    def recur(self, layer: int, delta: recurrence.DeltaInputs, rule: Callable[..., Any]) -> Tensor:
        initial = {-1 - number: state[layer, "state"] for number, state in enumerate(self._initial) if state}
        read, states = self._scan.recur(delta, rule, initial)
        self.states[layer, "state"] = torch.stack([states[token] for token in self._wanted])
        return read


class HybridPrompts:
    """Runs a batch's prompts, and carries recurrent states from one pass to the next."""

    def __init__(
        self, states: RecurrentStates, batch: ForwardBatch, chains: Sequence[range], forward: Callable[[Layout], Tensor]
    ) -> None:
        self._states, self._batch, self._forward = states, batch, forward
        first, starts = chains[0].start, np.array([chain.start for chain in chains])
        parents = batch.tree.parents[starts]
        self._joints = np.unique(parents[parents >= first])
        """The new nodes that a chain goes on from, perhaps in a later pass."""
        self._forks = set(parents[(parents != starts - 1) | (starts == first)].tolist()) - {ROOT}
        """The nodes at which a prompt leaves the cached tokens, or another prompt."""
        self._carried: dict[int, State] = {}

    def _state(self, node: int) -> State:
        return self._carried.get(node) or self._states.snapshots[node]

    def _parents_in_pass(self, nodes: range) -> tuple[Indices, list[State | None]]:
        """The nodes' parents as `HybridPrefill` takes them, and the states of those that lie before the pass."""
        parents = self._batch.tree.parents[nodes.start : nodes.stop]
        is_earlier, places = parents < nodes.start, parents - nodes.start
        earlier, numbers = np.unique(parents[is_earlier], return_inverse=True)
        places[is_earlier] = -1 - numbers
        return places, [None if node == ROOT else self._state(node) for node in earlier.tolist()]

    def run(self, chains: Chains, nodes: range, rows: Indices) -> Tensor:
        """Run one pass over `nodes`, in which the prompts of these rows of the batch end. Returns its hidden states."""
        outputs = self._batch.outputs_sb[0]
        joints = self._joints[(nodes.start <= self._joints) & (self._joints < nodes.stop)]
        wanted = np.concatenate([outputs[rows], joints]) - nodes.start
        layout = HybridPrefill(chains, *self._parents_in_pass(nodes), wanted.tolist())
        hidden = self._forward(layout)
        # The layout now has the states of the prompts' ends, for decoding, and then the joints', for later passes.
        self._states.put(layout.states, to_device(rows, chains.paging.device), len(outputs))
        for place, node in enumerate(joints.tolist(), len(rows)):
            self._carried[node] = {name: part[place].clone() for name, part in layout.states.items()}
        return hidden

    def save_forks(self) -> None:
        """Snapshot the states where these prompts part, as later ones may too. The shortest prefix is evicted last."""
        known = {node: self._state(node) for node in self._forks}
        for node in sorted(known, key=self._batch.tree.length, reverse=True):
            self._states.save(node, known[node])
