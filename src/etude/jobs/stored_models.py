"""The settings that load a stored run's weights, for evaluating, exporting and branching."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from etude.config import Settings
from etude.config.section import FROM_PYTHON
from etude.errors import EtudeError
from etude.jobs.inputs import read_inputs
from etude.runs.folder import RunFolder

if TYPE_CHECKING:
    from etude.models.source import ModelSource


def roles_in(settings: Settings) -> Sequence[str]:
    with closing(read_inputs(settings).world) as world:
        return world.spec().roles


def loading_saved(model: Path, settings: Settings, roles: Callable[[], Sequence[str]]) -> Settings:
    """Those that load a model that a run with these `settings` saved."""
    by_role = [str(model / role) for role in roles()] if settings.get("team.policies") == "per-role" else []
    return {"model": str(model), "tokenizer": None, "optim.lora_rank": 0, "team.models": by_role}


def loading_origin(folder: RunFolder, settings: Settings, roles: Callable[[], Sequence[str]]) -> Settings:
    """Those that load a model into which the run's checkpoints fit, and that has the weights which they lack."""
    if (folder.origin / "adapter_config.json").is_file():
        return {"model": str(folder.origin), "tokenizer": None, "team.models": []}
    if not any(str(settings.get(key)).startswith(FROM_PYTHON) for key in ("model", "tokenizer")):
        return {}
    saved = next((model for model in (folder.model, folder.best) if model.is_dir()), None)
    return loading_saved(saved, settings, roles) if saved else {}


def check_bases(folder: RunFolder, sources: Iterable["ModelSource"]) -> None:
    """An adapter is the trained model only on the base that it was trained on."""
    recorded = folder.manifest().get("fingerprints", {}).get("bases")
    for source in sources if recorded else ():
        is_kept = Path(source.home or "").is_relative_to(folder.path)
        if source.will_have_adapter and source.home and not is_kept and source.base_digest() not in recorded:
            raise EtudeError(
                f"The weights of {source.home} have changed since the adapter of {folder.path} was trained on them, so "
                "together they are not the trained model. Put those weights back. `etude export --model` takes a copy."
            )
