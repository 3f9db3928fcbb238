"""Compiles and calls the kernels in c/. Where that cannot be done, torch does the same work more slowly."""

import ctypes
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import xxhash
from filelock import FileLock
from torch import Tensor, nn
from torch.nn.functional import linear

from etude.models.customisation import has_stock_forward
from etude.utils.files import cache_folder, replacing
from etude.utils.secrets import child_variables

# Past this many rows, or under this many weights, torch's product is as fast.
MAX_ROWS = 128
MIN_WEIGHTS = 1 << 16
LANES, WIDE, SPARE = 8, 16, 24  # As in c/, at its widest.
BLOCK_FLOATS = 256 * 576  # As in c/matmul.h.
# Tuned for AMD, gcc would leave some loops' multiply-adds unfused, and two forms of one sum would round differently.
FLAGS = ["-O2", "-march=native", "-ffp-contract=fast", "--param=avoid-fma-max-bits=0", "-fopenmp", "-shared", "-fPIC"]
TYPE_FLAGS = {torch.float32: [], torch.bfloat16: ["-DBF16"]}
SOURCES = Path(__file__).parent / "c"
COMPILERS_VARIABLES = ("CPATH", "C_INCLUDE_PATH", "LIBRARY_PATH", "COMPILER_PATH", "GCC_*", "CCACHE_*", "NIX_*")


def is_wanted() -> bool:
    """Whether the kernels are allowed, and suit this processor. Their tiles are sized for AVX2 and AVX-512."""
    return not os.environ.get("ETUDE_NO_KERNEL") and torch.backends.cpu.get_cpu_capability()[:3] == "AVX"


def _compiled(compiler: str, dtype: torch.dtype) -> Any:
    """Compile and load the library. It is cached for each source, type, compiler and processor."""
    command, variables = [compiler, *FLAGS, *TYPE_FLAGS[dtype], "kernels.c"], child_variables(*COMPILERS_VARIABLES)

    def run(*words: str) -> bytes:
        return subprocess.run(
            [*command, *words], check=True, capture_output=True, timeout=60, env=variables, cwd=SOURCES
        ).stderr

    # With -###, gcc only prints its version and what the flags come to on this processor.
    key = xxhash.xxh3_128(run("-E", "-###"))
    for file in sorted(SOURCES.glob("*.[ch]")):
        key.update(file.read_bytes())
    kept = cache_folder().absolute() / "kernels" / f"{key.hexdigest()}.so"
    with suppress(OSError):
        return ctypes.CDLL(str(kept))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        binary = os.path.join(folder, kept.name)
        run("-o", binary, "-lm")
        with suppress(OSError), FileLock(kept.with_name(".lock")), replacing(kept) as copy:
            shutil.copyfile(binary, copy)
        return ctypes.CDLL(binary)


@cache
def library(dtype: torch.dtype) -> Any:
    """The library for weights of this type, compiled for this processor, or None."""
    compiler = shutil.which("gcc")  # Only gcc's code shares torch's OpenMP threads.
    if not (compiler and is_wanted() and dtype in TYPE_FLAGS):
        return None
    try:
        loaded = _compiled(compiler, dtype)
    except (OSError, subprocess.SubprocessError):
        return None
    pointer, size = ctypes.c_void_p, ctypes.c_int64
    loaded.product.argtypes = [pointer] * 4 + [size] * 3 + [ctypes.c_int]
    loaded.matmul.argtypes = [pointer] * 4 + [size] * 5 + [ctypes.c_int] * 2
    loaded.forward.argtypes = [pointer, size, pointer, pointer, size, *[pointer] * 7, ctypes.c_int]
    loaded.gate_backward.argtypes = [pointer, pointer, size, pointer, pointer, ctypes.c_int]
    loaded.norm_backward.argtypes = [pointer, pointer, size, size, *[pointer] * 4, ctypes.c_int]
    loaded.attention_backward.argtypes = [*[pointer] * 8, size, pointer, ctypes.c_int]
    return loaded


def serves(dtype: torch.dtype) -> bool:
    """Whether the kernels should multiply weights of this type. With AMX, bf16 is left to torch."""
    return not (dtype == torch.bfloat16 and torch.cpu._is_amx_tile_supported()) and library(dtype) is not None


def product(inputs: Tensor, weight: Tensor) -> Tensor:
    """inputs @ weight.T on a CPU, summed and returned in fp32. A row's result is the same to the bit in any batch."""
    inputs, weight, (rows, width) = inputs.float().contiguous(), weight.contiguous(), inputs.shape
    result, packed = inputs.new_empty(rows, len(weight)), inputs.new_empty(rows + WIDE, width + LANES)
    pointers = inputs.data_ptr(), weight.data_ptr(), result.data_ptr(), packed.data_ptr()
    library(weight.dtype).product(*pointers, len(inputs), *weight.shape, torch.get_num_threads())
    return result


@cache
def outruns_blas() -> bool:
    """Whether `matmul` beats torch here. torch's BLAS, which is MKL, uses AVX-512 on Intel's processors alone."""
    info = Path("/proc/cpuinfo")
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and info.exists() and "AMD" in info.read_text()


def matmul(left: Tensor, right: Tensor, total: Tensor | None = None) -> Tensor:
    """left @ right, on a CPU and without gradients. It is added to a contiguous `total`, if there is one."""
    if not (left.dtype == torch.float32 and outruns_blas() and left.numel()):
        return left @ right if total is None else total.addmm_(left, right)
    right, blocks = right.contiguous(), left.new_empty(2, BLOCK_FLOATS)
    result = left.new_empty(len(left), right.shape[1]) if total is None else total
    pointers = (tensor.data_ptr() for tensor in (left, right, result, blocks))
    sizes = *result.shape, len(right), *left.stride()
    library(left.dtype).matmul(*pointers, *sizes, total is not None, torch.get_num_threads())
    return result


def project(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`torch.nn.functional.linear`, faster for a few rows on a CPU, and without gradients."""
    rows, (outputs, width) = inputs.shape[0], weight.shape
    is_plain = inputs.is_cpu and weight.is_cpu and inputs.dtype == weight.dtype and inputs.shape[1] == width
    if not is_plain or rows > MAX_ROWS or outputs * width < MIN_WEIGHTS:
        return linear(inputs, weight, bias)
    if serves(weight.dtype):
        result = product(inputs, weight)
    elif weight.dtype == torch.float32:
        result = torch.mm(weight, inputs.contiguous().T).T.contiguous()  # BLAS is faster with the weights on the left.
    else:
        return linear(inputs, weight, bias)
    return (result if bias is None else result.add_(bias)).to(weight.dtype)


def linear_forwards(model: nn.Module) -> dict[nn.Module, Callable[..., Any]]:
    """`forward` methods that use `project`, for the model's large, uncustomised linear layers on a CPU."""

    def forward(layer: nn.Linear, inputs: Tensor) -> Tensor:
        rows = project(inputs.reshape(-1, inputs.shape[-1]), layer.weight, layer.bias)
        return rows.view(*inputs.shape[:-1], layer.out_features)

    plain = (layer for layer in model.modules() if type(layer) is nn.Linear and has_stock_forward(layer))
    large = (layer for layer in plain if layer.weight.is_cpu and layer.weight.numel() >= MIN_WEIGHTS)
    return {layer: partial(forward, layer) for layer in large}
