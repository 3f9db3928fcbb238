"""Replays a decoding step as a CUDA graph, so that launching kernels costs nothing."""

from collections.abc import Callable

import torch
from torch import Tensor

from etude.engines.cache import Cache, Decode
from etude.models.attention import Layout


def graph_rows(rows: int) -> int:
    """The batch size of the graph that serves `rows`: a few sizes serve all."""
    return max(8, 1 << (rows - 1).bit_length()) if rows <= 64 else -(-rows // 64) * 64


class DecodeGraphs:
    """Graphs for one cache. They hold the addresses of its tensors and of the weights."""

    def __init__(self, forward: Callable[[Layout], Tensor], cache: Cache, device: torch.device) -> None:
        self._forward = forward
        self._cache = cache
        self._inputs = torch.zeros(2, cache.slots, dtype=torch.long, device=device)
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}

    def __call__(self, tokens: Tensor, positions: Tensor) -> Tensor:
        rows = len(tokens)
        size = min(graph_rows(rows), self._cache.slots)
        # Spare rows write to slots that are free.
        self._inputs.zero_()
        self._inputs[0, :rows] = tokens
        self._inputs[1, :rows] = positions
        if size not in self._graphs:
            self._graphs[size] = self._capture(size)
        graph, hidden = self._graphs[size]
        graph.replay()
        return hidden[:rows]

    def _capture(self, size: int) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        def step() -> Tensor:
            return self._forward(
                Decode(self._inputs[0, :size], self._inputs[1, :size], self._cache, self._cache.length)
            )

        step()  # Libraries set themselves up on first use, which cannot be captured.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool):
            hidden = step()
        return graph, hidden
