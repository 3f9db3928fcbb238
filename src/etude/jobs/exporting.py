"""`etude export`: any of a run's kept weights, as a model for plain transformers."""

from pathlib import Path
from typing import Any

from etude.config import Settings, load_config
from etude.config.section import FROM_PYTHON
from etude.console import note
from etude.errors import EtudeError, explained
from etude.files import replacing
from etude.runs.stored import LEARNER, Stored
from etude.types import ACTOR

DTYPES = ("float32", "bfloat16", "float16")


def export_job(path: str | Path, out: Path | None, dtype: str, merge: bool, model: str | None = None) -> Path:
    if dtype not in DTYPES:
        raise EtudeError(f"The type '{dtype}' is not one of: {', '.join(DTYPES)}.")
    stored = Stored.at(path)
    settings = stored.folder.settings()
    if "task.use" in settings:
        raise EtudeError(
            f"{stored.folder.path} is a search, which has no language model. Its interface.py is the result."
        )
    with explained():
        states = {} if stored.is_best else stored.states()
        step = states["tally"]["step"] if states else stored.folder.best_record()["step"]
        target = (out or stored.folder.path / f"export-{step:06d}").expanduser().absolute()
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise EtudeError(f"{target} exists, and what it holds would be lost. Choose another --out.")
        target.parent.mkdir(parents=True, exist_ok=True)
        with replacing(target) as partial:
            for number, name in enumerate(_policy_names(stored, states)):
                folder = partial if name == ACTOR else partial / name
                origin = _origin(stored, settings, name, number, model)
                was_object = str(settings.get("model")).startswith(FROM_PYTHON)
                _write(settings | origin, states.get(LEARNER + name), folder, dtype, merge, was_object)
    note(f"The model of step {step} is in {target}.")
    return target


def _policy_names(stored: Stored, states: dict[str, Any]) -> list[str]:
    if states:
        return [part.removeprefix(LEARNER) for part in states if part.startswith(LEARNER)]
    return [path.name for path in sorted(stored.folder.best.iterdir()) if path.is_dir()] or [ACTOR]


def _origin(stored: Stored, settings: Settings, name: str, number: int, model: str | None) -> Settings:
    """The settings that load a policy's architecture and its frozen weights."""
    if model and not stored.is_best:
        return {"model": model, "tokenizer": None}
    named = (
        settings["team.models"][number] if settings.get("team.models") and not stored.is_best else settings.get("model")
    )
    if not (stored.is_best or any(str(value).startswith(FROM_PYTHON) for value in (named, settings.get("tokenizer")))):
        return {"model": named}
    saved = [stored.folder.best] if stored.is_best else [stored.folder.model, stored.folder.best]
    if not (found := next((folder for folder in saved if folder.is_dir()), None)):
        raise EtudeError("This run's model was a Python object, and it has saved none. Name its base with --model.")
    return {"model": str(found if name == ACTOR else found / name), "tokenizer": None, "optim.lora_rank": 0}


def _write(
    settings: Settings, state: dict[str, Any] | None, folder: Path, dtype: str, merge: bool, was_object: bool
) -> None:
    import torch

    from etude.learner.learner import saved_weights
    from etude.models.adapters import merged
    from etude.models.policy import Policy
    from etude.models.source import ModelSource
    from etude.training.state import check_fit

    # Whole and in fp32, so that an adapter is folded in before anything is rounded.
    plain = {"device": "cpu", "optim.dtype": "float32", "optim.quantize": None, "engine.use": "local"}
    config = load_config({key: value for key, value in settings.items() if not key.startswith("engine.")} | plain)
    source = ModelSource(config.model, config.tokenizer, config)
    policy = source.load_dequantized()
    if state:
        # A checkpoint lacks the weights that the caller froze, which the run's saved model has.
        frozen = policy.masters if was_object and not policy.has_adapter else {}
        policy.load(check_fit(frozen | saved_weights(state), policy, "The checkpoint"))
    model = policy.model
    if policy.has_adapter and (merge or not model.active_peft_config.base_model_name_or_path):
        if was_object:
            note(
                f"The adapter's base was a Python object, and is read again from {source.home}. If you changed its "
                "weights after loading it, this model lacks that change: use merge_and_unload() on your own instead."
            )
        model = merged(model)
    elif merge:
        note("This run trained all its weights, so there is no adapter to merge.")
    source.export(Policy(model, getattr(torch, dtype), policy.stop_ids, trainable=False), folder)
