"""Decoding attention that reads the paged cache in place, on a GPU that Triton supports.

The kernel finds the cache and the page tables through a small tensor of addresses. So a CUDA graph can hold the whole
decoding step, and still outlive the cache. torch's own paged attention takes the cache as an argument, which a graph
would keep, and torch 2.11 lacks it.
"""

import os
import warnings
from functools import cache

import numpy as np
import torch
from torch import Tensor

from etude.engines.paged.cache import KVCache
from etude.errors import brief
from etude.models.hardware import has_flash, to_device
from etude.models.packing import Indices


class PagedAttention:
    def __init__(self, layers: int, page: int, device: torch.device) -> None:
        self._layers, self._page = layers, page
        self._directory = torch.zeros(3 + 2 * layers, dtype=torch.long, device=device)

    def point_to(self, kv_cache: KVCache, tables: Indices) -> None:
        """From now on, attend to this cache, in which `tables` lists each row's pages."""
        self._tables = to_device(np.ascontiguousarray(tables), self._directory.device)
        addresses = [len(tables), self._tables.data_ptr(), tables.shape[1], *kv_cache.addresses(self._layers)]
        self._directory.copy_(to_device(addresses, self._directory.device))

    def __call__(
        self, positions: Tensor, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        """Attend for one new token in each row. Rows beyond the tables' are ignored, so a graph may have more."""
        from etude.engines.triton_kernels import attend

        return attend(query, key, value, positions, self._directory, layer, self._page, scale, window)


@cache
def has_triton(device: torch.device) -> bool:
    """Whether the Triton kernels work here. They need a GPU with FlashAttention and a C compiler, so one is tried."""
    if os.environ.get("ETUDE_NO_KERNEL") or not has_flash(device, torch.bfloat16):
        return False
    # Keys of zero give the mean of the values, which is 2 / 3.
    zeros, kv_cache, attention = torch.zeros(2, 1, 16, device=device), KVCache(), PagedAttention(1, 2, device)
    kv_cache.grow(4)
    kv_cache.write(0, (zeros, zeros + 1), to_device([2, 3], device), None)
    attention.point_to(kv_cache, np.array([[1, 0]]))
    try:
        mean = attention(to_device([2], device), 0, zeros[:1], zeros[:1], zeros[:1], 1.0, None)
        if bool((mean - 2 / 3).abs().max() < 1e-3):
            return True
        problem = "its result is wrong"
    except Exception as error:  # Triton compiles for this GPU at the first call, and fails in many ways.
        problem = brief(error)
    warnings.warn(f"Sampling will be slower, since Triton does not work here ({problem}).", stacklevel=1)
    return False
