"""An export's model card. It names the run's inputs, but holds no path, no secret and no row of the data."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from huggingface_hub import ModelCard, ModelCardData

from etude.config import Config
from etude.config.section import FROM_PYTHON
from etude.config.sources import TINY_MODEL
from etude.data.sources import HUB_NAME
from etude.exporting.chat_template import RunPrompt
from etude.exporting.options import ExportOptions
from etude.exporting.scores import Check
from etude.runs.accuracy import accuracy_text, standing
from etude.runs.events import IMITATED
from etude.runs.saved_models import CARD
from etude.types import ACTOR, Row
from etude.utils.secrets import scrubbed

TAG = "etude"
REPOSITORY = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
HEADINGS = ("Model", "Accuracy (95% interval)", "Mean reward", "Loss")
LICENCE_KEYS = ("license", "license_name", "license_link")


@dataclass(frozen=True)
class Written:
    """What the card must know of one model that has been written."""

    is_adapter: bool
    sees_images: bool
    files: Sequence[str] = ()
    """Its GGUF files."""


@dataclass(frozen=True)
class Card:
    title: str
    config: Config
    options: ExportOptions
    prompt: RunPrompt
    step: int
    metrics: list[Row]
    models: Mapping[str, Written]
    """Each policy's model, by the policy's name."""
    check: Check | None
    repository: str | None
    """The name under which it will be on the hub."""

    def write(self, folder: Path) -> None:
        config, (role, first) = self.config, next(iter(self.models.items()))
        bases = [name.removeprefix(FROM_PYTHON) for name in dict.fromkeys(config.team.models or [str(config.model)])]
        licences = [_licence(base) for base in bases]
        train, held_out = _sources(config.data.train), _sources(config.data.eval)
        datasets = [parts["name"] for name in train if (parts := HUB_NAME.fullmatch(name)) and "/" in parts["name"]]
        data = ModelCardData(
            base_model=[base for base in bases if _is_on_hub(base) and "/" in base] or None,
            datasets=[name for name in datasets if _is_on_hub(name)] or None,
            library_name="gguf" if self.options.is_gguf else "peft" if first.is_adapter else "transformers",
            pipeline_tag="image-text-to-text" if first.sees_images else "text-generation",
            tags=[TAG],
            **(licences[0] if all(licence == licences[0] for licence in licences) else {}),
        )
        is_named = role == ACTOR and self.repository and "/" in self.repository
        card = ModelCard.from_template(
            data,
            template_path=str(Path(__file__).with_name("card.md.jinja")),
            card=self,
            title=_code(self.title),
            bases=[(_named(base), _licence_text(licence)) for base, licence in zip(bases, licences, strict=True)],
            facts=self._facts(train, held_out),
            figures=self._figures(),
            first=first,
            roles=[_code(name) for name in self.models if name != ACTOR],
            place=self.repository if is_named else "." if role == ACTOR else f"./{role}",
            folder="" if role == ACTOR else f"{role}/",
        )
        (folder / CARD).write_text(scrubbed(str(card)), encoding="utf-8", errors="replace")

    def _facts(self, train: list[str], held_out: list[str]) -> dict[str, str]:
        config = self.config
        rewards = [*config.reward.use, *(source.reward for source in config.data.train_sources if source.reward)]
        facts = {
            "Training data": train,
            "Warm start's data": _sources(config.warm_start.data),
            "Held-out data": held_out,
            "Environment": _sources(config.environment.use or config.agent.use or config.team.use),
            "Tools": config.tools.use,
            "Rewards": [name for name in dict.fromkeys(rewards) if name != "none"],
        }
        named = {label: ", ".join(map(_named, names)) for label, names in facts.items() if names}
        if held_out and held_out == train and not any(name.startswith(FROM_PYTHON) for name in train):
            named["Held-out data"] += ", which is also the training data's source"
        if config.only_imitates:
            return named | {"Method": "imitation of the data's replies, with no reward"}
        imitated = sum(IMITATED in row for row in self.metrics if row["step"] <= self.step)
        methods = [f"{imitated} steps of imitation of the replies that earn the top reward"] * bool(imitated)
        if sampled := self.step - imitated:
            methods.append(
                f"{sampled} steps of reinforcement learning, with the objective {_named(str(config.objective.use))}"
            )
        return named | ({"Method": ", then ".join(methods)} if methods else {})

    def _figures(self) -> list[list[str]]:
        """The table of the run's evaluations at its start and at this step, and the check's, with no empty column."""
        first = "After the warm start" if self.config.warm_start.data else "Before training"
        rows = [
            _row(f"The run, at step {self.step}" if row["step"] else first, row, "eval_")
            for row in standing(self.metrics)
            if row["step"] in (0, self.step) and "eval_length" in row
        ]
        if self.check:
            count = len(self.check.run.outcomes)
            rows.append(_row(f"The run's weights, on {count} problems", self.check.run.figures))
            rows.append(_row("This export, on the same problems", self.check.export.figures))
        columns = [column for column in zip(HEADINGS, *rows, strict=True) if any(column[1:])]
        return [list(row) for row in zip(*columns, strict=True)]


def is_export(folder: Path) -> bool:
    return TAG in (_card_data(folder / CARD).get("tags") or ())


def _row(label: str, figures: Row, prefix: str = "") -> list[str]:
    accuracy = "" if figures.get(f"{prefix}accuracy") is None else accuracy_text(figures, prefix)
    others = (figures.get(prefix + name) for name in ("reward", "loss"))
    return [label, accuracy, *("" if value is None else f"{value:.3g}" for value in others)]


def _sources(value: Any) -> list[str]:
    return [source.use for source in value] if isinstance(value, list) else [value] * bool(value)


def _is_on_hub(name: str) -> bool:
    """A run stores its paths as absolute ones, so any other name of this form is the hub's."""
    return bool(REPOSITORY.fullmatch(name)) and name not in (TINY_MODEL, "model") and not os.path.exists(name)


def _named(name: str) -> str:
    """A setting's value for the card. Of a path or an address, only the last part is given."""
    if name.startswith(FROM_PYTHON):
        name = name.removeprefix(FROM_PYTHON)
        return "rows given in Python" if name in ("train", "eval", "data") else _named(name)
    parts = HUB_NAME.fullmatch(name)
    return _code(name if parts and _is_on_hub(parts["name"]) else PurePath(name.partition("?")[0]).name)


def _code(text: str) -> str:
    """The text as a span of Markdown code, which it cannot end."""
    return "`" + re.sub(r"[`|\s]+", " ", text).strip() + "`"


def _card_data(place: str | Path) -> Row:
    try:
        return dict(ModelCard.load(place, ignore_metadata_errors=True).data.to_dict())
    except Exception:  # The hub's client raises many kinds, and a model need have no card.
        return {}


def _licence(base: str) -> Row:
    data = _card_data(base if _is_on_hub(base) else Path(base, CARD))
    return {key: data[key] for key in LICENCE_KEYS if data.get(key)}


def _licence_text(licence: Row) -> str:
    name = licence.get("license_name") or licence.get("license")
    return f"whose licence is {_code(str(name))}" if name else "whose licence could not be read from its card"
