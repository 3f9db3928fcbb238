"""Fingerprints of a model's weights, in memory or in its files."""

import json
import os
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import xxhash

from etude.utils.files import checksum

# In the order in which transformers and peft look for them.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
ROW = 1024
ROWS_AT_ONCE = 1 << 14


def weights_digest(named: Iterable[tuple[str, Any]]) -> str:
    """A hash of the tensors' values, whatever their names, order, device or floating type.

    The random half of a new LoRA is left out, since it does nothing until the other half is trained.
    """
    tensors = dict(named)
    is_new = not any(tensor.any() for name, tensor in tensors.items() if "lora_B" in name)
    digests = (_digest(tensor) for name, tensor in tensors.items() if not (is_new and "lora_" in name))
    return xxhash.xxh3_64_hexdigest("".join(sorted(digests)).encode())


def object_digest(model: Any, tokenizer: Any) -> str:
    """A hash of a model's weights, without the rows of added tokens, which start at random in each run of a script."""
    rows, usual = getattr(model.config.get_text_config(), "vocab_size", None), tokenizer.vocab_size
    weights = model.named_parameters()
    return weights_digest((name, w.data[:usual] if w.shape[:1] == (rows,) else w) for name, w in weights)


def _digest(tensor: Any) -> str:
    """A hash of sums of the values' bits. The sums are exact, and are taken on the device, so little is copied."""
    import torch

    total = xxhash.xxh3_64(str(tuple(tensor.shape)).encode())
    for chunk in () if tensor.is_meta else tensor.data.flatten().split(ROW * ROWS_AT_ONCE):
        bits = chunk.float().view(torch.int32) if chunk.is_floating_point() else chunk.long()
        rows = torch.nn.functional.pad(bits, (0, -len(bits) % ROW)).view(-1, ROW)
        total.update(torch.cat([rows.sum(0), rows.sum(1)]).cpu().numpy().tobytes())
    return total.hexdigest()


def files_digest(name: str, candidates: tuple[str, ...] = WEIGHT_FILES) -> str:
    """A hash of the weights in a folder or on the hub. It is empty if there are none, which loading will explain."""
    try:
        return "".join(_file_digest(file, _stamp(file)) for file in _weight_files(name, candidates))
    except (OSError, ValueError, KeyError):
        return ""


def _weight_files(name: str, candidates: tuple[str, ...]) -> Iterator[Path]:
    from transformers.utils import cached_file

    for candidate in candidates:
        if file := cached_file(name, candidate, _raise_exceptions_for_missing_entries=False):
            is_index = candidate.endswith(".json")
            shards = sorted({*json.loads(Path(file).read_bytes())["weight_map"].values()}) if is_index else [candidate]
            yield from (Path(cached_file(name, shard)) for shard in shards)
            return


def _stamp(file: Path) -> tuple[int, ...]:
    status = os.stat(file)
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@lru_cache(maxsize=256)
def _file_digest(file: Path, stamp: tuple[int, ...]) -> str:
    """The file's checksum. `stamp` serves only as the cache's key."""
    return checksum(file)
