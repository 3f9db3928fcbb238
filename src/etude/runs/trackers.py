"""Copies of the metrics for TensorBoard, W&B, MLflow and Trackio. A tracker's fault never stops a run."""

import json
import os
import re
import secrets
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

from etude.config.base import BaseConfig
from etude.config.sources import flatten
from etude.errors import EtudeError, brief
from etude.protocols import Callback
from etude.types import Row
from etude.utils.console import note
from etude.utils.files import write_text
from etude.utils.secrets import redacted, scrubbed

IDS = "trackers.json"


class Connection(Protocol):
    """A run's open record in one tracker."""

    identity: str | None
    """What lets a resumed run continue the same record."""

    def log(self, numbers: dict[str, float], step: int) -> None: ...

    def close(self) -> None: ...


# Not Accelerate's wrappers: those import torch, which a search must not, and join its own process group.
class TensorBoard:
    identity: str | None = None

    def __init__(self, config: BaseConfig, earlier: str | None, step: int) -> None:
        writers = import_module("tensorboard.summary.writer.event_file_writer")
        self._events = import_module("tensorboard.compat.proto.event_pb2")
        self._writer = writers.EventFileWriter(os.path.join(config.out, "tensorboard"))
        # Hides what an earlier process logged past its last checkpoint.
        self._add(step, session_log={"status": "START"})

    def log(self, numbers: dict[str, float], step: int) -> None:
        self._add(step, summary={"value": [{"tag": name, "simple_value": value} for name, value in numbers.items()]})

    def _add(self, step: int, **contents: Any) -> None:
        self._writer.add_event(self._events.Event(wall_time=time.time(), step=step, **contents))
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class Wandb:
    def __init__(self, config: BaseConfig, earlier: str | None, step: int) -> None:
        wandb = import_module("wandb")
        # A run that the caller's script began is logged to, and left open, as transformers does.
        self._is_callers = wandb.run is not None
        self._run = wandb.run or wandb.init(**_described(config), id=earlier, resume="allow", dir=config.out)
        if self._is_callers:
            self._run.config.update(_described(config)["config"], allow_val_change=True)
        # W&B's own step may never go back, as ours does after a kill.
        self._run.define_metric("*", step_metric="step")
        self.identity: str | None = self._run.id

    def log(self, numbers: dict[str, float], step: int) -> None:
        self._run.log(numbers | {"step": step})

    def close(self) -> None:
        if not self._is_callers:
            self._run.finish()


class Trackio:
    def __init__(self, config: BaseConfig, earlier: str | None, step: int) -> None:
        about = _described(config)
        # Trackio resumes the latest run of a name, so no two runs may share one.
        about["name"] = earlier or f"{about['name']}-{secrets.token_hex(3)}"
        self._run = import_module("trackio").init(**about, resume="allow" if earlier else "never")
        self.identity: str | None = self._run.name

    def log(self, numbers: dict[str, float], step: int) -> None:
        self._run.log(numbers, step=step)

    def close(self) -> None:
        self._run.finish()


class Mlflow:
    def __init__(self, config: BaseConfig, earlier: str | None, step: int) -> None:
        mlflow, about = import_module("mlflow"), _described(config)
        self._mlflow, self._is_callers = mlflow, mlflow.active_run() is not None
        if not self._is_callers:  # A run stays in the experiment that it began in.
            began_in = earlier and mlflow.get_run(earlier).info.experiment_id
            mlflow.set_experiment(None if began_in else about["project"], experiment_id=began_in)
        run = mlflow.active_run() or mlflow.start_run(run_id=earlier, run_name=about["name"])
        self.identity: str | None = run.info.run_id
        if not (self._is_callers or earlier):  # MLflow refuses a change to a run's parameters.
            mlflow.log_params(about["config"])

    def log(self, numbers: dict[str, float], step: int) -> None:
        self._mlflow.log_metrics({re.sub(r"[^\w./ -]", "_", name): value for name, value in numbers.items()}, step)

    def close(self) -> None:
        if not self._is_callers:
            self._mlflow.end_run()


KINDS: dict[str, Callable[[BaseConfig, str | None, int], Connection]] = {
    "tensorboard": TensorBoard,
    "wandb": Wandb,
    "mlflow": Mlflow,
    "trackio": Trackio,
}


def _described(config: BaseConfig) -> Row:
    out = Path(config.out)
    name = f"{out.parent.name}/{out.name}" if out.name.startswith("seed-") else out.name
    return {"project": config.tracker.project, "name": name, "config": flatten(redacted(config.recorded()))}


@contextmanager
def _without_secret_arguments() -> Iterator[None]:
    """Hide the secrets in `sys.argv`, which W&B records as it starts."""
    given, sys.argv = sys.argv, list(map(scrubbed, redacted(sys.argv)))
    try:
        yield
    finally:
        sys.argv = given


def check_installed(names: Sequence[str]) -> None:
    for name in names:
        if not find_spec(name):
            raise EtudeError(f"tracker.use has '{name}', which is not installed. Run `pip install {name}`.")


class Trackers(Callback):
    def __init__(self, config: BaseConfig, step: int) -> None:
        """`step` is the first that will be logged."""
        file = Path(config.out, IDS)
        earlier = json.loads(file.read_bytes()) if file.exists() else {}
        self._open: dict[str, Connection] = {}
        for name in config.tracker.use:
            try:
                with _without_secret_arguments():
                    self._open[name] = KINDS[name](config, earlier.get(name), step)
            except Exception as error:  # Each library raises its own kinds.
                self.close()
                raise EtudeError(
                    f"The tracker '{name}' did not start ({brief(error)}). `tracker=` goes without."
                ) from error
        if identities := {name: tracker.identity for name, tracker in self._open.items() if tracker.identity}:
            write_text(file, json.dumps(earlier | identities))

    def on_log(self, metrics: Row) -> None:
        numbers = {name: float(value) for name, value in metrics.items() if isinstance(value, int | float)}
        step = int(numbers.pop("step"))
        for name, tracker in list(self._open.items()):
            with self._forgiven(name):
                tracker.log(numbers, step)

    def close(self) -> None:
        for name, tracker in list(self._open.items()):
            with self._forgiven(name):
                tracker.close()

    @contextmanager
    def _forgiven(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            del self._open[name]
            note(f"The tracker '{name}' failed and is left out from here on ({brief(error)}). metrics.jsonl is whole.")
