"""The two kinds of pass over a paged cache: prefill, which runs prompts, and decode, which adds a token to each row."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from etude.engines.paged.attention import PagedAttention
from etude.engines.paged.cache import KVCache, State
from etude.engines.paged.pages import Copies
from etude.models import recurrence
from etude.models.hardware import to_device
from etude.models.image_inputs import ImageInputs
from etude.models.packing import Branch, Indices, PackedAttention, gather_heads

# The most tokens whose keys are gathered at once without paged attention, by whether the device is a GPU.
GATHERED_TOKENS = {False: 1 << 11, True: 1 << 17}
# Libraries prepare a kernel for each new shape, so a step's keys are padded to a multiple of this.
SPAN_MULTIPLE = 16


@dataclass
class Paging:
    """Where a pass's sequences are in the cache."""

    cache: KVCache
    device: torch.device
    page: int
    tables: Indices
    lengths: Indices
    """Each sequence's length at the end of the pass, or of the burst."""
    copies: Copies

    @cached_property
    def device_copies(self) -> Tensor | None:
        return to_device(np.stack(self.copies), self.device) if len(self.copies.sources) else None

    def slots(self, device: torch.device) -> Tensor:
        """Each sequence's slots by position, as [rows, pages × page], computed on this device."""
        within = torch.arange(self.page, device=device)
        return (to_device(self.tables, device)[:, :, None] * self.page + within).flatten(1)


class Chains(NamedTuple):
    """Runs of new tokens, end to end. Each continues a cached sequence, or a token of an earlier run."""

    paging: Paging
    tokens: Indices
    positions: Indices
    slots: Indices
    counts: Indices
    """The number of tokens in each run."""
    rotary_positions: Indices
    images: ImageInputs | None


class Prefill:
    """The layout of a pass over prompts. It writes their keys and values to the cache, and gathers earlier ones."""

    def __init__(self, chains: Chains) -> None:
        self._paging = chains.paging
        by_token = np.stack([chains.tokens, chains.positions, chains.slots])
        self.tokens, self.positions, self._slots = to_device(by_token, chains.paging.device)
        self.rotary_positions, self.images = to_device(chains.rotary_positions, chains.paging.device), chains.images
        self._horizons = chains.images.horizons(chains.positions) if chains.images else None
        self._starts = np.concatenate([[0], chains.counts.cumsum()])

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        paging = self._paging
        keys, values = paging.cache.write(layer, (key, value), self._slots, paging.device_copies)
        return self._gathering(query, keys, values, scale, window)

    @cached_property
    def _gathering(self) -> PackedAttention:
        slots = self._paging.slots(torch.device("cpu")).numpy()
        rows = zip(self._starts, self._starts[1:], slots, self._paging.lengths, strict=False)
        branches = [Branch(np.arange(start, stop), own[:length]) for start, stop, own, length in rows]
        return PackedAttention(branches, self.positions, self._horizons)

    def convolve(self, layer: int, inputs: Tensor, weights_kc: Tensor) -> Tensor:
        raise NotImplementedError("it has recurrent layers that its configuration does not list")

    def recur(self, layer: int, delta: recurrence.DeltaInputs, rule: Callable[..., Any]) -> Tensor:
        raise NotImplementedError("it has recurrent layers that its configuration does not list")


class Decode:
    """The layout of a burst's steps, each with a new token in each row. `states` has each row's recurrent state."""

    images: ImageInputs | None = None

    def __init__(
        self, paging: Paging, slots_sb: Indices, shifts: Indices, states: State, kernel: PagedAttention | None
    ) -> None:
        """`shifts` has how far each row's rotary position lies from its position."""
        self._paging, self._states, self._kernel, steps = paging, states, kernel, len(slots_sb)
        paging.cache.copy(paging.device_copies)
        if kernel:
            kernel.point_to(paging.cache, paging.tables)
        self._lengths = paging.lengths + np.arange(1 - steps, 1)[:, None]
        by_step = np.stack([self._lengths - 1, self._lengths - 1 + shifts, slots_sb], 1)
        self._by_step = to_device(by_step, paging.device)
        self._step = -1

    def advance(self, tokens: Tensor) -> None:
        self._step += 1
        self.tokens, (self.positions, self.rotary_positions, self._slots) = tokens, self._by_step[self._step].unbind()
        self._gathers: dict[int | None, list[tuple[slice, Tensor, Tensor]]] = {}

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        if self._kernel:
            return self._kernel(self.positions, layer, query, key, value, scale, window)
        keys, values = self._paging.cache.write(layer, (key, value), self._slots, None)
        if window not in self._gathers:
            self._gathers[window] = self._plan_gathers(window, query.dtype)
        # The query heads that share a key head act as its queries, so no key is repeated.
        grouped = query.unflatten(1, (key.shape[1], -1))
        outputs = [
            scaled_dot_product_attention(
                grouped[rows], gather_heads(keys, slots), gather_heads(values, slots), mask, scale=scale
            )
            for rows, slots, mask in self._gathers[window]
        ]
        return (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).flatten(1, 2)

    @cached_property
    def _slots_by_position(self) -> Tensor:
        return self._paging.slots(self._paging.device)

    def _plan_gathers(self, window: int | None, dtype: torch.dtype) -> list[tuple[slice, Tensor, Tensor]]:
        """Runs of rows, each with the slots that its rows attend to, and a mask of those that only pad."""
        seen, last = self._lengths[self._step].clip(max=window), self.positions[:, None]
        seen = -(-seen // SPAN_MULTIPLE) * SPAN_MULTIPLE
        first = (last - (window - 1)).clamp(min=0) if window else torch.zeros_like(last)
        places = first + torch.arange(seen.max(), device=last.device)
        slots = self._slots_by_position.gather(1, torch.minimum(places, last))
        masks = torch.zeros_like(places, dtype=dtype).masked_fill_(places > last, -torch.inf)[:, None, None]
        size = max(1, GATHERED_TOKENS[self._paging.device.type != "cpu"] // int(seen.max()))
        runs = ((rows := slice(start, start + size), int(seen[rows].max())) for start in range(0, len(seen), size))
        return [(rows, slots[rows, :span].contiguous(), masks[rows, ..., :span].contiguous()) for rows, span in runs]

    def shift(self, layer: int, inputs: Tensor) -> Tensor:
        """Each row's latest inputs to a convolution, ending with these. They are kept for the next step."""
        latest = self._states[layer, "inputs"][: len(inputs)]
        window = torch.cat([latest, inputs[:, None]], 1)
        latest.copy_(window[:, 1:])
        return window

    def update(self, layer: int, *parts: Tensor) -> Tensor:
        return recurrence.update_states(self._states[layer, "state"][: len(parts[0])], *parts)

    def convolve(self, layer: int, inputs: Tensor, weights_kc: Tensor) -> Tensor:
        return (self.shift(layer, inputs) * weights_kc).sum(1)

    def recur(self, layer: int, delta: recurrence.DeltaInputs, rule: Callable[..., Any]) -> Tensor:
        return recurrence.step(delta, partial(self.update, layer))
