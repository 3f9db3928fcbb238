"""What a run takes on the disk, and of the host's memory while it saves."""

import math
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from etude.config import Config
from etude.errors import EtudeError
from etude.models.hardware import host_memory
from etude.models.memory import GIB, Workload, adam_bytes
from etude.models.source import ModelSource
from etude.runs import checkpoints
from etude.runs.folder import RunFolder
from etude.utils.console import note

Workloads = Sequence[tuple[ModelSource, Any, Workload]]

# Settings that save room, with what each does to a `Storage`. Those that give up least come first.
SAVINGS: list[tuple[str, str, dict[str, Any]]] = [
    ("checkpoint.keep", "2", {"keep": 2}),
    ("checkpoint.keep", "1", {"keep": 1}),
    ("checkpoint.model", "false", {"checkpoints_have_models": False}),
    ("checkpoint.best", "false", {"has_best": False}),
    ("safeguards.recover", "false", {"has_fallbacks": False}),
]


@dataclass(frozen=True)
class Storage:
    """Sizes in bytes, and the settings that say how many of each a run holds."""

    checkpoint: int
    weights: int
    model: int
    saves: int
    keep: int
    has_best: bool
    has_fallbacks: bool
    checkpoints_have_models: bool

    @property
    def peak(self) -> int:
        """The most bytes held at once. An old checkpoint or best model goes only once the new one is whole."""
        each = self.checkpoint + self.model * self.checkpoints_have_models
        passing = max(each * (self.saves > self.keep), self.model)
        fallbacks = 2 * self.weights * self.has_fallbacks
        return min(self.saves, self.keep) * each + passing + self.model * self.has_best + fallbacks


def storage_of(config: Config, workloads: Workloads, evaluates: bool) -> Storage:
    checkpoint = weights = model = 0
    for source, _, workload in workloads:
        trained = workload.weights.trained * workload.policies
        reference = trained * workload.has_reference * (4 if workload.shards > 1 else workload.itemsize)
        checkpoint += 4 * trained * (1 + workload.averages) + adam_bytes(workload) + reference
        weights += 4 * trained
        model += 4 * (trained if source.will_have_adapter else workload.weights.total * workload.policies)
    settings = config.checkpoint
    saves = math.ceil(config.steps / (settings.every or math.inf)) or 1
    has_best = settings.best and evaluates
    return Storage(
        checkpoint, weights, model, saves, settings.keep, has_best, config.safeguards.recover, settings.model
    )


def host_copy(storage: Storage, workloads: Workloads) -> int:
    """The host memory that saving takes. One process on a CPU, or DDP there, takes none."""
    return storage.checkpoint * any(workload.is_gpu or workload.shards > 1 for *_, workload in workloads)


def check_storage(config: Config, workloads: Workloads, folder: RunFolder, evaluates: bool, afresh: bool) -> None:
    """Refuse a run that could not save. One that may end early, or whose callbacks may delete, is only warned."""
    storage = storage_of(config, workloads, evaluates)
    if not afresh:  # A run that was stopped or is extended has checkpoints beside those that it has yet to save.
        storage = replace(storage, saves=storage.saves + len(checkpoints.steps(folder.checkpoints)))
    if (copy := host_copy(storage, workloads)) > host_memory():
        raise EtudeError(
            f"Saving a checkpoint takes {copy / GIB:.1f} GiB of the host's memory, and this machine has "
            f"{host_memory() / GIB:.1f} GiB. Train fewer weights with optim.lora_rank, or set optim.use=adamw_8bit."
        )
    if storage.peak <= (room := _room(folder, afresh)):
        return
    message = (
        f"This run needs up to {storage.peak / GIB:.2f} GiB in {folder.path}, of which a checkpoint is "
        f"{storage.checkpoint / GIB:.2f}, and there is room for {room / GIB:.2f}. {_advice(storage, room)}"
    )
    if not (config.callbacks or config.token_limit) or replace(storage, keep=1).peak > room:
        raise EtudeError(message)
    note(f"{message} The run goes on, since it may need less.")


def _room(folder: RunFolder, afresh: bool) -> float:
    """The disk's free bytes, and those of the files that the run will replace. Starting afresh keeps them."""
    usage = shutil.disk_usage(next(path for path in (folder.path, *folder.path.parents) if path.exists()))
    places: list[Path] = [*folder.checkpoints.glob("step-*"), *folder.checkpoints.glob(".*"), folder.model, folder.best]
    files = [*folder.path.glob("fallback*.safetensors"), *(f for place in places for f in place.rglob("*.safetensors"))]
    held = {status.st_ino: status.st_size for status in map(Path.stat, [] if afresh else files)}
    return usage.free + sum(held.values()) if usage.total else math.inf  # Some network disks report no size.


def _advice(storage: Storage, room: float) -> str:
    made: dict[str, str] = {}
    for key, value, change in SAVINGS:
        if (smaller := replace(storage, **change)).peak < storage.peak:
            storage, made[key] = smaller, f"{key}={value}"
        if storage.peak <= room:
            settings = " and ".join(made.values())
            return f"Make room, choose another `out`, or set {settings}, which takes {storage.peak / GIB:.2f}."
    return "Make room, choose another `out`, or train fewer weights with optim.lora_rank."
