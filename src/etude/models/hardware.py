"""Which device and number type to use, and how large a batch suits them."""

import torch

from etude.errors import EtudeError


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
