"""The policy and its tokenizer or processor, loaded as `model_init_kwargs` asks."""

from contextlib import suppress
from typing import Any

import torch
from transformers import AutoConfig, AutoProcessor, AutoTokenizer

from etude.errors import EtudeError, brief
from etude.models import loading
from etude.models.image_text import is_image_text, model_class
from etude.models.quantization import loading_options
from etude.trl.config import OnlineConfig

HUB_OPTIONS = ("revision", "token", "cache_dir", "subfolder", "local_files_only", "trust_remote_code")
# Etude places the model itself, and brings its own cache and kernels.
UNUSED_OPTIONS = ("device_map", "max_memory", "low_cpu_mem_usage", "use_cache", "use_kernels")
# Any other implementation of attention needs a package or a GPU, and computes the same as these.
BUILT_IN_ATTENTION = ("eager", "sdpa")


def init_options(args: OnlineConfig) -> dict[str, Any]:
    """The arguments of `from_pretrained`, without those that only choose a device or a kernel."""
    given = {"trust_remote_code": args.trust_remote_code} | (args.model_init_kwargs or {})
    given["dtype"] = given.pop("torch_dtype", None) or given.get("dtype")
    if given.get("attn_implementation") not in BUILT_IN_ATTENTION:
        given.pop("attn_implementation", None)
    return {key: value for key, value in given.items() if value is not None and key not in UNUSED_OPTIONS}


def pretrained(kind: Any, name: str, options: dict[str, Any]) -> Any:
    try:
        return kind.from_pretrained(name, **options)
    except (OSError, ValueError) as error:
        raise EtudeError(f"Cannot load '{name}' ({brief(error)})") from error


def _on_hub(options: dict[str, Any]) -> dict[str, Any]:
    return {key: options[key] for key in HUB_OPTIONS if key in options}


def load_tokenizer(name: str, options: dict[str, Any]) -> Any:
    return pretrained(AutoTokenizer, name, _on_hub(options))


def load_processing_class(config: Any, options: dict[str, Any]) -> Any:
    """An image-text model's processor, as TRL loads it, and any other model's tokenizer."""
    if is_image_text(config):
        # Some processors need torchvision, for video. Given a tokenizer, Etude loads only the part for images.
        with suppress(ImportError, OSError, TypeError, ValueError):
            processor = AutoProcessor.from_pretrained(config.name_or_path, **_on_hub(options))
            if hasattr(processor, "tokenizer"):
                return processor
    return load_tokenizer(config.name_or_path, options)


def load_policy(name: str, options: dict[str, Any], device: torch.device, stays_small: bool) -> Any:
    """Load the model straight onto the device. `stays_small` says that it will be frozen and used in 16 bits."""
    stored = pretrained(AutoConfig, name, _on_hub(options))
    options = loading_options(stored, False, torch.float32) | options
    dtype, trust = options.pop("dtype", "float32"), options.pop("trust_remote_code", False)
    if stays_small and dtype in ("float32", torch.float32):
        dtype = "auto"  # The files' own type loses nothing.
    return loading.load_model(model_class(stored), name, dtype, device, trust, **options)


def stop_at(model: Any, tokens: Any) -> None:
    """Add a stop token, or a list of them, to those that the model declares."""
    declared = model.generation_config.eos_token_id
    listed = ([ids] if isinstance(ids, int) else ids or [] for ids in (declared, tokens))
    model.generation_config.eos_token_id = list(dict.fromkeys(token for ids in listed for token in ids))
