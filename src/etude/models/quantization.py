"""Checkpoints that are stored in few bits, and the 4-bit form that `optim.quantize` makes."""

from importlib.util import find_spec
from typing import Any

import torch
from transformers import BitsAndBytesConfig
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

from etude.errors import EtudeError

# These methods' kernels have no backward pass, and transformers can restore their weights as they load.
DEQUANTIZED = ("fp8", "mxfp4", "compressed-tensors")
WHOLE_CHECKPOINT = (
    "Name the checkpoint that it was made from; optim.quantize=nf4 with optim.lora_rank=16 makes that small."
)


def _stored(config: Any) -> dict[str, Any]:
    """A checkpoint's `quantization_config`, which is empty if it has none."""
    found = (getattr(owner, "quantization_config", None) for owner in (config, config.get_text_config()))
    stored: Any = next(filter(None, found), {})
    return stored if isinstance(stored, dict) else dict(stored.to_dict())


def stored_method(config: Any) -> str | None:
    if not (stored := _stored(config)):
        return None
    method = "bitsandbytes" if stored.get("load_in_4bit") or stored.get("load_in_8bit") else stored.get("quant_method")
    return str(getattr(method, "value", method))


def stored_bytes(config: Any) -> float | None:
    """The bytes for each weight of a linear layer, or None unless they stay quantised in memory."""
    if stored_method(config) in (None, *DEQUANTIZED):
        return None
    stored = _stored(config)
    return 1.03 * (8 if stored.get("load_in_8bit") else stored.get("bits") or 4) / 8


def check_method(name: str, config: Any, quantize: bool) -> None:
    method = stored_method(config)
    if method not in (None, "bitsandbytes", *AUTO_QUANTIZER_MAPPING):
        raise EtudeError(f"'{name}' is quantised with {method}, which transformers cannot read. {WHOLE_CHECKPOINT}")
    if quantize and method not in (None, "bitsandbytes"):
        raise EtudeError(
            f"'{name}' is already quantised, with {method}. Drop optim.quantize, or name the checkpoint that it was "
            "made from."
        )


def loading_options(config: Any, quantize: bool, dtype: torch.dtype) -> dict[str, Any]:
    """The arguments of `from_pretrained` that give weights which a gradient can pass through."""
    if stored_method(config) in DEQUANTIZED:
        config = type(config).from_dict(config.to_dict())
        _stored(config)["dequantize"] = True
        return {"config": config}
    return {"quantization_config": four_bit(dtype)} if quantize and not stored_method(config) else {}


def check_loaded(name: str, model: Any, trainable: bool) -> None:
    """Refuse quantised weights that cannot be used. FP8 ones would be cast without their scales, and be wrong."""
    has_fp8 = any(weight.is_floating_point() and weight.element_size() == 1 for weight in model.parameters())
    quantizer = getattr(model, "hf_quantizer", None)
    if has_fp8 or (trainable and quantizer and not quantizer.is_trainable):
        method = stored_method(model.config) or "fp8"
        advice = "Give its name in place of the loaded model." if method in DEQUANTIZED else WHOLE_CHECKPOINT
        raise EtudeError(f"'{name}' holds {method} weights, which Etude cannot use as they are. {advice}")


def keep_differentiable(model: Any) -> None:
    """Stop bitsandbytes from repacking its weights for an AVX-512 kernel that silently passes no gradient."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False


def four_bit(dtype: torch.dtype) -> Any:
    if not find_spec("bitsandbytes"):
        raise EtudeError("optim.quantize needs bitsandbytes. Run `pip install 'etude-rl[qlora]'`.")
    return BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )
