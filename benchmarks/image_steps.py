"""Steps of Etude and of TRL on pictures that neither has seen, with the same model, processor, rewards and sizes."""

import io
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import PIL.Image
import pyarrow.parquet
import shapes
import torch
from measuring.results import ROOT
from step_speed import peak_gib
from transformers import AutoModelForImageTextToText, AutoProcessor
from workloads import Workload

from etude.models.image_text import freeze_vision

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SHORT_REPLIES = Workload("", new_tokens=8)


@dataclass(frozen=True)
class Side:
    name: str
    """`etude` or `trl`."""
    processor_args: dict
    steps: int
    """Those that are timed, after one to warm up."""
    weights: str = "float32"
    attention: str = "sdpa"
    settings: dict = field(default_factory=dict)


def _row(question: str, image: PIL.Image.Image) -> dict:
    return {"prompt": [{"role": "user", "content": question}], "image": image, "flat": False}


def random_rows(count: int) -> list[dict]:
    pixels = np.random.default_rng(0).integers(0, 256, (count, 100, 400, 3), dtype=np.uint8)
    return [_row("What is this?", PIL.Image.fromarray(each)) for each in pixels]


def random_checkpoint(folder: str, tiny: bool) -> str:
    """A model in the pretrained one's shape, with the tests' tokenizer of bytes."""
    sys.path.append(str(ROOT / "tests"))
    import vision_models

    text = shapes.config_of("SmolLM2-135M").to_dict() | {"tie_word_embeddings": False}
    vision = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12, "num_hidden_layers": 12}
    real = {"text": text, "vision": vision | {"image_size": 512, "patch_size": 16}, "processor": {"image_seq_len": 64}}
    real |= {"pixels": {"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}}}
    real |= {"extra": {"scale_factor": 4, "pad_token_id": 0}}
    return vision_models.save("SmolVLM", Path(folder).absolute(), **{} if tiny else real)


def rows_of(nlvr: Path, count: int) -> list[dict]:
    """The first scenes, each with its own sentence to judge."""
    return [
        _row(f"{row['sentence']} True or false?", PIL.Image.open(io.BytesIO(row["image"]["bytes"])).convert("RGB"))
        for row in pyarrow.parquet.read_table(nlvr).slice(0, count).to_pylist()
    ]


def time_side(side: Side, name: str, rows: list[dict], dtype: str) -> dict:
    """Each clock's seconds for each step after the first, and the peak GiB. Both sides freeze the vision tower."""
    import etude_side

    sizes = SHORT_REPLIES.problems, side.steps + 1
    processor = AutoProcessor.from_pretrained(name, **side.processor_args)
    with tempfile.TemporaryDirectory() as out:
        if side.name == "etude":
            result = etude_side.run(name, processor, SHORT_REPLIES, rows, *sizes, dtype, out, side.settings)
        else:
            import trl_side

            options = {"dtype": getattr(torch, side.weights), "attn_implementation": side.attention}
            freeze_vision(model := AutoModelForImageTextToText.from_pretrained(name, **options))
            result = trl_side.run(model, processor, SHORT_REPLIES, rows, *sizes, dtype, out, side.settings)
    return {clock: seconds[1:] for clock, seconds in result.items()} | {"gib": peak_gib()}
