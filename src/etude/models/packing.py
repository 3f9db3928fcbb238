"""Sequences packed into one row of tokens, with each shared prefix held once."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from etude.models.attention import additive_mask, fits_flash, flash_attention
from etude.models.hardware import to_device
from etude.models.recurrence import Tree, Writes

Item = TypeVar("Item")
Indices = NDArray[np.int64]

# Padded query-key pairs that cost about as much as one more attention call.
CALL_COST = 20_000
# With up to so many keys for each query, a causal pass over whole sequences is cheaper than a masked one.
WHOLE_RATIO = 1.25
# A shared token is not computed again, but its keys and values are gathered again.
SHARED_TOKEN_COST = 1 / 16


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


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
    """[tokens, heads, dim] to [rows, heads, length, dim]."""
    # The gradient of index_select is deterministic on the CPU; that of plain indexing is not.
    return states_nhd.index_select(0, index_bt.flatten()).view(*index_bt.shape, *states_nhd.shape[1:]).transpose(1, 2)


@dataclass(frozen=True)
class Branch:
    """The tokens that one sequence adds to the pack, and all that they attend to."""

    queries: Indices
    keys: Indices


class Packing:
    """A prefix tree, laid flat. `paths[i]` says where each token of sequence i went."""

    def __init__(self, sequences: Sequence[list[int]], device: torch.device) -> None:
        self.device = device
        self.paths: list[Indices] = [np.empty(0, dtype=np.int64)] * len(sequences)
        self._branches: list[Branch] = []
        self._masks: dict[int | None, list[Tensor | None]] = {}
        tokens: list[int] = []
        positions: list[int] = []
        previous: list[int] = []
        path: Indices = np.empty(0, dtype=np.int64)
        # In sorted order, the longest prefix that a sequence shares is shared with the one before it.
        for index in sorted(range(len(sequences)), key=sequences.__getitem__):
            sequence = sequences[index]
            shared = shared_length(previous, sequence)
            added = np.arange(len(tokens), len(tokens) + len(sequence) - shared)
            path = self.paths[index] = np.concatenate([path[:shared], added])
            if len(added):
                self._branches.append(Branch(added, path))
            tokens += sequence[shared:]
            positions += range(shared, len(sequence))
            previous = sequence
        self.tokens = to_device(tokens, device)
        self.positions = to_device(positions, device)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        if fits_flash(query, value):
            keys, query_starts, key_starts, longest = self._ragged
            key, value = key.index_select(0, keys), value.index_select(0, keys)
            return flash_attention(query, key, value, query_starts, key_starts, longest, scale, True, window)
        if query.device.type != "cpu":
            # Elsewhere the fused kernels take either a mask or grouped heads, not both.
            repeats = query.shape[1] // key.shape[1]
            key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
        blocks, unpad = self._blocks
        if window not in self._masks:
            # For whole sequences, the plain causal kernel needs no mask and skips half the work.
            self._masks[window] = [
                None
                if is_whole and (window is None or window >= keys.shape[1])
                else additive_mask(self.positions[queries], keys.shape[1], window, query.dtype)
                for queries, keys, is_whole in blocks
            ]
        outputs = [
            scaled_dot_product_attention(
                gather_heads(query, queries),
                gather_heads(key, keys),
                gather_heads(value, keys),
                attn_mask=mask,
                is_causal=mask is None,
                scale=scale,
                enable_gqa=query.shape[1] != key.shape[1],
            )
            .transpose(1, 2)
            .flatten(0, 1)
            for (queries, keys, _), mask in zip(blocks, self._masks[window], strict=True)
        ]
        return (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).index_select(0, unpad)

    def convolve(self, layer: int, inputs: Tensor, weights_kc: Tensor) -> Tensor:
        return self._tree.convolve(inputs, weights_kc)

    def recur(self, layer: int, writes: Writes, rule: Callable[..., Any]) -> Tensor:
        return self._tree.recur(writes, rule)[0]

    @cached_property
    def _tree(self) -> Tree:
        return Tree(self.paths, len(self.tokens), self.device)

    @cached_property
    def _ragged(self) -> tuple[Tensor, Tensor, Tensor, tuple[int, int]]:
        query_counts = [len(branch.queries) for branch in self._branches]
        key_counts = [len(branch.keys) for branch in self._branches]
        return (
            to_device(np.concatenate([branch.keys for branch in self._branches]), self.device),
            to_device(np.cumsum([0, *query_counts]), self.device, torch.int32),
            to_device(np.cumsum([0, *key_counts]), self.device, torch.int32),
            (max(query_counts), max(key_counts)),
        )

    @cached_property
    def _blocks(self) -> tuple[list[tuple[Tensor, Tensor, bool]], Tensor]:
        """Branches of like size as padded index matrices, and each token's place in their outputs.

        Where the shared prefixes are short, a block is whole: filler queries stand in for them.
        """
        blocks = []
        unpad = np.empty(len(self.tokens), dtype=np.int64)
        offset = 0
        for branches in _by_size(self._branches):
            keys = padded([branch.keys for branch in branches])
            is_whole = keys.shape[1] <= WHOLE_RATIO * len(branches[0].queries)
            fillers = [(len(branch.keys) - len(branch.queries)) * is_whole for branch in branches]
            queries = padded(
                [np.concatenate([b.queries[:1].repeat(n), b.queries]) for b, n in zip(branches, fillers, strict=True)]
            )
            for branch, filler in zip(branches, fillers, strict=True):
                unpad[branch.queries] = offset + filler + np.arange(len(branch.queries))
                offset += queries.shape[1]
            blocks.append((to_device(queries, self.device), to_device(keys, self.device), is_whole))
        return blocks, to_device(unpad, self.device)


def _by_size(branches: list[Branch]) -> list[list[Branch]]:
    ordered = sorted(branches, key=lambda branch: -len(branch.queries))
    blocks = [[ordered[0]]]
    for index, branch in enumerate(ordered[1:], 1):
        width = len(blocks[-1][0].queries)
        waste = (len(ordered) - index) * (width - len(branch.queries)) * len(branch.keys)
        if len(branch.queries) < 0.7 * width and waste > CALL_COST:
            blocks.append([])
        blocks[-1].append(branch)
    return blocks
