"""The files of weights that a damaged run goes back to. Where it can be, one is a hard link to a checkpoint's."""

import os
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from etude.runs.checkpoints import write_tensors
from etude.runs.stored import LEARNER
from etude.utils.files import replacing

Weights = dict[str, Tensor]
"""Tensors by policy and name, as in 'actor/lm_head.weight'."""


def stored_step(file: Path) -> int | None:
    try:
        with safe_open(file, "pt") as stored:
            return int((stored.metadata() or {})["step"])
    except (FileNotFoundError, SafetensorError, KeyError):
        return None


def write(file: Path, step: int, weights: Weights) -> None:
    with replacing(file) as partial:
        write_tensors(partial, weights, step, file)


def link(file: Path, step: int, tensors: Path) -> None:
    """Take the weights from a checkpoint's file. They are copied only where the disk has no hard links."""
    if stored_step(tensors) == step:
        with suppress(OSError), replacing(file) as partial:
            return os.link(tensors, partial)
    write(file, step, read(tensors))


def shrink(file: Path) -> None:
    """If the checkpoint that it was linked to is gone, keep only the weights, which are a third of it."""
    if (step := stored_step(file)) is not None and file.stat().st_nlink == 1 and _checkpoint_keys(file):
        write(file, step, read(file))


def read(file: Path) -> Weights:
    names = _checkpoint_keys(file)
    with safe_open(file, "pt") as stored:
        keys = names or stored.keys()
        return {names.get(key, key): stored.get_tensor(key) for key in keys}


def _checkpoint_keys(file: Path) -> dict[str, str]:
    """The name of each weight by its key, if this is a checkpoint's file."""
    with safe_open(file, "pt") as stored:
        keys = stored.keys()
    parts = {key: key.removeprefix(LEARNER).split("/", 2) for key in keys if key.startswith(LEARNER)}
    return {key: f"{policy}/{rest[1]}" for key, (policy, *rest) in parts.items() if rest[0] == "weight"}
