"""Preallocated keys and values, a slot for each rollout, and the two layouts that fill them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from etude.engines import kernels
from etude.models import recurrence
from etude.models.attention import additive_mask, fits_flash, flash_attention, skips_unfilled_keys
from etude.models.packing import Packing, gather_heads, padded


class Cache:
    def __init__(self, slots: int, length: int) -> None:
        self.slots = slots
        self.length = length
        self._layers: dict[int, list[Tensor]] = {}
        self.states: dict[tuple[int, str], Tensor] = {}
        """A hybrid model's recurrent states and latest inputs, by layer and kind, as [slots, ...]."""

    def write_states(self, index: int, kind: str, states: Tensor, first_slot: int) -> None:
        if (index, kind) not in self.states:
            self.states[index, kind] = states.new_empty(self.slots, *states.shape[1:])
        self.states[index, kind][first_slot : first_slot + len(states)] = states

    def layer(self, index: int, key: Tensor, value: Tensor) -> list[Tensor]:
        """Keys and values as [slots, heads, length, dim], shaped after the first that come."""
        if index not in self._layers:
            # Zeros, since masked attention reads the unfilled part too, where a NaN would spoil its sum.
            self._layers[index] = [
                like.new_zeros(self.slots, like.shape[1], self.length, like.shape[2]) for like in (key, value)
            ]
        return self._layers[index]

    def read(self, slots: Tensor, positions: Tensor) -> dict[int, list[Tensor]]:
        """Each layer's keys and values at these places, as [tokens, heads, dim]."""
        return {index: [store[slots, :, positions] for store in stores] for index, stores in self._layers.items()}

    def write(self, index: int, key: Tensor, value: Tensor, first_slot: int, paths_bt: Tensor) -> None:
        """Fill a run of slots, each with the tokens on its path."""
        rows, length = paths_bt.shape
        for store, states in zip(self.layer(index, key, value), (key, value), strict=True):
            store[first_slot : first_slot + rows, :, :length] = gather_heads(states, paths_bt)

    def move(self, sources: Tensor, targets: Tensor, length: int) -> None:
        for stores in self._layers.values():
            for store in stores:
                used = store[:, :, :length]
                used.index_copy_(0, targets, used.index_select(0, sources))
        for states in self.states.values():
            states.index_copy_(0, targets, states.index_select(0, sources))


class Prefill(Packing):
    """Runs each distinct prefix once, and copies its keys and values to every slot that continues it."""

    def __init__(self, sequences: Sequence[list[int]], device: torch.device, cache: Cache, first_slot: int) -> None:
        super().__init__(sequences, device)
        self._cache = cache
        self._first_slot = first_slot
        self._paths_bt = torch.as_tensor(padded(self.paths), device=device)
        self.ends = self._paths_bt[:, -1]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        self._cache.write(layer, key, value, self._first_slot, self._paths_bt)
        return super().attend(layer, query, key, value, scale, window)

    def convolve(self, layer: int, inputs: Tensor, weights_kc: Tensor) -> Tensor:
        latest = torch.stack([self._tree.earlier(steps)[self.ends] for steps in range(len(weights_kc) - 2, -1, -1)], 1)
        self._cache.write_states(layer, "inputs", pad(inputs, (0, 0, 0, 1))[latest], self._first_slot)
        return super().convolve(layer, inputs, weights_kc)

    def recur(self, layer: int, writes: recurrence.Writes, rule: Callable[..., Any]) -> Tensor:
        read, states = self._tree.recur(writes, rule, keep=True)
        self._cache.write_states(
            layer, "state", torch.stack([states[path[-1]] for path in self.paths]), self._first_slot
        )
        return read


class Decode:
    """One new token in each of the first slots. `span` is at least the longest sequence.

    `twins_2b` says, for each row, a slot with the same prompt and that prompt's length.
    """

    def __init__(
        self, tokens: Tensor, positions: Tensor, cache: Cache, span: int, twins_2b: Tensor | None = None
    ) -> None:
        self.tokens = tokens
        self.positions = positions
        self.cache = cache
        self._span = span
        self.rows_3b = None if twins_2b is None else torch.cat([positions[None], twins_2b])
        self._slots = torch.arange(len(tokens), device=tokens.device)
        self._masks: dict[int | None, Tensor] = {}
        self._ragged: dict[tuple[int, int], tuple[Tensor, Tensor, Tensor]] = {}

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        keys, values = self.cache.layer(layer, key, value)
        keys[self._slots, :, self.positions] = key
        values[self._slots, :, self.positions] = value
        rows, heads, dim = query.shape
        # The query heads that share a key head act as its queries, so no key is repeated.
        query = query.reshape(rows, key.shape[1], -1, dim)
        if window is not None and window >= self._span:
            window = None
        if self.rows_3b is not None and kernels.can_attend(query, keys, values):
            return kernels.attend(query, keys, values, self.rows_3b, scale, window).view(rows, heads, dim)
        if window is None and fits_flash(query, value) and skips_unfilled_keys(query.device, query.dtype):
            return self._flash(query, keys[:rows], values[:rows], scale).view(rows, heads, dim)
        if window not in self._masks:
            self._masks[window] = additive_mask(self.positions[:, None], self._span, window, query.dtype)
        output = scaled_dot_product_attention(
            query, keys[:rows, :, : self._span], values[:rows, :, : self._span], self._masks[window], scale=scale
        )
        return output.reshape(rows, heads, -1)

    def convolve(self, layer: int, inputs: Tensor, weights_kc: Tensor) -> Tensor:
        latest = self.cache.states[layer, "inputs"][: len(inputs)]
        window = torch.cat([latest, inputs[:, None]], 1)
        latest.copy_(window[:, 1:])
        return (window * weights_kc).sum(1)

    def recur(self, layer: int, writes: recurrence.Writes, rule: Callable[..., Any]) -> Tensor:
        return recurrence.step(self.cache.states[layer, "state"][: len(self.tokens)], writes)

    def _flash(self, query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        """Each key head of each slot is a ragged row, of which only the filled part is read."""
        rows, heads, group_size, dim = query.shape
        if (heads, group_size) not in self._ragged:
            starts = torch.arange(rows * heads + 1, dtype=torch.int32, device=query.device)
            used = (self.positions + 1).int()[:, None].expand(rows, heads).flatten()
            self._ragged[heads, group_size] = starts * group_size, starts * self.cache.length, used.contiguous()
        query_starts, key_starts, used = self._ragged[heads, group_size]
        query, keys, values = (states.reshape(-1, 1, dim) for states in (query, keys, values))
        longest = group_size, self.cache.length
        return flash_attention(query, keys, values, query_starts, key_starts, longest, scale, keys_used=used)
