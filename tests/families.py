"""A tiny random checkpoint of each current family, with its real chat template, as the installed TRL has it."""

import importlib.util
import re
from dataclasses import dataclass, field
from pathlib import Path

import torch
from chat_models import byte_tokenizer
from tiny_models import DEVICE
from transformers import AutoConfig

from etude.models.image_text import model_class

TEXT = {
    "vocab_size": 320,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 4096,
    "initializer_range": 0.1,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
HYBRID = TEXT | {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32}
HYBRID |= {"linear_key_head_dim": 8, "linear_value_head_dim": 4, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
GEMMA_4 = TEXT | WINDOWS | {"num_hidden_layers": 4, "layer_types": WINDOWS["layer_types"] * 2, "global_head_dim": 16}
GEMMA_4 |= {"vocab_size_per_layer_input": 320, "hidden_size_per_layer_input": 8, "num_kv_shared_layers": 2}
GEMMA_4 |= {"final_logit_softcapping": 30.0, "pad_token_id": 0}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
PATCHES = VISION | {"image_size": 16, "patch_size": 8}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
SPECIAL = re.compile(r'<\|[a-z_"]+\|>|<\|[a-z_]+>|<[a-z_]+\|>|<(?:start|end)_of_turn>|\[/?[A-Z_]{4,}\]')


@dataclass(frozen=True)
class Family:
    kind: str
    template: str
    path: str
    calls: str
    """A call of add(a=1, b="2"), as such a model writes it, with its stop token. Unless `native`, in Etude's tags."""
    native: bool = True
    shape: dict = field(default_factory=lambda: TEXT)
    vision: dict | None = None
    extra: dict = field(default_factory=dict)


TAGS = '<tool_call>\n{"name": "add", "arguments": {"a": 1, "b": "2"}}\n</tool_call>'
XML_ARGUMENTS = "<parameter=a>\n1\n</parameter>\n<parameter=b>\n2\n</parameter>"
XML = f"<tool_call>\n<function=add>\n{XML_ARGUMENTS}\n</function>\n</tool_call>"
FAMILIES = {
    "Llama 3": Family("llama", "llama3_1", "fused", '{"name": "add", "parameters": {"a": 1, "b": "2"}}<|eot_id|>'),
    "Qwen2.5": Family("qwen2", "qwen2_5", "fused", f"{TAGS}<|im_end|>"),
    "Qwen3": Family("qwen3", "qwen3", "fused", f"<think>\nhm\n</think>\n\n{TAGS}<|im_end|>"),
    "Qwen3 MoE": Family("qwen3_moe", "qwen3", "packed", f"{TAGS}<|im_end|>", shape=TEXT | EXPERTS),
    "Qwen3-VL": Family("qwen3_vl", "qwen3_vl", "packed", f"{TAGS}<|im_end|>", True, TEXT | MROPE, QWEN_VISION),
    "Qwen3.5": Family(
        "qwen3_5", "qwen3_5_think", "packed", f"hm\n</think>\n\n{XML}<|im_end|>", True, HYBRID, QWEN_VISION
    ),
    "Qwen3.5 MoE": Family(
        "qwen3_5_moe",
        "qwen3_5_nothink",
        "packed",
        f"{XML}<|im_end|>",
        shape=HYBRID | EXPERTS | {"shared_expert_intermediate_size": 16},
        vision=QWEN_VISION,
    ),
    "Gemma 3": Family(
        "gemma3", "gemma3", "packed", f"{TAGS}<end_of_turn>", False, TEXT | WINDOWS, PATCHES, {"mm_tokens_per_image": 4}
    ),
    "Gemma 4": Family(
        "gemma4",
        "gemma4",
        "general",
        '<|channel>thought\nhm<channel|><|tool_call>call:add{a:1,b:<|"|>2<|"|>}<tool_call|><|tool_response>',
        shape=GEMMA_4,
        vision=VISION | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16},
    ),
    "Mistral 3": Family(
        "mistral3",
        "mistral_medium_3_5",
        "packed",
        '[THINK]hm[/THINK][TOOL_CALLS]add[ARGS]{"a": 1, "b": "2"}</s>',
        shape=TEXT | {"model_type": "ministral3"},
        vision=PATCHES | {"model_type": "pixtral", "head_dim": 8},
    ),
    "Phi-4": Family("phi3", "phi4_mini", "packed", f"{TAGS}<|end|>", native=False),
    "gpt-oss": Family(
        "gpt_oss",
        "gptoss",
        "general",
        "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>commentary to=functions.add "
        '<|constrain|>json<|message|>{"a": 1, "b": "2"}<|call|>',
        shape=TEXT | WINDOWS | {"num_local_experts": 4, "num_experts_per_tok": 2},
    ),
}


def tokenizer_of(family):
    """Bytes, and the template's own special tokens. As in a base model, its end of text does not end a turn."""
    folder = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
    template = (folder / f"{family.template}.jinja").read_text(encoding="utf-8")
    tokenizer = byte_tokenizer("")
    tokenizer.chat_template = template
    tokenizer.add_tokens(sorted(set(SPECIAL.findall(template + family.calls))), special_tokens=True)
    return tokenizer


def save(family, folder):
    settings = {"text_config": family.shape, "vision_config": family.vision} if family.vision else family.shape
    config = AutoConfig.for_model(family.kind, **settings | family.extra)
    torch.manual_seed(0)
    model_class(config).from_config(config).save_pretrained(folder)
    tokenizer_of(family).save_pretrained(folder)
    if family.vision:
        Path(folder, "preprocessor_config.json").write_text("{}")
    return str(folder)


def load(folder):
    return model_class(AutoConfig.from_pretrained(folder)).from_pretrained(folder).to(DEVICE)
