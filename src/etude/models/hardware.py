"""Which device and number type to use, and how much memory there is."""

import ctypes
import gc
import math
import os
import platform
import sys
from functools import cache
from pathlib import Path
from typing import Any

import psutil
import torch

from etude.errors import EtudeError

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4  # From glibc's malloc.h.
ACCELERATE_DTYPES = {"bf16": "bfloat16", "fp16": "float16"}
# A narrower model spends little of a step on products, which are all that a CPU's bf16 instructions speed up.
LEAST_BF16_WIDTH = 512
CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def choose_device(name: str) -> torch.device:
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    device = torch.device(next(kind for kind, here in available.items() if here) if name == "auto" else name)
    if not available[device.type] or (device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count()):
        raise EtudeError(f"device is '{name}', but torch finds no such device here. Try device=auto.")
    if device.type == "cuda":
        device = torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
        torch.cuda.set_device(device)  # CUDA graphs are captured on the current device.
        # cuDNN's attention takes 45 ms on an H100 to prepare for a new length, and `generate` has one for each token.
        torch.backends.cuda.enable_cudnn_sdp(False)
    return device


def choose_dtype(name: str, device: torch.device, fp16_is_safe: bool = False, width: int = 0) -> torch.dtype:
    """The dtype of this name. 'auto' has 16 bits only where the hardware multiplies a model of this width faster."""
    if name == "auto" and (asked := ACCELERATE_DTYPES.get(os.environ.get("ACCELERATE_MIXED_PRECISION", ""))):
        name = asked if asked == "bfloat16" or fp16_is_safe else "float32"
    if name == "auto" and device.type == "cuda":
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        name = "bfloat16" if has_bf16 else "float16" if fp16_is_safe else "float32"
    elif name == "auto":
        gains = torch.cpu._is_amx_tile_supported() or (
            width >= LEAST_BF16_WIDTH and torch.cpu._is_avx512_bf16_supported()
        )
        name = "bfloat16" if device.type == "cpu" and gains else "float32"
    dtype: torch.dtype = getattr(torch, name)
    return dtype


@cache
def has_flash(device: torch.device, dtype: torch.dtype) -> bool:
    return (
        device.type == "cuda"
        and dtype.itemsize == 2
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(device) >= (8, 0)
    )


def capacity(device: torch.device) -> int:
    """The bytes that this process may use: what others have left of a GPU, or of the machine."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
        return min(free + torch.cuda.memory_reserved(device), allowed)
    free = min(int(psutil.virtual_memory().available + psutil.Process().memory_info().rss), host_memory())
    if device.type == "mps":  # It shares the machine's memory, and may have only part of it.
        return min(free, torch.mps.recommended_max_memory())
    return free


def unused_memory(device: torch.device) -> float:
    """The bytes of a GPU that large tensors may still take. The gaps in the blocks that torch holds are too small."""
    empty_cache(device)
    return capacity(device) - torch.cuda.memory_reserved(device) if device.type == "cuda" else math.inf


def empty_cache(device: torch.device) -> None:
    """Give the device back the blocks that torch keeps for reuse."""
    if device.type != "cpu":
        getattr(torch, device.type).empty_cache()


def drop_finished_runs() -> None:
    """Free earlier runs' GPU memory. They are held in cycles, and a full GPU does not start Python's collector."""
    if torch.cuda.is_available() or torch.backends.mps.is_available():
        gc.collect()
        empty_cache(torch.device("cuda" if torch.cuda.is_available() else "mps"))


def host_memory() -> int:
    """All the bytes of the machine, or of its container, or that the process's own limits leave it."""
    limit = CONTAINER_LIMIT.read_text().strip() if CONTAINER_LIMIT.is_file() else ""
    return int(min(psutil.virtual_memory().total, int(limit) if limit.isdigit() else math.inf, _within_ulimit()))


def _within_ulimit() -> float:
    """The bytes that `ulimit -v` and `-d` leave. They also count what is mapped and not resident, such as libraries."""
    if sys.platform != "linux":  # Other systems do not enforce them.
        return math.inf
    process = psutil.Process()
    held = process.memory_info()
    limits = (process.rlimit(psutil.RLIMIT_AS)[0], held.vms), (process.rlimit(psutil.RLIMIT_DATA)[0], held.data)
    rooms = (limit - max(0, mapped - held.rss) for limit, mapped in limits if limit != psutil.RLIM_INFINITY)
    return min(rooms, default=math.inf)


def to_device(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Copy host values to a device without a sync. A plain copy would wait for all that is queued on the GPU."""
    tensor = torch.as_tensor(values, dtype=dtype)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def keep_freed_memory(keep: bool) -> None:
    """Set whether glibc keeps freed memory. That saves a sixth of an update in page faults, but the heap fragments."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0 if keep else 1 << 16)
        libc.mallopt(M_MMAP_THRESHOLD, 1 << 18)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1 if keep else 1 << 24)
