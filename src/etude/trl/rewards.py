"""TRL's own reward functions."""

from typing import Any

from etude.trl.forwarding import from_trl


def __getattr__(name: str) -> Any:
    return from_trl("trl.rewards", name)
