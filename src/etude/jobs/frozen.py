"""`etude eval` and `etude audit`: the jobs that load a model and leave it as it is."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from etude.config import Config, Settings, read_settings
from etude.config.section import FROM_PYTHON
from etude.config.sources import override
from etude.cores import sharing_cores
from etude.errors import EtudeError, explained
from etude.jobs.inputs import Inputs, read_inputs
from etude.jobs.preflight import preflight
from etude.runs.folder import RunFolder
from etude.runs.stored import Stored, names_a_checkpoint
from etude.training.evaluation import subset
from etude.types import Problem

if TYPE_CHECKING:
    from etude.training.policies import Policies


def evaluate_job(source_name: str | Path | None, changes: Settings) -> dict[str, Any]:
    with _frozen(source_name, changes, "data.eval") as (policies, held_out, _):
        rows = Stored.at(source_name).folder.read_metrics() if source_name and Path(source_name).is_dir() else []
        return policies.evaluate_alone(subset(held_out, policies.config.eval.problems), rows)


def audit_job(source_name: str | None, changes: Settings, practice: int, batches: int, replays: int) -> dict[str, Any]:
    def check(config: Config) -> None:
        if config.has_environment:
            raise EtudeError(
                "An audit takes questions, with or without tools, so it does not take team.use or environment.use, "
                "or an agent."
            )
        config.allocation.check_budget(config.rollout)
        if config.rollout.problems < 2:
            raise EtudeError("An audit compares the groups of a batch, so rollout.problems must be at least 2.")

    with _frozen(source_name, changes, "data.train", check) as (policies, bank, inputs):
        from etude.jobs.auditing import run_audit

        return run_audit(policies, inputs.source, bank, practice, batches, replays)


@contextmanager
def _frozen(
    source_name: str | Path | None, changes: Settings, key: str, check: Callable[[Config], None] | None = None
) -> Iterator[tuple["Policies", list[Problem], Inputs]]:
    """A run's model at some checkpoint, or a configuration's at step 0, and the problems that `key` names.

    With the training data, the model is ready for gradients.
    """
    gradients = key == "data.train"
    is_stored = source_name and (Path(source_name).is_dir() or names_a_checkpoint(source_name))
    stored = Stored.at(source_name) if source_name and is_stored else None
    folder = stored.folder if stored else None
    settings = folder.settings() if folder else read_settings(source_name)
    other_weights = not changes.keys().isdisjoint(("model", "team.models"))
    runs_weights = folder is not None and not other_weights
    exported = _saved_model(stored, gradients) if stored and runs_weights else None
    if runs_weights and changes.get("team.policies") not in (None, settings.get("team.policies", "shared")):
        raise EtudeError("team.policies is how this run was trained, and cannot change here.")
    if asked := [key for key in changes if key.startswith("engine.")]:
        raise EtudeError(f"{asked[0]} is for training. This command samples in its own process.")
    settings = {key: value for key, value in settings.items() if not key.startswith("engine.")}
    if "model" in changes:
        settings |= {"team.models": []}
    if folder and exported:
        settings |= _exported(folder, exported, read_inputs(override(settings, changes)))
    elif folder and runs_weights and str(settings.get("model")).startswith(FROM_PYTHON) and folder.model.is_dir():
        # The checkpoint's weights go into the model that the run saved.
        settings |= _exported(folder, folder.model, read_inputs(override(settings, changes)))
    inputs = read_inputs(override(settings, changes))
    if check:
        check(inputs.config)
    problems = inputs.required(key)
    origin = Stored.at(inputs.config.start_from) if inputs.config.start_from and not (folder or other_weights) else None
    demonstrations, checks = ([], []) if folder or other_weights or origin else inputs.warm_start_data(None)
    with explained(), preflight(inputs, demonstrations, problems, checks) as cleared, sharing_cores():
        problems, checks = cleared.sets

        from etude.training.state import load_checkpoint_weights

        from_checkpoint = folder is not None and runs_weights and not exported
        trainable = gradients or from_checkpoint or bool(demonstrations or origin)
        with closing(cleared.load(trainable)) as policies:
            if stored and from_checkpoint:
                load_checkpoint_weights(policies, stored)
            elif origin:
                load_checkpoint_weights(policies, origin)
            elif demonstrations:
                policies.warm_up(demonstrations, checks)
            yield policies, problems, inputs


def _saved_model(stored: Stored, gradients: bool) -> Path | None:
    """The folder that holds these weights as a model, if one does and may be used."""
    if stored.is_best:
        return stored.folder.best
    return stored.folder.model if stored.step is None and not gradients and stored.folder.model_is_current() else None


def _exported(folder: RunFolder, model: Path, inputs: Inputs) -> Settings:
    """The settings that load a model that the run saved."""
    settings: Settings = {"model": str(model), "tokenizer": None, "optim.lora_rank": 0}
    if folder.settings().get("team.policies") == "per-role":
        with closing(inputs.world) as world:
            settings["team.models"] = [str(model / role) for role in world.spec().roles]
    return settings
