"""Rotary embeddings whose frequencies depend on the sequence's length: LongRoPE and dynamic NTK.

transformers takes that length from the longest sequence of a pass, and applies it to every position. So a pass may
hold only sequences of one regime: a range of lengths that have the same frequencies.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


class Rotary:
    """The regimes of a model's rotary embedding. Most models have only one."""

    def __init__(self, model: Any) -> None:
        self._model, config = model, model.config.get_text_config()
        given = getattr(config, "rope_parameters", None) or {}
        forms = [form for form in given.values() if isinstance(form, dict)] or [given]  # One for each kind of layer.
        # PhiMoE switches the scale of its angles at the same length, whatever their form.
        switching = [form for form in forms if form.get("rope_type") == "longrope" or "long_mscale" in form]
        name = "original_max_position_embeddings"
        self._switches: set[int] = {form.get(name) or getattr(config, name, sys.maxsize) for form in switching}
        self._is_dynamic = any("dynamic" in form.get("rope_type", "") for form in forms)
        self._dynamic_from: int = config.max_position_embeddings if self._is_dynamic else sys.maxsize
        self.depends_on_length = self._is_dynamic or bool(self._switches)

    def regime(self, length: int) -> int:
        """The number of this length's regime: 0 for short sequences, and higher whenever the frequencies change."""
        return sum(length > switch for switch in self._switches) + max(0, length - self._dynamic_from)

    def longest(self, length: int) -> int:
        """The greatest length in the same regime as `length`."""
        return min([max(length, self._dynamic_from), *(switch for switch in self._switches if switch >= length)])

    def fixed_forwards(self, length: int) -> dict[nn.Module, Callable[..., Any]]:
        """`forward` methods that look up the angles of this length's regime, with no sync to learn a pass's length."""
        if not self.depends_on_length:
            return {}
        size = min(self.longest(length), max(length, self._model.config.get_text_config().max_position_embeddings))
        modules = (module for module in self._model.modules() if type(module).__name__.endswith("RotaryEmbedding"))
        return {module: _tabulated(module.forward, size) for module in modules}

    def reset(self) -> None:
        """Reset dynamic NTK, which keeps the frequencies of the longest sequence until it sees a short one."""
        for module in self._model.modules() if self._is_dynamic else ():
            if hasattr(module, "original_max_seq_len"):
                start = torch.zeros(1, 1, dtype=torch.long, device=self._model.device)
                by_layer = [[kind] for kind in module.rope_type] if isinstance(module.rope_type, dict) else [[]]
                for layer_type in by_layer:
                    module.forward(start.float(), start, *layer_type)


def _tabulated(forward: Callable[..., Any], size: int) -> Callable[..., Any]:
    tables: dict[object, Any] = {}

    def look_up(states: Tensor, position_ids: Tensor, *layer_type: str, **named: str) -> tuple[Tensor, ...]:
        if (key := (*layer_type, *named.values())) not in tables:
            every = torch.arange(size, device=states.device).expand(*position_ids.shape[:-1], size)
            tables[key] = forward(states, every, *layer_type, **named)
        return tuple(part[:, position_ids.flatten(0, -2)[0]] for part in tables[key])

    return look_up
