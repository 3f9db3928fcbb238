"""The load-balancing loss of a mixture of experts (Fedus et al., 2021), as transformers computes it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from etude.errors import EtudeError
from etude.models.attention import our_attention
from etude.models.hardware import to_device
from etude.models.image_text import decoder_of
from etude.models.packing import Packing


def has_routers(model: Any) -> bool:
    return hasattr(model.config.get_text_config(), "output_router_logits")


def packed_router_loss(model: Any, sequences: Sequence[list[int]], device: torch.device) -> Tensor:
    """The loss of packed sequences. A shared token runs once, and counts once for each sequence that has it."""
    packing = Packing(sequences, device)
    counts = to_device(np.bincount(np.concatenate(packing.paths)), device)
    with our_attention(model.config, model, fuse_norms=True):
        return _loss(
            model, packing.tokens[None], counts[None], position_ids=packing.positions[None], etude_layout=packing
        )


def padded_router_loss(model: Any, tokens_bt: Tensor, lengths: Sequence[int]) -> Tensor:
    is_real = torch.arange(tokens_bt.shape[1]) < torch.tensor(lengths)[:, None]
    return _loss(model, tokens_bt, to_device(is_real, tokens_bt.device, torch.int64))


def _loss(model: Any, tokens_bt: Tensor, counts_bt: Tensor, **inputs: Any) -> Tensor:
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    if not has_routers(model):
        raise EtudeError(f"objective.router_loss is for a mixture of experts, and {type(model).__name__} is not one.")
    output = decoder_of(model)(input_ids=tokens_bt, use_cache=False, output_router_logits=True, **inputs)
    # The loss stays a part of the graph even if no router is trained, or a family's small model has none.
    loss: Tensor = 0 * output[0][0, 0, 0].float()
    if logits := output.router_logits:
        chosen = model.config.get_text_config().num_experts_per_tok
        loss = loss + load_balancing_loss_func(logits, logits[0].shape[-1], chosen, counts_bt)
    return loss
