"""`start_from`: a new run that begins with a stored run's weights."""

from functools import partial
from pathlib import Path

from etude.config import Settings
from etude.config.section import FROM_PYTHON
from etude.config.sources import override
from etude.errors import EtudeError
from etude.jobs.inputs import read_inputs
from etude.jobs.stored_models import StoredWeights, roles_in
from etude.runs.folder import RunFolder
from etude.runs.stored import Stored
from etude.utils.fingerprints.weights import files_digest


def own_folder(settings: Settings) -> RunFolder:
    """The folder that `out` names. The other settings may make sense only beside those of a stored run."""
    return RunFolder(Path(read_inputs({"out": settings.get("out")}).config.out))


def branch_settings(settings: Settings) -> Settings:
    """The settings with what `start_from` adds. A branch that names no model inherits all that it does not set."""
    path = settings.get("start_from")
    if not isinstance(path, str | Path):
        return settings
    own = own_folder(settings)
    names_model = settings.get("model") or settings.get("team.models")
    if own.has_begun() and own.settings().get("start_from"):  # It no longer needs the other run.
        kept = own.settings()
        if not names_model:
            return override(kept, settings)
        if Path(kept["start_from"]).is_relative_to(Path(kept.get("model", "")).parent):
            return settings | {key: kept.get(key) for key in ("model", "tokenizer", "optim.lora_rank", "team.models")}
        return settings
    stored = _stored(path)
    inherited = {key: value for key, value in stored.folder.settings().items() if key != "out"}
    if inherited.get("rollout.distinct"):  # The branch may have longer replies, or other methods.
        del inherited["rollout.distinct"]
    if not names_model:
        # Those weights have had their warm start, so there is another only if it is asked for.
        asked = [key for key, value in settings.items() if key.startswith("warm_start.") and value is not None]
        kept = _with_imitation(inherited, settings) | ({} if asked else {"warm_start.data": None})
        settings = override(kept, settings)
        if asked and settings.get("warm_start.data") is None:
            raise EtudeError(f"{asked[0]} needs demonstrations, and {path} had none. Add warm_start.data=FILE.")
    return settings | _model_settings(stored, inherited, settings)


def _with_imitation(inherited: Settings, given: Settings) -> Settings:
    """What a branch inherits. It imitates again only if it has new rows or still no reward, and names no objective."""
    has_no_reward = inherited.get("reward.use") == ["none"] and "reward.use" not in given
    rows, earlier = given.get("data.train"), inherited.get("data.train")
    is_same_file = isinstance(rows, str | Path) and Path(rows).resolve() == Path(str(earlier)).resolve()
    if ((rows is not None and not is_same_file) or has_no_reward) and "objective.use" not in given:
        return inherited
    others = {key: value for key, value in inherited.items() if not key.startswith("imitation.")}
    return others | {"imitation.use": any(key.startswith("imitation.") for key in given)}


def _model_settings(stored: Stored, inherited: Settings, settings: Settings) -> Settings:
    weights, roles = StoredWeights.of(stored, prefer_checkpoint=True), partial(roles_in, settings)
    if weights.saved_model:
        return weights.model_settings(inherited, roles)
    _check_alpha(stored.folder, inherited, settings)
    model, bases = settings.get("model"), stored.folder.manifest()["fingerprints"]["bases"]
    if not isinstance(model, str | Path):
        return {}
    is_lost = str(model).startswith(FROM_PYTHON) or (bases and files_digest(str(model)) not in bases)
    return weights.model_settings(inherited, roles) if is_lost else {}


def _check_alpha(folder: RunFolder, inherited: Settings, settings: Settings) -> None:
    """Refuse another LoRA alpha, with which the adapter's weights would load and make another model."""
    if (rank := inherited.get("optim.lora_rank")) and settings.get("optim.lora_rank") == rank:
        old, new = (given.get("optim.lora_alpha") or 2 * rank for given in (inherited, settings))
        if old != new:
            raise EtudeError(
                f"The adapter of {folder.path} was trained with optim.lora_alpha={old:g}, and with {new} it would be "
                f"another model. Add optim.lora_alpha={old:g}."
            )


def starting_checkpoint(path: str | None) -> Stored | None:
    """The checkpoint that `start_from` means, or None if `branch_settings` has named a saved model instead."""
    if not path:
        return None
    stored = _stored(path)
    return None if StoredWeights.of(stored, prefer_checkpoint=True).saved_model else stored


def _stored(path: str | Path) -> Stored:
    stored = Stored.at(path)
    if stored.is_best:
        raise EtudeError(f"start_from takes a run or a checkpoint. To start from its best model, set model={path}.")
    return stored
