"""Compiles and calls the kernels in c/. Where that cannot be done, torch does the same work more slowly."""

import ctypes
import os
import shutil
import subprocess
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
import xxhash
from filelock import FileLock
from torch import Tensor
from torch.nn.functional import linear

from etude.files import cache_folder, replacing
from etude.secrets import child_variables

# Past this many rows, or under this many weights, the library's product is as fast.
MAX_ROWS = 128
MIN_WEIGHTS = 1 << 16
LANES, WIDE, SPARE = 8, 16, 24  # As in c/, at its widest.
BLOCK_FLOATS = 256 * 576  # As in c/matmul.h.
# Tuned for AMD, gcc would leave some loops' multiply-adds unfused, and two forms of one sum would round differently.
FLAGS = ["-O2", "-march=native", "-ffp-contract=fast", "--param=avoid-fma-max-bits=0", "-fopenmp", "-shared", "-fPIC"]
SOURCES = Path(__file__).parent / "c"
COMPILERS_VARIABLES = ("CPATH", "C_INCLUDE_PATH", "LIBRARY_PATH", "COMPILER_PATH", "GCC_*", "CCACHE_*", "NIX_*")


def is_wanted() -> bool:
    """Its tiles are sized for AVX2 and AVX-512."""
    return not os.environ.get("ETUDE_NO_KERNEL") and torch.backends.cpu.get_cpu_capability()[:3] == "AVX"


def _compiled(compiler: str) -> Any:
    """The library from the cache folder, where it is kept for each source, compiler and processor."""
    command, variables = [compiler, *FLAGS, "kernels.c"], child_variables(*COMPILERS_VARIABLES)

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
def library() -> Any:
    """The library, compiled for this processor, or None."""
    compiler = shutil.which("gcc")  # It must share torch's OpenMP threads.
    if not (compiler and is_wanted()):
        return None
    try:
        loaded = _compiled(compiler)
    except (OSError, subprocess.SubprocessError):
        return None
    pointer, size = ctypes.c_void_p, ctypes.c_int64
    loaded.product.argtypes = [pointer] * 3 + [size] * 3 + [ctypes.c_int]
    loaded.matmul.argtypes = [pointer] * 4 + [size] * 5 + [ctypes.c_int] * 2
    loaded.forward.argtypes = [pointer, size, pointer, pointer, size, *[pointer] * 6, ctypes.c_int]
    loaded.gate_backward.argtypes = [pointer, pointer, size, pointer, pointer, ctypes.c_int]
    loaded.norm_backward.argtypes = [pointer, pointer, size, size, *[pointer] * 3, ctypes.c_int]
    loaded.attention_backward.argtypes = [*[pointer] * 8, size, pointer, ctypes.c_int]
    return loaded


def product(inputs: Tensor, weight: Tensor) -> Tensor:
    """inputs @ weight.T, in fp32 on a CPU. A row's result is the same to the bit in any batch."""
    inputs, weight, result = inputs.contiguous(), weight.contiguous(), inputs.new_empty(len(inputs), len(weight))
    pointers = inputs.data_ptr(), weight.data_ptr(), result.data_ptr()
    library().product(*pointers, len(inputs), *weight.shape, torch.get_num_threads())
    return result


@cache
def outruns_blas() -> bool:
    """torch's BLAS, which is MKL, uses AVX-512 on Intel's processors alone."""
    info = Path("/proc/cpuinfo")
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and info.exists() and "AMD" in info.read_text()


def matmul(left: Tensor, right: Tensor, total: Tensor | None = None) -> Tensor:
    """left @ right, in fp32 on a CPU and without gradients. It is added to a contiguous `total`, if there is one."""
    if not (outruns_blas() and left.numel()):
        return left @ right if total is None else total.addmm_(left, right)
    right, blocks = right.contiguous(), left.new_empty(2, BLOCK_FLOATS)
    result = left.new_empty(len(left), right.shape[1]) if total is None else total
    pointers = (tensor.data_ptr() for tensor in (left, right, result, blocks))
    library().matmul(*pointers, *result.shape, len(right), *left.stride(), total is not None, torch.get_num_threads())
    return result


def project(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`torch.nn.functional.linear`, faster for a few rows on a CPU, and without gradients."""
    rows, (outputs, width) = inputs.shape[0], weight.shape
    fp32_on_cpu = inputs.is_cpu and weight.is_cpu and inputs.dtype == weight.dtype == torch.float32
    if not fp32_on_cpu or rows > MAX_ROWS or outputs * width < MIN_WEIGHTS:
        return linear(inputs, weight, bias)
    if library() and inputs.shape[1] == width:
        result = product(inputs, weight)
    else:
        result = torch.mm(weight, inputs.contiguous().T).T  # BLAS is faster with the weights on the left.
    return result if bias is None else result.add_(bias)
