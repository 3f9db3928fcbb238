"""What a trainer uploads: an export of its model, which stands alone and names nothing on the user's machine.

It is made from weights that are already saved. `etude export` would load them all again, in the middle of training.
"""

import copy
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard

from etude.config import Config, load_config
from etude.exporting.card import Card, Written
from etude.exporting.chat_template import RunPrompt, standalone_template
from etude.exporting.generation import generation_config
from etude.exporting.options import ExportOptions
from etude.jobs.run_prompt import run_prompt
from etude.models.image_text import is_image_text
from etude.models.loading import no_bars, stop_ids
from etude.models.processor import ImageProcessor
from etude.models.prompts import Prompter
from etude.models.saving import merged_copy
from etude.runs.folder import RunFolder
from etude.runs.saved_models import CARD, LOADED
from etude.trl.steps import StepPlan
from etude.trl.translation import own_settings, sampling_settings
from etude.types import ACTOR, Row
from etude.utils.console import note
from etude.utils.files import read_record, write_text

ADAPTER, BASE = "adapter_config.json", "base_model_name_or_path"


@dataclass(frozen=True)
class Training:
    """A call of `train`, from which an export takes its prompt and its figures."""

    folder: RunFolder
    rows: Any
    plan: StepPlan
    tokenizer: Any

    @cached_property
    def config(self) -> Config:
        return load_config(self.folder.settings())

    @cached_property
    def prompt(self) -> RunPrompt:
        return run_prompt(self.folder, self.config, self.tokenizer, {"data.train": self.rows})

    def metrics(self) -> list[Row]:
        """The run's metrics, with their steps counted as TRL counts them."""
        plan, rows = self.plan, self.folder.read_metrics()
        return [row | {"step": min(plan.updates, row["step"] * plan.updates_a_batch)} for row in rows]


@dataclass(frozen=True)
class Exporter:
    model: Any
    processing_class: Any
    tokenizer: Any
    args: Any
    training: Training | None

    @cached_property
    def _config(self) -> Config:
        if self.training:
            return self.training.config
        sampling = {key: value for key, value in sampling_settings(self.args).items() if not key.startswith("reward.")}
        return load_config(sampling | {"model": self.model.config.name_or_path or None, "reward.use": "none"})

    @property
    def _prompt(self) -> RunPrompt:
        return self.training.prompt if self.training else RunPrompt(arguments=self._config.data.chat_args)

    def save_processing_class(self, folder: Path) -> None:
        config, given = self.model.config, self.processing_class
        if is_image_text(config):
            source = given if hasattr(given, "image_processor") else config.name_or_path
            args, trust = own_settings(self.args).get("data.processor_args") or {}, self.args.trust_remote_code
            ImageProcessor(config.name_or_path, source, config, self.tokenizer, args, trust).save(folder)
        self.tokenizer.save_pretrained(folder)

    def write_card(
        self, folder: Path, step: int, repository: str, title: str | None, dataset: str | None, tags: Collection[str]
    ) -> None:
        """Write README.md. `title`, `dataset` and `tags` are the script's own additions."""
        dtype = str(self.model.dtype).removeprefix("torch.")
        options = ExportOptions(dtype="float32" if self.training else dtype)
        written = {ACTOR: Written(self._stays_adapter, is_image_text(self.model.config))}
        metrics, title = self.training.metrics() if self.training else [], title or repository.rpartition("/")[2]
        folder.mkdir(parents=True, exist_ok=True)
        Card(title, self._config, options, self._prompt, step, metrics, written, None, repository).write(folder)
        card = ModelCard.load(folder / CARD)
        card.data.tags = sorted({*card.data.tags, *tags})
        if dataset and not os.path.exists(dataset):
            card.data.datasets = dataset
        write_text(folder / CARD, str(card))

    @property
    def _stays_adapter(self) -> bool:
        """Whether an adapter goes up alone. One whose base is not on the hub is merged, unless that is quantised."""
        base = getattr(getattr(self.model, "active_peft_config", None), BASE, None)
        is_quantized = bool(getattr(self.model, "hf_quantizer", None))
        return hasattr(self.model, "active_peft_config") and (is_quantized or bool(base and not os.path.exists(base)))

    def stage(self, saved: Path, add_card: Callable[[Path], object]) -> Path:
        """Make an export of the model in `saved`, in a new folder that the caller must delete."""
        folder = Path(tempfile.mkdtemp(prefix=".upload-", dir=self.args.output_dir))
        try:
            self._write_weights(saved, folder)
            self.save_processing_class(folder)
            tokenizer = copy.copy(self.tokenizer)
            tokenizer.chat_template = standalone_template(tokenizer, self._prompt)
            tokenizer.save_pretrained(folder)
            stops = stop_ids(self.model, Prompter(self.tokenizer, chat=self._config.data.chat).turn_ends)
            sampling = self._config.eval_sampling
            generation_config(sampling, stops, tokenizer, self._prompt.opening).save_pretrained(folder)
            add_card(folder)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        return folder

    def _write_weights(self, saved: Path, folder: Path) -> None:
        adapter = read_record(saved / ADAPTER)
        if adapter and not self._stays_adapter:
            with no_bars():
                merged_copy(self.model).save_pretrained(folder)
            return
        # A model with code of its own is saved with that code.
        own_code = getattr(self.model.config, "auto_map", {}).values()
        modules = {f"{name.rpartition('--')[2].rpartition('.')[0]}.py" for name in own_code if isinstance(name, str)}
        for file in saved.iterdir():
            if LOADED.fullmatch(file.name) or file.name in modules:
                _link(file, folder / file.name)
        if os.path.exists(base := adapter.get(BASE) or ""):
            note(f"The uploaded adapter needs the quantised model in {base}, which is not uploaded.")
            write_text(folder / ADAPTER, json.dumps(adapter | {BASE: Path(base).resolve().name}, indent=2))


def _link(file: Path, target: Path) -> None:
    """A hard link outlasts its checkpoint, which training may delete during the upload."""
    try:
        os.link(file, target)
    except OSError:
        shutil.copyfile(file, target)
