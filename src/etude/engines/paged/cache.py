"""The tensors that hold keys and values."""

from collections.abc import Sequence

from torch import Tensor

State = dict[tuple[int, str], Tensor]
"""One sequence's recurrent states and latest inputs, by layer and kind."""


def resized(store: Tensor, length: int) -> Tensor:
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
            stores[:] = (resized(store, slots) for store in stores)

    def release(self) -> None:
        """Free the tensors. They come back at the size that they had."""
        self._layers = {}

    def write(self, layer: int, states: Sequence[Tensor], slots: Tensor, copies: Tensor | None) -> list[Tensor]:
        """Put keys and values in these slots, then copy the first row of `copies` to the second. Returns the layer."""
        if layer not in self._layers:
            self._layers[layer] = [like.new_empty(self.slots, *like.shape[1:]) for like in states]
        for store, new in zip(self._layers[layer], states, strict=True):
            store[slots] = new
            if copies is not None:
                store[copies[1]] = store.index_select(0, copies[0])
        return self._layers[layer]
