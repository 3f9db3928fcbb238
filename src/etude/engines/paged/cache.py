"""The tensors that hold keys and values, and a hybrid model's recurrent states."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from etude.models.hardware import to_device
from etude.models.packing import Indices

State = dict[tuple[int, str], Tensor]
"""One sequence's recurrent states and latest inputs, by layer and kind."""


def _resized(store: Tensor, length: int) -> Tensor:
    grown = store.new_empty(length, *store.shape[1:])
    grown[: len(store)] = store
    return grown


class KVCache:
    """Each layer's keys and values as [slots, heads, dim], shaped after the first that come."""

    def __init__(self) -> None:
        self.slots = 0
        self._layers: dict[int, list[Tensor]] = {}

    def grow(self, slots: int) -> None:
        self.slots = slots
        for stores in self._layers.values():  # One at a time, so that the whole is never held twice.
            stores[:] = (_resized(store, slots) for store in stores)

    def release(self) -> None:
        """Free the tensors. They come back at the size that they had."""
        self._layers = {}

    def write(self, layer: int, states: Sequence[Tensor], slots: Tensor, copies: Tensor | None) -> list[Tensor]:
        """Put keys and values in these slots, then copy the first row of `copies` to the second. Returns the layer."""
        if layer not in self._layers:
            self._layers[layer] = [like.new_empty(self.slots, *like.shape[1:]) for like in states]
        for store, new in zip(self._layers[layer], states, strict=True):
            store.index_copy_(0, slots, new)
            if copies is not None:
                store.index_copy_(0, copies[1], store.index_select(0, copies[0]))
        return self._layers[layer]


class RecurrentStates:
    """A state cannot be cut back to an earlier token, so it is held for the last work's outputs, and in snapshots."""

    def __init__(self, snapshots: int, device: torch.device) -> None:
        self._most, self._device = snapshots, device
        self.working: State = {}
        """The outputs' states, as [rows, ...]. Decoding changes the first rows in place."""
        self.rows: dict[int, int] = {}
        self.snapshots: OrderedDict[int, State] = OrderedDict()
        """By node. The least recently used goes first."""

    def clear(self) -> None:
        self.rows, self.snapshots = {}, OrderedDict()

    def reserve(self, rows: int) -> None:
        for name, store in self.working.items():
            if len(store) < rows:
                self.working[name] = _resized(store, rows)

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
        """Write the first of these states, as [count, ...], in these of the `total` rows."""
        for name, batch in states.items():
            if name not in self.working:
                self.working[name] = batch.new_empty(total, *batch.shape[1:])
            self.working[name].index_copy_(0, rows, batch[: len(rows)])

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
