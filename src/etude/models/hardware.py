"""Which device and number type to use, and how large a batch suits them."""

import ctypes
import platform
from typing import Any

import torch

from etude.errors import EtudeError

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # From glibc's malloc.h.


def choose_device(name: str) -> torch.device:
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    device = torch.device(next(kind for kind, here in available.items() if here) if name == "auto" else name)
    if not available[device.type] or (device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count()):
        raise EtudeError(f"device is '{name}', but torch finds no such device here. Try device=auto.")
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)  # CUDA graphs are captured on the current device.
    return device


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    """'auto' is bf16 only where the hardware multiplies it faster."""
    if name == "auto":
        if device.type == "cuda":
            fast = torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            fast = device.type == "cpu" and torch.cpu._is_amx_tile_supported()
        name = "bfloat16" if fast else "float32"
    return torch.bfloat16 if name == "bfloat16" else torch.float32


def batch_tokens(device: torch.device) -> tuple[int, int]:
    """How many tokens the sampler's cache holds, and how many a micro-batch of the update."""
    memory = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0
    if memory > 60 << 30:
        return 131_072, 8192
    return (65_536, 2048) if memory > 20 << 30 else (32_768, 1024)


def to_device(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> torch.Tensor:
    """A tensor of host values. A plain copy would wait for all the work that is queued on the GPU."""
    return torch.as_tensor(values, dtype=dtype).to(device, non_blocking=device.type == "cuda")


def reuse_freed_memory() -> None:
    """By default glibc hands each large tensor's pages back, and faulting them in again is a sixth of an update."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
