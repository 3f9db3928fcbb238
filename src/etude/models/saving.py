"""Saving a model that has an adapter, so that plain transformers or peft loads the very model that was trained.

An adapter's files name its base. That is enough only if the base in memory is still what that name loads.
"""

import copy
import json
import math
import re
from enum import Enum, auto
from pathlib import Path
from typing import Any

import torch
from torch import nn

from etude.errors import EtudeError
from etude.models import adapters, quantization
from etude.models.loading import no_bars

# These initialisations change the base, and peft repeats them exactly as it loads an adapter.
REPEATED_INITS = ("pissa", "olora")
# A config's entries that do not change what the model computes.
BOOKKEEPING = re.compile(
    r"_.*|.*(dtype|_token_id|dropout|pdrop)|use_cache|transformers_version|architectures|quantization_config"
)


class Form(Enum):
    """The form in which a model is saved."""

    PLAIN = auto()
    """What `save_pretrained` writes: a whole model, or an adapter that names its base."""
    OWN_BASE = auto()
    """An adapter that names a copy of its base, as that was in memory."""
    LINKED_BASE = auto()
    """An adapter that names a copy of its base's files."""
    MERGED = auto()
    """A whole model, with the adapter folded in."""


def form_of(model: Any, trust_remote_code: bool, base_is_named: bool = False) -> Form:
    """The form to save a model in. `base_is_named` says that its base was just loaded by name, and is unchanged."""
    is_quantized = bool(getattr(model, "hf_quantizer", None))
    if not hasattr(model, "active_peft_config"):
        # transformers' own `add_adapter` puts peft's layers into a plain model.
        return Form.MERGED if adapters.layers_of(model) and not is_quantized else Form.PLAIN
    if (left_out := _left_out_of_adapter(model)) and is_quantized:
        raise EtudeError(
            f"{left_out}, which an adapter's files do not hold, and a quantised model cannot be saved merged. Train "
            "one adapter named 'default', and list any whole layers in its modules_to_save."
        )
    if left_out:
        return Form.MERGED
    if base_is_named or _loads_by_name(model, trust_remote_code):
        return Form.PLAIN
    return Form.OWN_BASE if is_quantized else Form.MERGED


def _is_adapters(model: Any, name: str) -> bool:
    return not model.peft_config.keys().isdisjoint(name.split("."))


def _left_out_of_adapter(model: Any) -> str | None:
    if list(model.active_adapters) != ["default"]:
        return f"The model's active adapters are {', '.join(model.active_adapters)}"
    saves_biases = getattr(model.active_peft_config, "bias", "none") != "none"
    for name, weight in model.named_parameters():
        if weight.requires_grad and not (_is_adapters(model, name) or (saves_biases and name.endswith("bias"))):
            return f"The model trains {name}"
    for name, layer in model.named_modules():
        if "default" in getattr(layer, "use_rslora", ()):
            rank = layer.r["default"] ** (0.5 if layer.use_rslora["default"] else 1)
            if not math.isclose(layer.scaling["default"], layer.lora_alpha["default"] / rank):
                return f"The adapter of {name} has been rescaled"
    return None


def _base_of(model: Any) -> Any:
    """The model without peft's layers. It shares its weights with `model`, which stays as it is."""
    network = adapters.network_of(model)
    base = copy.deepcopy(network, {id(tensor): tensor for tensor in (*network.parameters(), *network.buffers())})
    return _unwrapped(base)


def _unwrapped(module: Any) -> Any:
    """Strip peft's layers, outer first: its wrapper for trainable tokens finds its original through an inner one."""
    for name in ("original_module", "base_layer"):
        if hasattr(module, name):
            return _unwrapped(getattr(module, name))
    for name, child in list(module.named_children()):
        setattr(module, name, _unwrapped(child))
    return module


def _loads_by_name(model: Any, trust_remote_code: bool) -> bool:
    """Whether the name that the adapter gives its base loads these weights, apart from rounding to their type."""
    from peft import get_peft_model
    from transformers import AutoConfig

    settings, network = model.active_peft_config, model.get_base_model()
    name, init = settings.base_model_name_or_path, getattr(settings, "init_lora_weights", True)
    if not name:
        return False
    options = {"revision": settings.revision, "trust_remote_code": trust_remote_code}
    try:
        stored = AutoConfig.from_pretrained(name, **options)
        if quantization.stored_bytes(stored) != quantization.stored_bytes(network.config):
            return False
        options |= quantization.loading_options(stored, False, torch.float32)
        with no_bars(), torch.random.fork_rng(devices=[]):
            named = type(network).from_pretrained(name, dtype="auto", device_map="cpu", **options)
            same_settings = computation(named.config.to_dict()) == computation(network.config.to_dict())
            named = get_peft_model(named.float(), copy.deepcopy(settings)) if init in REPEATED_INITS else named
    except Exception:  # transformers, peft and the hub's client raise many kinds, and plain code would meet them too.
        return False
    ours, theirs = (_base_of(each).state_dict(keep_vars=True) for each in (model, named))
    frozen = (key for key in ours if not ours[key].requires_grad)  # A trained bias is saved with the adapter.
    return (
        same_settings
        and ours.keys() == theirs.keys()
        and all(torch.equal(ours[key].cpu(), theirs[key].to(ours[key].dtype)) for key in frozen)
    )


def computation(config: Any) -> Any:
    """The entries of a config that decide what the model computes."""
    if not isinstance(config, dict):
        return config
    return {key: computation(value) for key, value in config.items() if not BOOKKEEPING.fullmatch(str(key))}


def merged_copy(model: Any) -> Any:
    """A copy with the adapter merged. It is on the CPU and in fp32, so it takes no GPU memory and is not rounded."""
    copies = {
        id(weight): nn.Parameter(weight.detach().to("cpu", torch.float32, copy=True), requires_grad=False)
        for weight in model.parameters()
    }
    return adapters.merged(copy.deepcopy(model, copies).to("cpu"))


def save_base(model: Any, folder: Path) -> None:
    with no_bars():
        _base_of(model).save_pretrained(folder)


def save_alone(model: Any, partial: Path, folder: Path, trust_remote_code: bool) -> None:
    """Save a model with all that it needs, at a path whose files will be moved to `folder`."""
    form = form_of(model, trust_remote_code)
    with no_bars():
        (merged_copy(model) if form is Form.MERGED else model).save_pretrained(partial)
    if form is Form.OWN_BASE:
        save_base(model, partial / "base")
        name_base(partial, folder / "base")


def name_base(adapter: Path, base: Path, as_trained: bool = True) -> None:
    """Make a saved adapter name a copy of its base. If that is `as_trained`, peft must not change it again."""
    file = adapter / "adapter_config.json"
    config = json.loads(file.read_bytes()) | {"base_model_name_or_path": str(base), "revision": None}
    config |= {"init_lora_weights": True} if as_trained and isinstance(config.get("init_lora_weights"), str) else {}
    file.write_text(json.dumps(config, indent=2), encoding="utf-8")
