import platform
import shutil

import pytest
import torch

from etude.engines import products


@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("gcc"), reason="needs gcc on x86-64")
def test_the_kernel_compiles():
    assert products.kernel() is not None


@pytest.mark.parametrize("compiled", [True, False])
@pytest.mark.parametrize("threads", [1, 3])
def test_every_edge_of_the_tiling_equals_a_plain_product(compiled, threads, monkeypatch):
    monkeypatch.setattr(products, "MIN_WEIGHTS", 0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    if not compiled:
        monkeypatch.setattr(products, "kernel", lambda: None)
    torch.manual_seed(0)
    for rows in (1, 8, 9, 16, 17, 25, 128, 129):
        for outputs, width in ((5, 3), (6, 1), (7, 33), (131, 64)):
            inputs, weight, bias = torch.randn(width, rows).T, torch.randn(outputs, width), torch.randn(outputs)
            expected = (inputs.double() @ weight.double().T + bias).float()
            torch.testing.assert_close(products.project(inputs, weight, bias), expected, atol=1e-4, rtol=1e-4)
