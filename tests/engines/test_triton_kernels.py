"""The Triton kernels against plain torch: on a GPU as they are, and on a CPU in Triton's interpreter."""

import numpy as np
import pytest
import stand_in
import torch
from tiny_models import DEVICE
from torch.nn.functional import scaled_dot_product_attention

from etude.engines.paged.attention import PagedAttention
from etude.engines.paged.cache import KVCache

PAGE, PAGES, LENGTHS = 8, 64, [1, 8, 9, 150]


@pytest.fixture(autouse=True)
def kernels(monkeypatch):
    module = pytest.importorskip("etude.engines.triton_kernels", exc_type=ModuleNotFoundError)
    monkeypatch.setattr(module, "MAX_SPLITS", 2 if DEVICE == "cpu" else 32)  # The interpreter is slow.
    return module


@pytest.mark.parametrize(
    ("heads", "key_heads", "key_dim", "value_dim", "window", "dtype"),
    [
        (6, 2, 32, 32, None, torch.float32),
        (2, 2, 24, 8, 5, torch.float32),
        (4, 1, 256, 256, 100, torch.float16),
        # The interpreter's product is wrong in bf16.
        *[(12, 2, dim, dim, None, torch.bfloat16) for dim in (64, 96, 128, 256, 512) if DEVICE != "cpu"],
    ],
)
def test_it_writes_the_new_token_and_attends_as_plain_attention_does(
    heads, key_heads, key_dim, value_dim, window, dtype
):
    torch.manual_seed(0)
    shapes, rows = ((key_heads, key_dim), (key_heads, value_dim)), len(LENGTHS) + 1  # The last row only pads.
    cache, held = KVCache(), [torch.randn(PAGES * PAGE, *shape).to(DEVICE, dtype) for shape in shapes]
    cache.grow(PAGES * PAGE)
    stores = cache.write(1, held, torch.arange(PAGES * PAGE, device=DEVICE), None)
    tables = np.zeros((len(LENGTHS), 19), dtype=np.int64)
    tables[np.arange(19) * PAGE < np.array(LENGTHS)[:, None]] = np.random.default_rng(0).permutation(PAGES)[:23]
    # With heads first in memory, as transformers has them.
    query, key, value = (
        torch.randn(count, rows, dim).to(DEVICE, dtype).transpose(0, 1) for count, dim in ((heads, key_dim), *shapes)
    )
    attention = PagedAttention(2, PAGE, query.device)
    attention.point_to(cache, tables)
    ours = attention(torch.tensor([*LENGTHS, 500], device=DEVICE) - 1, 1, query, key, value, 0.2, window)

    for row, length in enumerate(LENGTHS):
        slots = (tables[row, :, None] * PAGE + np.arange(PAGE)).flatten()[:length][-(window or length) :]
        held[0][slots[-1]], held[1][slots[-1]] = key[row], value[row]
        by_head = (states.transpose(0, 1).double() for states in (query[row, None], held[0][slots], held[1][slots]))
        plain = scaled_dot_product_attention(*by_head, scale=0.2, enable_gqa=True)[:, 0]
        assert (ours[row] - plain).abs().max() < (1e-5 if dtype == torch.float32 else 2e-2)
    assert all(map(torch.equal, stores, held))


@pytest.mark.parametrize(("dim", "offset"), [(16, None), (24, 0.0), (128, 1.0)])
def test_heads_are_normed_and_rotated(kernels, dim, offset):
    states, (cos, sin) = torch.randn(3, 4, dim, device=DEVICE)[:, :3], torch.randn(2, 3, 1, dim, device=DEVICE)
    scales = None if offset is None else torch.randn(2, dim, device=DEVICE).unbind()
    given = states, cos, sin, 2, scales, 0.1, offset or 0.0
    assert torch.allclose(kernels.rotate(*given), stand_in.rotate(*given), atol=1e-5)


@pytest.mark.parametrize("is_gelu", [False, True])
def test_the_gate(kernels, is_gelu):
    gate_up = 4 * torch.randn(3, 2 * 1100, device=DEVICE)
    assert torch.allclose(kernels.gate(gate_up, is_gelu), stand_in.gate(gate_up, is_gelu), atol=1e-4)
