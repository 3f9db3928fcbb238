"""The beginning that a batch's prompts have in common, run once for as long as the weights stand."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from etude.engines.cache import Cache
from etude.engines.parking import Block
from etude.models.packing import Branch, Packing, padded, shared_length

# A shorter one would not repay its own pass. It is cut to a multiple, so that most batches find the same.
MIN_STEM, STEM_MULTIPLE = 64, 16


def common_stem(sequences: Sequence[list[int]]) -> list[int]:
    """It leaves each sequence a token to run, and is empty if it is short, or there is only one sequence."""
    if not sequences or (first := min(sequences)) == (last := max(sequences)):
        return []
    length = min(shared_length(first, last), len(first) - 1) // STEM_MULTIPLE * STEM_MULTIPLE
    return first[:length] if length >= MIN_STEM else []


class AfterStem(Packing):
    """Runs what follows the stem in each sequence, and fills a slot with both."""

    def __init__(self, sequences: Sequence[list[int]], stem: Block, cache: Cache, first_slot: int) -> None:
        length = stem.tokens
        super().__init__([sequence[length:] for sequence in sequences], stem.device)
        self._stem, self._cache, self._first_slot = stem, cache, first_slot
        self.positions = self.positions + length
        held = len(self.tokens) + np.arange(length)  # Attention sees the new tokens' keys first, and then the stem's.
        self.paths = [np.concatenate([held, path]) for path in self.paths]
        self._branches = [Branch(branch.queries, np.concatenate([held, branch.keys])) for branch in self._branches]
        self._paths_bt = torch.as_tensor(padded(self.paths), device=stem.device)
        self.ends = self._paths_bt[:, -1]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        key, value = (torch.cat(pair) for pair in zip((key, value), self._stem.layers[layer], strict=True))
        self._cache.write(layer, key, value, self._first_slot, self._paths_bt)
        return super().attend(layer, query, key, value, scale, window)
