"""Steps of Etude and of TRL on pictures that neither has seen, with the same model, processor, rewards and sizes."""

import io
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import PIL.Image
import pyarrow.parquet
import torch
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


def rows_of(nlvr: Path, count: int) -> list[dict]:
    """The first scenes, each with its own sentence to judge."""
    return [
        {
            "prompt": [{"role": "user", "content": f"{row['sentence']} True or false?"}],
            "image": PIL.Image.open(io.BytesIO(row["image"]["bytes"])).convert("RGB"),
            "flat": False,
        }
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
