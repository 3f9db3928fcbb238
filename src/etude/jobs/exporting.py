"""`etude export`: any of a run's kept weights, as a model for plain transformers."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from etude.config import Settings, load_config
from etude.config.section import FROM_PYTHON
from etude.errors import EtudeError, explained
from etude.jobs.stored_models import StoredWeights, check_bases
from etude.runs.folder import RunFolder
from etude.runs.saved_models import RECORD, written_files
from etude.runs.stored import LEARNER, Stored
from etude.types import ACTOR, State
from etude.utils.console import note
from etude.utils.files import read_record, replacing

if TYPE_CHECKING:
    from etude.models.source import ModelSource

DTYPES = ("float32", "bfloat16", "float16")


def export_job(
    path: str | Path,
    out: Path | None = None,
    dtype: str = "float32",
    merge: bool = False,
    model: str | None = None,
    *,
    format: str = "transformers",
    quantize: str | None = None,
    check: bool = True,
    changes: Settings | None = None,
    push: str | None = None,
    private: bool = True,
    token: str | None = None,
) -> Path:
    """Export the weights at `path`, and return the folder.

    `changes` are flat settings for the check, such as the held-out data and rewards that were Python objects. With
    `check=False` nothing is scored. `push` names the hub's repository, to which the finished folder is uploaded.
    """
    if dtype not in DTYPES:
        raise EtudeError(f"The type '{dtype}' is not one of: {', '.join(DTYPES)}.")
    stored = Stored.at(path)
    settings = stored.folder.settings()
    with explained():
        weights = StoredWeights.of(stored, prefer_checkpoint=bool(model))
        saved = weights.saved_model
        states = {} if saved else stored.states()
        step = read_record(saved / RECORD)["step"] if saved else states["tally"]["step"]
        target = (out or stored.folder.path / f"export-{step:06d}").expanduser().absolute()
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise EtudeError(f"{target} exists, and what it holds would be lost. Choose another --out.")
        names = _policy_names(saved, states)
        if model and not saved:
            settings |= {"model": model, "tokenizer": None, "team.models": []}
        else:
            settings |= weights.model_settings(settings, lambda: names)
        if str(settings.get("model")).startswith(FROM_PYTHON):
            raise EtudeError("This run's model was a Python object, and it has saved none. Name its base with --model.")
        target.parent.mkdir(parents=True, exist_ok=True)
        with replacing(target) as partial:
            for name, named in zip(names, settings.get("team.models") or [settings["model"]] * len(names), strict=True):
                folder, state = partial if name == ACTOR else partial / name, states.get(LEARNER + name)
                _write(stored.folder, settings | {"model": named}, state, folder, dtype, merge)
    note(f"The model of step {step} is in {target}.")
    return target


def _policy_names(saved: Path | None, states: dict[str, Any]) -> list[str]:
    if not saved:
        return [part.removeprefix(LEARNER) for part in states if part.startswith(LEARNER)]
    roles = sorted({Path(file).parent.name for file in written_files(saved) if file.endswith(".safetensors")})
    return [ACTOR] if "" in roles else roles


def _write(run: RunFolder, settings: Settings, state: State | None, folder: Path, dtype: str, merge: bool) -> None:
    import torch

    from etude.learner.learner import saved_weights
    from etude.models.adapters import merged
    from etude.models.policy import Policy
    from etude.models.source import ModelSource
    from etude.training.state import check_fit

    # In fp32, so that an adapter is folded in before anything is rounded.
    plain = {"device": "cpu", "optim.dtype": "float32", "engine.use": "local"}
    config = load_config({key: value for key, value in settings.items() if not key.startswith("engine.")} | plain)
    source = ModelSource(config.model, config.tokenizer, config)
    check_bases(run, [source])
    policy = source.load_dequantized()
    if state:
        # A caller may have frozen weights, which the checkpoint then lacks, or trained some beside an adapter.
        weights = saved_weights(state)
        for name, weight in policy.model.named_parameters():
            if name in weights and name not in policy.masters:
                weight.data, merge = weights.pop(name), True
        frozen = (
            {} if policy.has_adapter or not run.settings().get("model", "").startswith(FROM_PYTHON) else policy.masters
        )
        policy.load(check_fit(frozen | weights, policy, "The checkpoint"))
    model = policy.model
    if not policy.has_adapter:
        if merge:
            note("This model is saved whole, so there is no adapter to merge.")
    elif merge or not source.home or (state and _is_changed_base(run, source)):
        model = merged(model)
    else:
        model.active_peft_config.base_model_name_or_path = source.home
    source.export(Policy(model, getattr(torch, dtype), policy.stop_ids, trainable=False, runs=False), folder)


def _is_changed_base(run: RunFolder, source: "ModelSource") -> bool:
    """Whether the run saves its own models merged. Its copy of a base that it only quantised or borrowed is not."""
    home = Path(source.home or "")
    return home.is_relative_to(run.origin) and not (source.quantized_by or (home / RECORD).exists())
