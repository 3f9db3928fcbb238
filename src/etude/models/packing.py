"""Sequences packed into one row of tokens, with each shared prefix held once.

Prefix Grouper (arXiv 2506.05433) also runs a group's prompt once.
"""

from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from etude.models.attention import additive_mask, fits_flash, flash_attention
from etude.models.hardware import to_device
from etude.models.image_inputs import Indices as Indices
from etude.models.image_inputs import ReadImages, image_tokens, rotary_positions, without_images
from etude.models.recurrence import DeltaInputs, TreeScan

Item = TypeVar("Item")

# This many padded query-key pairs cost about as much as one more attention call.
CALL_COST = 20_000
# With up to this many keys for each query, a causal pass over whole sequences is cheaper than a masked one.
WHOLE_RATIO = 1.25
# A shared token is not computed again, but its keys and values are gathered again.
SHARED_TOKEN_COST = 1 / 16


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """The length of two sequences' shared prefix. It bisects, since comparing lists is far faster than walking them."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first[low:middle] == second[low:middle] else (low, middle - 1)
    return low


def packed_batches(items: Sequence[Item], tokens: Callable[[Item], list[int]], budget: int) -> Iterator[list[Item]]:
    """Batches that pack into `budget` tokens besides one shared prefix, unless a sequence or prefix is longer."""
    ordered = sorted(items, key=tokens)
    lengths = [len(tokens(item)) for item in ordered]
    shared = [0, *(shared_length(tokens(before), tokens(item)) for before, item in pairwise(ordered))]
    start = 0
    while start < len(ordered):
        end, used = start + 1, float(lengths[start])
        while end < len(ordered):
            used += lengths[end] - shared[end] * (1 - SHARED_TOKEN_COST)
            # Memory must hold a long prompt anyway, so it is not run again for each of its replies.
            if used - shared[end] > max(budget, shared[end]):
                # What is shared across a cut runs twice, so cut between groups if one ends nearby.
                end = min(range(end, (start + end) // 2, -1), key=shared.__getitem__)
                break
            end += 1
        yield ordered[start:end]
        start = end


def padded(rows: Sequence[Indices]) -> Indices:
    """A matrix of the rows, each continued with its last entry."""
    matrix = np.empty((len(rows), max(map(len, rows))), dtype=np.int64)
    for line, row in zip(matrix, rows, strict=True):
        line[: len(row)] = row
        line[len(row) :] = row[-1]
    return matrix


def gather_heads(states_nhd: Tensor, index_bt: Tensor) -> Tensor:
    """Gather states of [tokens, heads, dim] into padded rows, as [rows, heads, length, dim]."""
    # The gradient of index_select is deterministic on the CPU; that of plain indexing is not.
    return states_nhd.index_select(0, index_bt.flatten()).view(*index_bt.shape, *states_nhd.shape[1:]).transpose(1, 2)


@dataclass(frozen=True)
class Branch:
    """The tokens that one sequence adds to the pack, and all that they attend to."""

    queries: Indices
    keys: Indices


class Packing:
    """The layout of packed sequences: a prefix tree, laid flat. `paths[i]` has the places of sequence i's tokens."""

    def __init__(
        self, sequences: Sequence[list[int]], device: torch.device, read_images: ReadImages | None = None
    ) -> None:
        self.device = device
        path: Indices = np.empty(0, dtype=np.int64)
        self.paths = [path] * len(sequences)
        branches, previous, count = list[Branch](), list[int](), 0
        tokens, positions, parents, known = array("q"), [path], [path], {}
        # In sorted order, the longest prefix that a sequence shares is shared with the one before it.
        for index in sorted(range(len(sequences)), key=sequences.__getitem__):
            sequence = sequences[index]
            shared = shared_length(previous, sequence)
            added = np.arange(count, count := count + len(sequence) - shared)
            path = self.paths[index] = np.concatenate([path[:shared], added])
            if len(added):
                branches.append(Branch(added, path))
                tokens.fromlist(sequence[shared:])
                known.update(image_tokens(sequence[shared:]) if read_images else {})
                positions.append(np.arange(shared, len(sequence)))
                parents += [path[shared - 1 : shared] if shared else np.array([-1]), added[:-1]]
            previous = sequence
        self.keys, places = np.array(tokens), np.concatenate(positions)
        """Each token as the prefix tree knows it: by its id or, in an image, by its content."""
        self.tokens, self.positions = to_device(np.stack([without_images(self.keys), places]), device)
        self.parents: Indices = np.concatenate(parents)
        """The place of the token before each token, or -1."""
        self.images = images = read_images(self.keys, known) if read_images else None
        self.rotary_positions = self.positions
        if images:
            shifts = np.zeros(count + 1, dtype=np.int64)
            self.rotary_positions = to_device(rotary_positions(images, places, self.parents, shifts), device)
        self._attention = PackedAttention(branches, self.positions, images.horizons(places) if images else None)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        return self._attention(query, key, value, scale, window)

    def convolve(self, layer: int, inputs: Tensor, weights_kc: Tensor) -> Tensor:
        return self._scan.convolve(inputs, weights_kc, inputs.new_zeros(1, len(weights_kc) - 1, inputs.shape[1]))

    def recur(self, layer: int, delta: DeltaInputs, rule: Callable[..., Any]) -> Tensor:
        return self._scan.recur(delta, rule, {})[0]

    @cached_property
    def _scan(self) -> TreeScan:
        return TreeScan(self.parents, [], self.device)


