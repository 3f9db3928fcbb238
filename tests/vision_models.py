"""Tiny random image-text checkpoints, with their real processors and templates, and what plain transformers gives.

The templates are those that the installed TRL has.
"""

import importlib.util
import json
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import PIL.Image
import torch
import transformers
from chat_models import byte_tokenizer
from families import GEMMA_4, HYBRID, MROPE, PATCHES, QWEN_VISION, SPECIAL, TEXT, VISION, WINDOWS
from transformers import AutoConfig, AutoModelForImageTextToText

LLAMA = TEXT | {"model_type": "llama"}
TILES = [f"<row_{row}_col_{column}>" for row in range(1, 5) for column in range(1, 5)]
QWEN_TOKENS = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
QWEN_TOKENS |= {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"}
QWEN_PIXELS = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 1600}}
QWEN_3 = QWEN_VISION | {"patch_size": 4, "num_position_embeddings": 16}
SQUARE = {"size": {"height": 16, "width": 16}}


@dataclass(frozen=True)
class Family:
    kind: str
    template: str
    path: str
    text: dict
    vision: dict
    tokens: dict
    """The tokenizer's named tokens."""
    image_processor: str
    pixels: dict
    processor: dict = field(default_factory=dict)
    extra: dict = field(default_factory=dict)


FAMILIES = {
    "SmolVLM": Family(
        *("idefics3", "smolvlm", "fused", LLAMA, PATCHES | {"patch_size": 4}, {"image_token": "<image>"}),
        *("Idefics3ImageProcessorPil", {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}),
        processor={"image_seq_len": 4},
        extra={"scale_factor": 2, "pad_token_id": 0},
    ),
    "LLaVA": Family(
        *("llava", "llava_next", "fused", LLAMA, PATCHES | {"num_hidden_layers": 2}, {"image_token": "<image>"}),
        *("CLIPImageProcessorPil", {"size": {"shortest_edge": 16}, "crop_size": 16}),
        processor={"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1},
    ),
    "Qwen2.5-VL": Family(
        *("qwen2_5_vl", "qwen2_5_vl", "packed", TEXT | MROPE),
        QWEN_VISION | {"patch_size": 4, "window_size": 16, "fullatt_block_indexes": [0]},
        *(QWEN_TOKENS, "Qwen2VLImageProcessorPil", QWEN_PIXELS),
    ),
    "Qwen3-VL": Family(
        *("qwen3_vl", "qwen3_vl", "packed", TEXT | MROPE, QWEN_3 | {"depth": 2, "deepstack_visual_indexes": [0, 1]}),
        *(QWEN_TOKENS, "Qwen2VLImageProcessorPil", QWEN_PIXELS),
    ),
    "Qwen3.5": Family(
        *("qwen3_5", "qwen3_5_nothink", "packed", HYBRID | MROPE, QWEN_3),
        *(QWEN_TOKENS, "Qwen2VLImageProcessorPil", QWEN_PIXELS),
    ),
    "Gemma 3": Family(
        *("gemma3", "gemma3", "packed", TEXT | WINDOWS, PATCHES | {"patch_size": 4}),
        {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
        *("Gemma3ImageProcessorPil", SQUARE),
        processor={"image_seq_length": 16},
        extra={"mm_tokens_per_image": 16},
    ),
    "Gemma 4": Family(
        *("gemma4", "gemma4", "general", GEMMA_4),
        VISION | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 64, "patch_size": 2},
        {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
        | {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"},
        *("Gemma4ImageProcessorPil", {"patch_size": 2, "max_soft_tokens": 70}),
    ),
}


def picture(seed, size=(24, 16)):
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8))


def _tokenizer(family):
    folder = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
    template = (folder / f"{family.template}.jinja").read_text(encoding="utf-8")
    tokenizer = byte_tokenizer("")
    tokenizer.chat_template, tokenizer.pad_token = template, tokenizer.eos_token
    special = {*SPECIAL.findall(template), *family.tokens.values()}
    if family.kind == "idefics3":
        special |= {"<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *TILES}
    tokenizer.add_tokens(sorted(special), special_tokens=True)
    tokenizer._set_model_specific_special_tokens(family.tokens)
    return tokenizer


def save(name, folder, seed=0, **changes):
    """Write a family's checkpoint, and return its folder. `changes` replace fields of its `Family`."""
    family = replace(FAMILIES[name], **changes)
    tokenizer = _tokenizer(family)
    ids = {f"{key}_id": tokenizer.convert_tokens_to_ids(token) for key, token in family.tokens.items()}
    shapes = {"text_config": dict(family.text), "vision_config": dict(family.vision)}
    config = AutoConfig.for_model(family.kind, **shapes | family.extra | ids)
    torch.manual_seed(seed)
    model = AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():  # Some projectors start at zero, which would make all pictures alike.
        for weight in model.parameters():
            weight.add_(0.1 * torch.randn_like(weight))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    getattr(transformers, family.image_processor)(**family.pixels).save_pretrained(folder)
    kind = transformers.PROCESSOR_MAPPING[type(config)]
    Path(folder, "processor_config.json").write_text(json.dumps(family.processor | {"processor_class": kind.__name__}))
    return str(folder)


def load(folder):
    return AutoModelForImageTextToText.from_pretrained(folder).eval()


def load_processor(folder):
    """The checkpoint's processor. Its part for video needs torchvision, so a family that has one gets None for it."""
    kind = transformers.PROCESSOR_MAPPING[type(AutoConfig.from_pretrained(folder))]
    if set(kind.get_attributes()) == {"image_processor", "tokenizer"}:
        return transformers.AutoProcessor.from_pretrained(folder)

    class WithoutVideo(kind):
        def check_argument_for_proper_class(self, name, argument):
            pass

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    parts = {"image_processor": transformers.AutoImageProcessor.from_pretrained(folder), "tokenizer": tokenizer}
    return WithoutVideo(**dict.fromkeys(kind.get_attributes()) | parts, chat_template=tokenizer.chat_template)


def plain_inputs(processor, messages):
    """A prompt as the processor alone prepares it. The messages' image parts hold PIL images."""
    text = processor.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    images = [part["image"] for message in messages for part in message["content"] if part["type"] == "image"]
    return dict(processor(text=[text], images=[images] if images else None, return_tensors="pt"))


def plain_logprobs(model, inputs, reply):
    """The reply's log-probabilities after this prompt, from the model's own forward pass on that sequence alone."""
    added, length = torch.tensor([reply]), inputs["input_ids"].shape[1]
    tails = {"input_ids": added, "attention_mask": added * 0 + 1}
    tails |= dict.fromkeys(("token_type_ids", "mm_token_type_ids"), added * 0)
    whole = {name: torch.cat([value, tails[name]], 1) if name in tails else value for name, value in inputs.items()}
    logits = model(**whole, use_cache=False).logits[0, length - 1 : -1]
    return logits.float().log_softmax(-1).gather(1, added.T)[:, 0]
