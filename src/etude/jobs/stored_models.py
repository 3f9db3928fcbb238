"""Finding a stored run's weights, for evaluating, auditing, exporting and branching."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING

from etude.config import Settings
from etude.config.section import FROM_PYTHON
from etude.errors import EtudeError
from etude.jobs.inputs import read_inputs
from etude.runs import checkpoints
from etude.runs.folder import RunFolder
from etude.runs.stored import Stored

if TYPE_CHECKING:
    from etude.models.source import ModelSource


def roles_in(settings: Settings) -> Sequence[str]:
    with closing(read_inputs(settings).world) as world:
        return world.spec().roles


@dataclass(frozen=True)
class StoredWeights:
    """A run's weights, as a model that it saved, or as a checkpoint to load into the model that it began with."""

    stored: Stored
    saved_model: Path | None
    """The saved model's folder, or None if the weights are in a checkpoint."""

    @classmethod
    def of(cls, stored: Stored, prefer_checkpoint: bool) -> "StoredWeights":
        """Find the weights. A checkpoint holds exactly those that were trained, while a saved model may be merged."""
        return cls(stored, None if prefer_checkpoint and stored.has_checkpoint else stored.saved_model())

    def check_saved(self) -> None:
        run = self.stored.folder
        if not (self.saved_model or checkpoints.steps(run.checkpoints)):
            raise EtudeError(
                f"{run.path} has no weights yet. A run saves them at its first checkpoint, and when it stops."
            )

    def model_settings(
        self, settings: Settings, roles: Callable[[], Sequence[str]], base: str | None = None
    ) -> Settings:
        """The changes to the run's `settings` that load the saved model, or a model that the checkpoint fits.

        `base` names that model, where the run's own name for it no longer serves.
        """
        folder, model = self.stored.folder, self.saved_model
        if base and not model:
            return {"model": base, "tokenizer": None, "team.models": []}
        if not model and (folder.origin / "adapter_config.json").is_file():
            return {"model": str(folder.origin), "tokenizer": None, "team.models": []}
        # No name loads a Python object, so any model that the run saved stands in for it.
        if not model and any(str(settings.get(key)).startswith(FROM_PYTHON) for key in ("model", "tokenizer")):
            model = next(filter(Path.is_dir, (folder.model, folder.best)), None)
        if not model:
            return {}
        by_role = [str(model / role) for role in roles()] if settings.get("team.policies") == "per-role" else []
        return {"model": str(model), "tokenizer": None, "optim.lora_rank": 0, "team.models": by_role}


def keep_dtypes(folder: RunFolder, sources: Iterable["ModelSource"]) -> None:
    """Make the models compute in the types that the run began with."""
    for source, name in zip(sources, cycle(folder.manifest()["dtypes"])):
        source.keep_dtype(name)


def check_bases(folder: RunFolder, sources: Iterable["ModelSource"]) -> None:
    """Refuse a base model whose weights are not those that the run's adapter was trained on."""
    recorded = folder.manifest()["fingerprints"]["bases"]
    for source in sources if recorded else ():
        is_kept = Path(source.home or "").is_relative_to(folder.path)
        if source.will_have_adapter and source.home and not is_kept and source.base_digest() not in recorded:
            raise EtudeError(
                f"The weights of {source.home} have changed since the adapter of {folder.path} was trained on them, so "
                "together they are not the trained model. Put those weights back. `etude export --model` takes a copy."
            )
