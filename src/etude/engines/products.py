"""Matrix products for decoding, where a few rows meet all the weights."""

import ctypes
import os
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

# Past this many rows, or under this many weights, the library's product is as fast.
MAX_ROWS = 128
MIN_WEIGHTS = 1 << 16
TILE, PANEL = 6, 16  # As in few_rows.c.
FLAGS = ["-O2", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"]


@cache
def kernel() -> Any:
    """few_rows.c, compiled for this processor in a fraction of a second; None where that cannot be done."""
    compiler = shutil.which("gcc")
    # It must share torch's OpenMP threads, and its tiles are sized for AVX2.
    if not compiler or os.environ.get("ETUDE_NO_KERNEL") or torch.backends.cpu.get_cpu_capability()[:3] != "AVX":
        return None
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        library = os.path.join(folder, "few_rows.so")
        source = Path(__file__).with_name("few_rows.c")
        try:
            subprocess.run([compiler, *FLAGS, source, "-o", library], check=True, capture_output=True, timeout=60)
            function = ctypes.CDLL(library).few_rows
        except (OSError, subprocess.SubprocessError):
            return None
    function.argtypes = [ctypes.c_void_p] * 4 + [ctypes.c_int64] * 3 + [ctypes.c_int]
    function.restype = None
    return function


def project(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`linear`, without gradients."""
    rows, (outputs, width) = inputs.shape[0], weight.shape
    fp32_on_cpu = inputs.is_cpu and weight.is_cpu and inputs.dtype == weight.dtype == torch.float32
    if not fp32_on_cpu or rows > MAX_ROWS or outputs * width < MIN_WEIGHTS:
        return linear(inputs, weight, bias)
    inputs = inputs.contiguous()
    if kernel() and outputs >= TILE and weight.is_contiguous() and inputs.shape[1] == width:
        result, panels = inputs.new_empty(rows, outputs), inputs.new_empty(rows + PANEL, width)
        pointers = (inputs.data_ptr(), weight.data_ptr(), result.data_ptr(), panels.data_ptr())
        kernel()(*pointers, rows, outputs, width, torch.get_num_threads())
    else:
        result = torch.mm(weight, inputs.T).T  # BLAS is faster with the weights on the left.
    return result if bias is None else result.add_(bias)
