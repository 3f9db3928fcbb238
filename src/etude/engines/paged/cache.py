"""The KV cache's tensors."""

from collections.abc import Sequence

from torch import Tensor

State = dict[tuple[int, str], Tensor]
"""One sequence's recurrent states and latest inputs, by layer and kind."""


def resized(store: Tensor, length: int) -> Tensor:
    grown = store.new_empty(length, *store.shape[1:])
    grown[: len(store)] = store
    return grown


class KVCache:
    """Each layer's keys and values, as [slots, heads, dim]. They take their shape and type from the first write."""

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

    def addresses(self, layers: int) -> list[int]:
        """The addresses of each layer's keys and values, or zeros for a layer that has none."""
        stores = (self._layers.get(layer) for layer in range(layers))
        return [pair[side].data_ptr() if pair else 0 for pair in stores for side in (0, 1)]

    def write(self, layer: int, states: Sequence[Tensor], slots: Tensor, copies: Tensor | None) -> list[Tensor]:
        """Put keys and values in these slots, and then make the copies in this layer. Returns the layer's tensors."""
        if layer not in self._layers:
            self._layers[layer] = [like.new_empty(self.slots, *like.shape[1:]) for like in states]
        for store, new in zip(self._layers[layer], states, strict=True):
            store[slots] = new
        self.copy(copies, [layer])
        return self._layers[layer]

    def copy(self, copies: Tensor | None, layers: Sequence[int] = ()) -> None:
        """Copy the slots in the first row of `copies` to those in the second, in these layers or in all."""
        if copies is not None:
            sources, targets = copies
            for store in (store for layer in layers or self._layers for store in self._layers[layer]):
                store[targets] = store.index_select(0, sources)