class PackedAttention:
    """Causal attention in which each branch gathers its keys, from the pack itself or from a cache."""

    def __init__(self, branches: list[Branch], positions: Tensor, horizons: Indices | None = None) -> None:
        """The branches' queries, end to end, are the tokens at these positions.

        With `horizons`, each attends up to that position of its branch, and not only up to its own.
        """
        self._is_causal = horizons is None
        self._horizons = positions if horizons is None else to_device(horizons, positions.device)
        self._branches, self._positions, self._device = branches, positions, positions.device
        self._masks: dict[int | None, list[Tensor | None]] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        if self._is_causal and fits_flash(query, value):
            keys, query_starts, key_starts, longest = self._ragged
            key, value = key.index_select(0, keys), value.index_select(0, keys)
            return flash_attention(query, key, value, query_starts, key_starts, longest, scale, window)
        blocks, unpad = self._blocks
        if window not in self._masks:
            # For whole sequences, the plain causal kernel needs no mask and skips half the work.
            self._masks[window] = [
                None
                if is_whole and (window is None or window >= keys.shape[1])
                else additive_mask(
                    self._positions[queries], self._horizons[queries], keys.shape[1], window, query.dtype
                )
                for queries, keys, is_whole in blocks
            ]
        outputs = []
        for (queries, keys, _), mask in zip(blocks, self._masks[window], strict=True):
            own, *held = gather_heads(query, queries), gather_heads(key, keys), gather_heads(value, keys)
            if self._device.type != "cpu":  # There the fused kernels take either a mask or grouped heads, not both.
                held = [states.repeat_interleave(query.shape[1] // key.shape[1], 1) for states in held]
            options: dict[str, Any] = {"is_causal": mask is None, "enable_gqa": own.shape[1] != held[0].shape[1]}
            mixed = scaled_dot_product_attention(own, held[0], held[1], mask, scale=scale, **options)
            outputs.append(mixed.transpose(1, 2).flatten(0, 1))
        return (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).index_select(0, unpad)

    @cached_property
    def _ragged(self) -> tuple[Tensor, Tensor, Tensor, tuple[int, int]]:
        query_counts = [len(branch.queries) for branch in self._branches]
        key_counts = [len(branch.keys) for branch in self._branches]
        return (
            to_device(np.concatenate([branch.keys for branch in self._branches]), self._device),
            to_device(np.cumsum([0, *query_counts]), self._device, torch.int32),
            to_device(np.cumsum([0, *key_counts]), self._device, torch.int32),
            (max(query_counts), max(key_counts)),
        )

    @cached_property
    def _blocks(self) -> tuple[list[tuple[Tensor, Tensor, bool]], Tensor]:
        """Branches of like size as padded index matrices, and each token's place in their outputs.

        Where the shared prefixes are short, a block is whole: filler queries stand in for them.
        """
        blocks = []
        unpad = np.empty(len(self._positions), dtype=np.int64)
        offset = 0
        for branches in _by_size(self._branches):
            keys = padded([branch.keys for branch in branches])
            is_whole = self._is_causal and keys.shape[1] <= WHOLE_RATIO * len(branches[0].queries)
            fillers = [(len(branch.keys) - len(branch.queries)) * is_whole for branch in branches]
            queries = padded(
                [np.concatenate([b.queries[:1].repeat(n), b.queries]) for b, n in zip(branches, fillers, strict=True)]
            )
            for branch, filler in zip(branches, fillers, strict=True):
                unpad[branch.queries] = offset + filler + np.arange(len(branch.queries))
                offset += queries.shape[1]
            blocks.append((to_device(queries, self._device), to_device(keys, self._device), is_whole))
        return blocks, to_device(unpad, self._device)


def _by_size(branches: list[Branch]) -> list[list[Branch]]:
    """The branches in blocks of like length. A new block begins where it saves more padding than a call costs."""
    ordered = sorted(branches, key=lambda branch: -len(branch.queries))
    blocks = [[ordered[0]]]
    for index, branch in enumerate(ordered[1:], 1):
        width = len(blocks[-1][0].queries)
        waste = (len(ordered) - index) * (width - len(branch.queries)) * len(branch.keys)
        if len(branch.queries) < 0.7 * width and waste > CALL_COST:
            blocks.append([])
        blocks[-1].append(branch)
    return blocks
