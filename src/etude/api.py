"""The calls for Python users. Heavy libraries are imported only once they are needed."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from etude.errors import EtudeError
from etude.utils.notebook import framed, in_cell

if TYPE_CHECKING:
    from etude.serving.chat import Chat

RunPath = str | os.PathLike[str]
"""A run's folder, or the `Result` that `train` returned."""


@dataclass(frozen=True)
class Result:
    """A finished run. It stands for its folder wherever a run is asked for, and a notebook shows it as its report."""

    path: Path
    """The run folder."""
    model: Path
    """The trained model or adapter, for `transformers` or `peft`."""
    metrics: list[dict[str, Any]] = field(repr=False)
    """The rows of metrics.jsonl."""

    def __fspath__(self) -> str:
        return str(self.path)

    def _repr_html_(self) -> str | None:
        report = self.path / "report.html"
        return framed(report.read_text(encoding="utf-8")) if report.is_file() else None


@in_cell()
def train(config: str | Path | None = None, if_changed: Literal["refuse", "new"] = "refuse", **settings: Any) -> Result:
    """Train a model, or resume the run that is in `out`.

    `config` is a TOML file or a recipe's name. Keywords override it, with a dict for each section:
    `rollout={"group": 4}`. `model` and `tokenizer` may be loaded objects, `data` and `eval` a
    `datasets.Dataset` or a list of dicts, and `reward` a function or a list of them. `curriculum`, `allocation`,
    `objective`, `environment` and each of `callbacks` may be a class or an object: see docs/extending.md.

    A run in `out` that had other settings, data or code is never altered. `if_changed="new"` then trains in a numbered
    folder beside it, where the default is an error.
    """
    from etude.jobs.training import train_beside, train_job
    from etude.models.hardware import drop_finished_runs
    from etude.runs.changes import Changed
    from etude.runs.upgrade import settings_in

    if if_changed not in ("refuse", "new"):
        raise EtudeError(f"if_changed is {if_changed!r}, and must be 'refuse' or 'new'.")
    try:
        folder = (train_beside if if_changed == "new" else train_job)(settings_in(config, _flat(settings)))
    except Changed as error:
        error.args = (f'{error} With if_changed="new", each change starts a run in a folder of its own.',)
        raise
    drop_finished_runs()
    return Result(folder.path, folder.model, folder.read_metrics())


def _flat(settings: Mapping[str, Any]) -> dict[str, Any]:
    from etude.config.sources import flatten

    flat = flatten(settings)
    if isinstance(origin := flat.get("start_from"), Result):
        flat["start_from"] = origin.path
    return flat


@in_cell()
def discover(config: str | Path | None = None, **settings: Any) -> dict[str, Any]:
    """Search for a control task's observation and reward, or resume the search that is in `out`.

    The arguments are as for `train`, and `task` may be an `etude.discovery.GymTask` or `JaxTask`. Returns
    what result.json holds, such as `success`, and the folder's `path`.
    """
    from etude.config.sources import flatten
    from etude.discovery.job import discover_job
    from etude.runs.upgrade import settings_in

    changes = {key: os.fspath(value) if isinstance(value, Path) else value for key, value in flatten(settings).items()}
    return discover_job(settings_in(config, changes))


@in_cell()
def evaluate(config: RunPath | None = None, **settings: Any) -> dict[str, Any]:
    """Measure a model on held-out problems, and return what `etude eval` prints.

    `config` may also be a run folder. The keywords are those of `train`.
    """
    from etude.jobs.frozen import evaluate_job

    return evaluate_job(None if config is None else os.fspath(config), _flat(settings))


@in_cell()
def chat(run: RunPath, base_model: str | None = None, **settings: Any) -> "Chat":
    """Load a run, a checkpoint, best/ or an export, and return a function from a text or messages to its reply.

    It uses the run's own prompt, and its `base` is the model that the run began with. The keywords override the run's
    settings, as for `evaluate`.
    """
    from etude.jobs.talking import open_chat

    return open_chat(os.fspath(run), base_model, **settings)


@in_cell()
def export(
    run: RunPath,
    out: str | Path | None = None,
    dtype: str = "float32",
    merge: bool = False,
    model: str | None = None,
    *,
    format: str = "transformers",
    quantize: str | None = None,
    check: bool = True,
    push: str | None = None,
    private: bool = True,
    token: str | None = None,
    **settings: Any,
) -> Path:
    """Write a model that stands alone from a run, a checkpoint or best/, and return its folder.

    The options are those of `etude export`. Other keywords are settings for the check on held-out problems, as for
    `evaluate`: give `eval` and `reward` again if they were Python objects.
    """
    from etude.jobs.exporting import export_job

    return export_job(
        os.fspath(run),
        None if out is None else Path(out),
        dtype,
        merge,
        model,
        format=format,
        quantize=quantize,
        check=check,
        changes=_flat(settings),
        push=push,
        private=private,
        token=token,
    )
