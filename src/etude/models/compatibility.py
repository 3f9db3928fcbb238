"""Decides whether the fast path computes what the model's own forward pass does."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GenericForSequenceClassification

from etude.errors import brief
from etude.models.attention import hidden_states
from etude.models.customisation import has_custom_code
from etude.models.image_text import decoder_of
from etude.models.packing import Packing
from etude.models.recurrence import DELTA_LAYERS

LOCAL_LAYERS = {"full_attention": False, "sliding_attention": True}


class _Watched(Packing):
    windows: list[tuple[int, int | None]]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        self.windows.append((layer, window))
        return super().attend(layer, query, key, value, scale, window)


def disagree(ours: Tensor, theirs: Tensor, dtype: torch.dtype) -> bool:
    """Whether two results differ by more than rounding in `dtype` explains."""
    tolerance = 1e-4 if dtype == torch.float32 else 6e-2
    return not bool((ours.float() - theirs.float()).norm() <= tolerance * theirs.float().norm())


def probe_tokens(model: Any, count: int) -> list[int]:
    """Arbitrary token ids for testing a model, the same at every call."""
    size = min(model.get_input_embeddings().weight.shape[0], 2000)
    return torch.randint(min(3, size - 1), size, (count,), generator=torch.Generator().manual_seed(0)).tolist()


def plain_logits(model: Any, input_ids: Tensor, **images: Tensor) -> Tensor:
    """The model's own forward pass, which defines what is right."""
    mask = torch.ones_like(input_ids)
    logits: Tensor = model(input_ids=input_ids, attention_mask=mask, use_cache=False, **images).logits
    return logits


@torch.no_grad()
def looks_ahead(model: Any) -> bool:
    """Whether the model sees later tokens. Encoders such as BERT load as causal models, but are not."""
    tokens = probe_tokens(model, 14)
    first, second = plain_logits(model, torch.tensor([tokens[:8], tokens[:2] + tokens[8:]], device=model.device))
    return disagree(first[:2], second[:2], model.dtype)


def _layer_kinds(config: Any) -> list[str]:
    return getattr(config, "layer_types", None) or ["sliding_attention"] * getattr(config, "num_hidden_layers", 0)


def _around_decoder(model: Any) -> list[nn.Module]:
    """The modules that the fast path does not call, since it calls the decoder inside them."""
    decoder = decoder_of(model)
    path = next((name.split(".") for name, module in model.named_modules() if module is decoder), [""])
    return [model.get_submodule(".".join(path[:depth])) for depth in range(len(path))]


def plainly_unsupported(model: Any, head: Any = None) -> str | None:
    """Why the fast path does not fit, from the model's structure alone. A classifier gives its own `head`."""
    config, head = model.config.get_text_config(), head or model.get_output_embeddings()
    is_delta = any(type(module).__name__ in DELTA_LAYERS for module in model.modules())
    if unknown := set(_layer_kinds(config)) - {*LOCAL_LAYERS, *["linear_attention"] * is_delta}:
        return f"it has {min(unknown)} layers"
    if type(head) is not nn.Linear or getattr(config, "final_logit_softcapping", None):
        return "its output layer is not a plain linear one"
    if has_custom_code([head, *_around_decoder(model)]):
        return "it has a hook or a changed forward method on its output layer, or around the whole model"
    if any(getattr(config, name, 1) not in (1, None) for name in ("logit_scale", "logits_scaling")):
        return "it scales its logits"
    # Qwen3.5 does not declare it, but takes its attention from the same registry.
    if not (model._supports_attention_backend or is_delta):
        return "its attention cannot be replaced"
    if any(name.endswith(".sinks") for name, _ in model.named_parameters()):
        return "its attention has sinks"
    return None


def why_unsupported(model: Any) -> str | None:
    """Why the fast path does not fit this model, or None if it does."""
    head = model.get_output_embeddings()
    return plainly_unsupported(model) or _why_not_packed(model, head, head, plain_logits)


def can_pack_classifier(model: Any) -> bool:
    """Whether a sequence classifier is a linear layer on a decoder that runs on packed tokens."""
    if type(model).forward is not GenericForSequenceClassification.forward or plainly_unsupported(model, model.score):
        return False
    # A few scores could agree by chance, so every state is compared.
    return not _why_not_packed(model, model.score, nn.Identity(), lambda _, tokens: model.base_model(tokens)[0])


@torch.no_grad()
def _why_not_packed(model: Any, head: Any, read: nn.Module, plain: Callable[[Any, Tensor], Tensor]) -> str | None:
    """Why a packed pass differs from `plain`, or None. `read` turns last hidden states into what `plain` gives."""
    config, tokens = model.config.get_text_config(), probe_tokens(model, 16)
    sequences = [tokens[:8], tokens[:3] + tokens[8:11], tokens[11:]]
    packing = _Watched(sequences, head.weight.device)
    packing.windows = []
    try:
        ours = read(hidden_states(model, packing))
    except NotImplementedError as error:
        return str(error)
    except Exception as error:  # Any failure in an architecture's own code means the same thing.
        return f"it cannot run on packed tokens ({brief(error)})"
    window = getattr(config, "sliding_window", None) or None
    attending = [(layer, kind) for layer, kind in enumerate(_layer_kinds(config)) if kind in LOCAL_LAYERS]
    if packing.windows != [(layer, window if LOCAL_LAYERS[kind] else None) for layer, kind in attending]:
        return "its layers do not attend as its configuration says"
    for sequence, path in zip(sequences, packing.paths, strict=True):
        theirs = plain(model, torch.tensor([sequence], device=ours.device))[0]
        if disagree(ours[path], theirs, head.weight.dtype):
            return "it gives other logits on packed tokens"
    return None
