"""Finding the model that `etude chat` or `etude serve` is given, with its prompt, its sampling and its base."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from etude.config import Settings
from etude.config.section import FROM_PYTHON
from etude.config.sources import MODEL_FILES, TINY_MODEL, override
from etude.envs.question import QUESTION
from etude.envs.world import World
from etude.errors import EtudeError, explained
from etude.jobs.inputs import Inputs, read_inputs
from etude.jobs.preflight import model_sources
from etude.jobs.run_prompt import run_prompt
from etude.jobs.stored_models import StoredWeights, check_bases, keep_dtypes, roles_in
from etude.runs.folder import RunFolder
from etude.runs.stored import Stored, names_a_checkpoint
from etude.types import ACTOR, Messages, Row
from etude.utils.console import note

if TYPE_CHECKING:
    from etude.models.source import ModelSource
    from etude.serving.model import ServedModel

# The limit on a reply, for a model whose generation settings have none.
MAX_TOKENS = 1024


@dataclass(frozen=True)
class FoundModel:
    """A model to talk to, which has been found but not loaded."""

    name: str
    settings: Settings
    """The settings that load and prompt it."""
    base_settings: Settings | None = None
    """The changes to `settings` that load the model that it was trained from, if that is known."""
    opening: Messages = field(default_factory=list)
    """For an export, the messages that its run's prompts began with."""
    has_own_system: bool = False
    """Whether the command sets data.system, which then replaces the run's system prompt."""
    run: RunFolder | None = None
    weights: StoredWeights | None = None

    @cached_property
    def inputs(self) -> Inputs:
        return read_inputs(self.settings)

    def base(self) -> "FoundModel":
        if self.base_settings is None:
            raise EtudeError(
                f"Nothing says which model {self.name} was trained from. Name it with --base-model, or base_model=..."
            )
        return replace(self, settings=self.settings | self.base_settings, weights=None)

    def load(self) -> "ServedModel":
        from etude.rollout.driver import Player
        from etude.serving.model import Defaults, ServedModel
        from etude.training.policies import Policies
        from etude.training.state import load_checkpoint_weights

        config, weights = self.inputs.config, self.weights
        checkpoint = weights.stored if weights and not weights.saved_model else None
        with explained():
            sources, opening = self._sources_and_opening()
            distinct = list(dict.fromkeys(sources.values()))
            if self.run:
                check_bases(self.run, distinct if weights else ())
                keep_dtypes(self.run, distinct)
            world = World(config, None, replace(QUESTION, roles=list(sources)))
            policies = Policies(config, sources, world, trainable=bool(checkpoint))
            if checkpoint:
                load_checkpoint_weights(policies, checkpoint)
        players = {
            self.name if role == ACTOR else role: Player(role, each.source.prompter, each.engine, each.policy.context)
            for role, each in policies.workers.items()
        }
        return ServedModel(players, Defaults(config.eval_sampling, opening, config.data.fetch_images))

    def _sources_and_opening(self) -> tuple[dict[str, "ModelSource"], Messages]:
        """Each policy's model, and the messages that go before a request's."""
        config, sources, opening = self.inputs.config, model_sources(self.inputs), self.opening
        if config.team.policies == "per-role":
            self.inputs.world.close()  # It was opened for its roles.
        if self.run:
            # The prompter adds data.system itself, so only what the rows began with is looked for.
            rows_alone = config.model_copy(update={"data": config.data.model_copy(update={"system": None})})
            prompt = run_prompt(self.run, rows_alone, next(iter(sources.values())).prompter.tokenizer)
            opening = prompt.opening
            if not (prompt.is_plain or config.data.chat):  # Its rows were messages, as a request is.
                config.data.chat = True
                sources = model_sources(self.inputs)
        return sources, [message for message in opening if not (self.has_own_system and message["role"] == "system")]


def find_model(path: str | Path, changes: Settings, base_model: str | None = None) -> FoundModel:
    """The model in a run, a checkpoint, best/, model/, an export or on the hub. `changes` override its settings."""
    if asked := [key for key in changes if key.startswith("engine.")]:
        raise EtudeError(f"{asked[0]} is for training. This command samples in its own process.")
    folder = Path(path).expanduser().resolve()
    with explained():
        if _is_of_a_run(folder):
            found = _in_run(folder, changes)
        elif _is_gguf(folder):
            raise EtudeError(f"{path} is in GGUF, which llama-server and Ollama run. Give its run, or another export.")
        else:
            found = _exported(str(folder) if folder.is_dir() else _hub_name(os.fspath(path)), changes)
    found = replace(found, has_own_system="data.system" in changes)
    if base_model:
        found = replace(found, base_settings=_base_named(base_model, found.settings))
    found.inputs.source("model")  # This checks the settings before torch is imported.
    return found


