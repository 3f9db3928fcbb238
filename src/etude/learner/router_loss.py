"""The load-balancing loss of a mixture of experts (Fedus et al., 2021), as transformers computes it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from etude.errors import EtudeError
from etude.models.attention import decoder_arguments, our_attention
from etude.models.hardware import to_device
from etude.models.image_text import decoder_of
from etude.models.packing import Packing


def has_routers(model: Any) -> bool:
    return hasattr(model.config.get_text_config(), "output_router_logits")


def packed_router_loss(model: Any, packing: Packing) -> Tensor:
    """The loss of packed sequences. A shared token runs once, and counts once for each sequence that has it."""
    counts = to_device(np.bincount(np.concatenate(packing.paths)), packing.device)
    with our_attention(model.config, model, fuse_norms=True):
        return _loss(model, counts[None], decoder_arguments(model, packing))


def padded_router_loss(model: Any, inputs: dict[str, Tensor], lengths: Sequence[int]) -> Tensor:
    if len(inputs) > 1:
        raise EtudeError("A model on the general path has no router loss with images. Set objective.router_loss=0.")
    tokens_bt = inputs["input_ids"]
    is_real = torch.arange(tokens_bt.shape[1]) < torch.tensor(lengths)[:, None]
    return _loss(model, to_device(is_real, tokens_bt.device, torch.int64), {"input_ids": tokens_bt, "use_cache": False})


def _loss(model: Any, counts_bt: Tensor, inputs: dict[str, Any]) -> Tensor:
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    if not has_routers(model):
        raise EtudeError(f"objective.router_loss is for a mixture of experts, and {type(model).__name__} is not one.")
    output = decoder_of(model)(**inputs, output_router_logits=True)
    # The loss stays a part of the graph even if no router is trained, or a family's small model has none.
    loss: Tensor = 0 * output[0][0, 0, 0].float()
    if logits := output.router_logits:
        chosen = model.config.get_text_config().num_experts_per_tok
        loss = loss + load_balancing_loss_func(logits, logits[0].shape[-1], chosen, counts_bt)
    return loss
