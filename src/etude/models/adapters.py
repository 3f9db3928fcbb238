"""LoRA: adding an adapter, loading one, and folding it in."""

import json
import os
import re
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.utils import find_adapter_config_file

from etude.errors import EtudeError, brief, suggestion
from etude.models.loading import unreachable

EMBEDDINGS = re.compile(
    r"\.(embed_tokens|embed_in|wte|word_embeddings|lm_head)(\.token_adapter)?(\.base_layer)?\.weight$"
)


def adapter_config(name: str) -> dict[str, Any]:
    """The adapter_config.json of a peft adapter, or an empty mapping if `name` is not one."""
    try:
        file = find_adapter_config_file(name)
        config: dict[str, Any] = json.loads(Path(file).read_bytes()) if file else {}
        return config and config | {"base_model_name_or_path": _moved(str(config["base_model_name_or_path"]), name)}
    except Exception as error:
        raise unreachable("model", name, error) from error


def _moved(base: str, adapter: str) -> str:
    """Where an adapter's base is now. A copy of the base that a run keeps moves with that run."""
    _, is_kept, inner = base.rpartition(f"{os.sep}origin{os.sep}")
    near = (run / "origin" / inner for run in Path(adapter).absolute().parents[:2] if is_kept)
    return str(next(filter(Path.is_dir, near), base))


def fits_whole_checkpoint(name: str) -> bool:
    """Whether an image-text model's adapter was made on all of it, and not on its language model alone."""
    from peft import load_peft_weights

    try:
        return not any(key.startswith("base_model.model.model.layers.") for key in load_peft_weights(name, "cpu"))
    except Exception as error:
        raise EtudeError(f"Cannot load the adapter '{name}' ({brief(error)})") from error


def load_adapter(model: Any, name: str) -> Any:
    from peft import PeftModel, load_peft_weights

    try:
        # An adapter that was trained with added tokens holds embeddings of the new size.
        embeddings = (weight for key, weight in load_peft_weights(name, "cpu").items() if EMBEDDINGS.search(key))
        rows = next(map(len, embeddings), None)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)  # PiSSA's fast form changes the base at random, and must do so alike on resuming.
            if rows not in (None, len(model.get_input_embeddings().weight)):
                model.resize_token_embeddings(rows, mean_resizing=False)
            return PeftModel.from_pretrained(model, name, is_trainable=True)
    except Exception as error:
        raise EtudeError(f"Cannot load the adapter '{name}' ({brief(error)})") from error


def check_targets(model: Any, targets: list[str]) -> None:
    names = [name for name, _ in model.named_modules()]
    for target in targets:
        if not any(f".{name}".endswith(f".{target}") for name in names):
            near = suggestion(target, {name.rpartition(".")[2] for name in names})
            raise EtudeError(f"optim.lora_targets has '{target}', but the model has no such layer.{near}")


def add_lora(
    model: Any, rank: int, alpha: float | None, targets: list[str], seed: int, excluded: str | None = None
) -> Any:
    from peft import LoraConfig, get_peft_model

    check_targets(model, targets)
    settings = LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=alpha or 2 * rank,
        target_modules=targets or "all-linear",
        exclude_modules=excluded,
    )
    torch.manual_seed(seed)
    try:
        return get_peft_model(model, settings)
    except ValueError as error:
        raise EtudeError(f"LoRA does not fit this model; check optim.lora_targets ({brief(error)})") from error


def network_of(model: Any) -> Any:
    """The `transformers` model inside peft's wrapper, if there is one. It keeps the adapter's layers."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def layers_of(model: Any) -> dict[str, Any]:
    """peft's layers in a model, by name."""
    modules = model.named_modules()
    return {name: layer for name, layer in modules if hasattr(layer, "base_layer") or hasattr(layer, "original_module")}


def merged(model: Any) -> Any:
    """The base model with the adapter folded in. A weight that two layers share is parted if either is adapted."""
    network = network_of(model)
    embeddings, head = network.get_input_embeddings(), network.get_output_embeddings()
    if any(hasattr(layer, "base_layer") for layer in (embeddings, head)) and head.weight is embeddings.weight:
        getattr(head, "base_layer", head).weight = nn.Parameter(head.weight.detach().clone(), requires_grad=False)
    if network is not model:
        network = model.merge_and_unload()
    for name, layer in reversed(layers_of(network).items()):
        if hasattr(layer, "original_module"):
            network.set_submodule(name, layer.unload_and_optionally_merge_module(True, False, None))
        else:
            layer.merge()
            network.set_submodule(name, layer.get_base_layer())
    network._hf_peft_config_loaded = False
    if not torch.equal(network.get_input_embeddings().weight, network.get_output_embeddings().weight):
        network.config.tie_word_embeddings = network.config.get_text_config().tie_word_embeddings = False
    return network


def largest_rank(model: Any) -> int:
    """The adapter's largest rank. peft gives fused experts a multiple of the rank that was asked for."""
    config = model.active_peft_config
    return int(max([getattr(config, "r", 0), *(getattr(config, "rank_pattern", None) or {}).values()]))


def adapts_experts(model: Any) -> bool:
    """Whether the adapter has factors for all experts stacked in one tensor, which vLLM calls the 3D format."""
    return bool(getattr(getattr(model, "active_peft_config", None), "target_parameters", None))
