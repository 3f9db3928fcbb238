"""What Python users call. Heavy libraries are imported only once they are needed."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Result:
    path: Path
    """The run folder."""
    model: Path
    """The trained model or adapter, for `transformers` or `peft`."""
    metrics: list[dict[str, Any]] = field(repr=False)
    """The rows of metrics.jsonl."""


def train(config: str | Path | None = None, **settings: Any) -> Result:
    """Train a model, or resume the run that is in `out`.

    `config` is a TOML file or a recipe's name. Keywords override it, with a dict for each section:
    `rollout={"group": 4}`. `model` and `tokenizer` may be loaded objects, `data` and `eval` a
    `datasets.Dataset` or a list of dicts, and `reward` a function or a list of them. `curriculum`, `allocation`,
    `objective`, `environment` and each of `callbacks` may be a class or an object: see docs/extending.md.
    """
    from etude.config.sources import flatten
    from etude.jobs.training import train_job
    from etude.models.hardware import drop_finished_runs
    from etude.runs.upgrade import settings_in

    folder = train_job(settings_in(config, flatten(settings)))
    drop_finished_runs()
    return Result(folder.path, folder.model, folder.read_metrics())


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


def evaluate(config: str | Path | None = None, **settings: Any) -> dict[str, Any]:
    """Measure a model on held-out problems, and return what `etude eval` prints.

    `config` may also be a run folder. The keywords are those of `train`.
    """
    from etude.config.sources import flatten
    from etude.jobs.frozen import evaluate_job

    return evaluate_job(config, flatten(settings))


def export(
    run: str | Path,
    out: str | Path | None = None,
    dtype: str = "float32",
    merge: bool = False,
    model: str | None = None,
) -> Path:
    """Write a model for plain transformers from a run's folder, a checkpoint or best/, in a chosen type."""
    from etude.jobs.exporting import export_job

    return export_job(run, None if out is None else Path(out), dtype, merge, model)