def _is_of_a_run(path: Path) -> bool:
    """Whether the path is a run or a part of one. A folder that holds no model is taken for one, to be refused so."""
    runs = [path, path.parent] if path.name in ("model", "best") else [path]
    if any((run / "manifest.json").is_file() for run in runs) or names_a_checkpoint(path):
        return True
    return path.is_dir() and not (_holds_model(path) or _is_gguf(path) or any(map(_holds_model, path.iterdir())))


def _holds_model(folder: Path) -> bool:
    return any((folder / name).is_file() for name in MODEL_FILES)


def _is_gguf(path: Path) -> bool:
    return not _holds_model(path) and any(file.is_file() and file.suffix == ".gguf" for file in (path, *path.glob("*")))


def _hub_name(path: str) -> str:
    owner, _, name = path.partition("/")
    if path != TINY_MODEL and not (owner and name and "/" not in name and not os.path.lexists(owner)):
        raise EtudeError(f"There is no folder {path}. Give a run, a checkpoint, an export or a name on the hub.")
    return path


def _in_run(path: Path, changes: Settings) -> FoundModel:
    is_model = path.name == "model" and not (path / "manifest.json").exists()
    stored = Stored.at(path.parent if is_model else path)
    run = stored.folder
    weights = StoredWeights.of(stored, prefer_checkpoint=False)
    if is_model and run.model_step() is not None:  # The run may have gone on since it saved that.
        weights = replace(weights, saved_model=run.model)
    weights.check_saved()
    if not is_model and (better := stored.better_model()):
        note(better)
    trained = {key: value for key, value in run.settings().items() if not key.startswith("engine.")}
    trained["eval.reward"] = None  # No reward is loaded.
    if "model" in changes:
        return FoundModel(run.path.name, override(trained | {"team.models": []}, changes), run=run)
    loading = weights.model_settings(trained, partial(roles_in, override(trained, changes)))
    settings = override(trained | loading, changes)
    return FoundModel(run.path.name, settings, _base_of_run(run, trained, settings), run=run, weights=weights)


def _base_of_run(run: RunFolder, trained: Settings, settings: Settings) -> Settings | None:
    """The changes to `settings` that load the model that the run began with."""
    begun = {key: trained.get(key) for key in ("model", "tokenizer", "team.models", "optim.lora_rank")}
    if (run.origin / "adapter_config.json").is_file():
        return begun | {"model": str(run.origin), "tokenizer": None}
    if not any(str(begun[key]).startswith(FROM_PYTHON) for key in ("model", "tokenizer")):
        return begun
    # A Python object is described by the name that it was loaded from, or else as "model".
    name = str(begun["model"]).removeprefix(FROM_PYTHON)
    return None if name == "model" else _base_named(name, settings)


def _base_named(name: str, settings: Settings) -> Settings:
    """The changes that load this model with the trained one's tokenizer, whose template may hold the run's prompt."""
    trained = (settings.get("team.models") or [settings["model"]])[0]
    return {"model": name, "team.models": [], "optim.quantize": None, "tokenizer": settings.get("tokenizer") or trained}


def _exported(name: str, changes: Settings) -> FoundModel:
    """A model for plain transformers. Its chat template has its prompt, and its generation settings its limits."""
    generation = _json_in(name, "generation_config.json")
    # transformers' `generate` would fail on `stop_strings` without a tokenizer, so an export keeps its own apart.
    own = generation.get("etude") or {}
    settings = {
        "model": name,
        "rollout.max_tokens": generation.get("max_new_tokens") or MAX_TOKENS,
        "rollout.stop": own.get("stop") or generation.get("stop_strings"),
    }
    if generation.get("do_sample"):
        settings |= {f"rollout.{cut}": generation.get(cut) for cut in ("top_p", "top_k", "min_p")}
        settings["eval.temperature"] = generation.get("temperature", 1.0)
    settings = override(settings, changes)
    base = _json_in(name, "adapter_config.json").get("base_model_name_or_path") or _base_on_card(name)
    return FoundModel(
        Path(name).name, settings, _base_named(base, settings) if base else None, own.get("opening") or []
    )


def _file_in(name: str, file: str) -> Path | None:
    """A file of a model's folder or of its repository on the hub. Loading the model explains any failure."""
    if os.path.isdir(name) or name == TINY_MODEL:
        return Path(name, file) if Path(name, file).is_file() else None
    from huggingface_hub import hf_hub_download

    with suppress(Exception):  # The hub's client raises many kinds.
        return Path(hf_hub_download(name, file))
    return None


def _json_in(name: str, file: str) -> Row:
    path = _file_in(name, file)
    try:
        return dict(json.loads(path.read_bytes())) if path else {}
    except (ValueError, TypeError):
        raise EtudeError(f"{path} is damaged.") from None


def _base_on_card(name: str) -> str | None:
    """The base model that a model card names."""
    from huggingface_hub import metadata_load

    with suppress(Exception):  # A card is free text, and its parser raises many kinds.
        card = _file_in(name, "README.md")
        base = ((card and metadata_load(card)) or {}).get("base_model")
        return str(base[0] if isinstance(base, list) else base) if base else None
    return None
