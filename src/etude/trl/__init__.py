"""TRL 1.20's GRPO and RLOO trainers, on Etude. Any other name is TRL's own. docs/moving.md says what differs."""

from importlib import import_module
from typing import Any

from etude.trl.config import GRPOConfig, RLOOConfig
from etude.trl.forwarding import from_trl
from etude.trl.older import get_kbit_device_map
from etude.trl.trainer import GRPOTrainer, RLOOTrainer

__all__ = ["GRPOConfig", "GRPOTrainer", "RLOOConfig", "RLOOTrainer", "get_kbit_device_map"]


def __getattr__(name: str) -> Any:
    if name in ("parsing", "rewards", "script"):  # `from etude.trl import script` asks here first.
        return import_module(f"{__name__}.{name}")
    theirs = from_trl("trl", name)
    return getattr(import_module("etude.trl.parsing"), name) if name in ("ModelConfig", "TrlParser") else theirs
