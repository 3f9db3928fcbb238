"""The run folder. docs/runs.md describes its format."""

import json
import math
import os
import platform
import shlex
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, Literal

import tomli_w
from filelock import FileLock, Timeout

from etude.config import Config, Settings
from etude.config.sources import TABLE_KEYS, flatten
from etude.errors import EtudeError
from etude.runs import checkpoints, saved_models, upgrade
from etude.runs.best import is_better
from etude.runs.choices import Choices
from etude.types import Row, State
from etude.utils.console import note
from etude.utils.files import link_tree, read_record, replacing, unused_name, write_text
from etude.utils.secrets import redacted, scrubbed

FORMAT = 1
LIBRARIES = ("etude-rl", "torch", "transformers", "peft", "datasets", "math-verify", "jax", "mujoco", "xminigrid")


def _jsonable(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _jsonable(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(inner) for inner in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, int | None) else scrubbed(str(value))


class Log:
    """A JSON Lines file that a checkpoint can wind back, by remembering its size."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def append(self, rows: Sequence[Row]) -> None:
        with self.path.open("a", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
            file.write("".join(json.dumps(_jsonable(row)) + "\n" for row in rows))

    def rows(self) -> Iterator[Row]:
        if self.path.exists():
            with self.path.open(encoding="utf-8") as file:
                for number, line in enumerate(file, 1):
                    try:
                        if line.endswith("\n"):  # A kill may have cut the last line short.
                            yield json.loads(line)
                    except ValueError:
                        raise EtudeError(f"{self.path}, line {number} is damaged.") from None

    def flush(self) -> int:
        with self.path.open("ab") as file:
            os.fsync(file.fileno())
            return file.tell()

    def rewind(self, size: int) -> None:
        with self.path.open("ab") as file:
            file.truncate(min(size, file.tell()))


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.metrics = Log(self.path / "metrics.jsonl")
        self.samples = Log(self.path / "samples.jsonl")
        self.choices = Log(self.path / "choices.jsonl")
        self.transcripts = Log(self.path / "transcripts.jsonl")
        self._logs = self.metrics, self.samples, self.choices, self.transcripts
        self.checkpoints = self.path / "checkpoints"
        self.fallback = self.path / "fallback.safetensors"
        self.model = self.path / "model"
        self.best = self.path / "best"
        self.origin = self.path / "origin"
        """The adapter as the run began, with a copy of its base, where the model's name would not load those."""
        self.held_out = Log(self.path / "held_out.jsonl")
        """The latest evaluation's attempts. It is replaced, and no checkpoint winds it back."""
        self.report = self.path / "report.html"
        self._status = self.path / "status.json"
        self._config = self.path / "config.toml"
        self._manifest = self.path / "manifest.json"

    def manifest(self) -> dict[str, Any]:
        if not self._manifest.is_file():
            nearby = [*self.path.parent.glob("manifest.json"), *self.path.glob("*/seed-*/manifest.json")]
            nearby += self.path.glob("*/manifest.json")
            hint = f" Did you mean {nearby[0].parent}?" if nearby else ""
            if (self.path / "config.json").is_file() or (self.path / "adapter_config.json").is_file():
                hint += f" To evaluate or train this model, use model={self.path}."
            raise EtudeError(f"{self.path} is not a run's folder: it has no manifest.json.{hint}")
        try:
            manifest: dict[str, Any] = json.loads(self._manifest.read_text(encoding="utf-8"))
            newer = manifest["format"] > FORMAT
        except (ValueError, KeyError, TypeError):
            raise EtudeError(f"{self._manifest} is damaged, or is not Etude's.") from None
        if newer:
            raise EtudeError(f"{self.path} has format {manifest['format']}, and this Etude reads {FORMAT}. Upgrade it.")
        return upgrade.upgraded_manifest(manifest)

    def settings(self) -> Settings:
        self.manifest()
        return upgrade.settings_in(self._config)

    def as_begun(self, settings: Settings) -> Settings:
        """What a command's settings mean to the run in this folder, if one has begun."""
        return upgrade.as_begun(self.manifest(), settings) if self.has_begun() else settings

    def has_begun(self) -> bool:
        return self._manifest.exists() and self._has_begun()

    def _has_begun(self) -> bool:
        has_weights = bool(checkpoints.steps(self.checkpoints)) or self.model_step() is not None
        return has_weights or any(row["step"] for row in self.metrics.rows())

    def _has_final_model(self) -> bool:
        step = self.model_step()
        return step is not None and step >= max(checkpoints.steps(self.checkpoints), default=0)

    def read_metrics(self) -> list[Row]:
        return list(self.metrics.rows())

    def read_choices(self, periods: int) -> Choices:
        steps = max((row["step"] for row in self.metrics.rows()), default=0)
        return Choices(self.choices.rows(), steps, periods)

    def check_holds_training(self, config: Config) -> None:
        """Or nothing that a run would write over."""
        _check_storable(config)
        if not self._manifest.exists():
            models = [self.checkpoints, self.fallback, self.model, self.best, self.origin]
            self._check_unclaimed([*(log.path for log in (*self._logs, self.held_out)), self._status, *models])
        elif "task.use" in self.manifest().get("settings", {}):
            raise EtudeError(f"{self.path} holds a search of `etude discover`. Choose another `out`.")

    def ways_on(self, config: Config, weights_fit: bool = True) -> str:
        """The sentences that say how to train on without touching this run."""
        out = shlex.quote(f"out={unused_name(self.path, 2)}")
        start = f"again from the weights of {config.start_from}" if config.start_from else "afresh"
        afresh = f"To start {start}, add `{out}` to the same command."
        if not (weights_fit and (checkpoints.steps(self.checkpoints) or self.model_step() is not None)):
            return afresh
        words = shlex.quote(f"start_from={self.path}") + f" {out}" + " warm_start.data=" * bool(config.warm_start.data)
        return f"{afresh} To go on from its weights, add `{words}`."

    def _check_unclaimed(self, written: list[Path]) -> None:
        if taken := [path.name for path in (self._config, self.metrics.path, *written, self.report) if path.exists()]:
            raise EtudeError(f"{self.path} is not a run, and its {taken[0]} would be lost. Choose another `out`.")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder against other processes."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / ".lock").acquire(timeout=0.2)  # A report may be looking at the lock.
        except Timeout:
            raise EtudeError(f"Another process is working in {self.path}. Stop it, or choose another `out`.") from None
        with lock:
            self.finish_saving()
            yield

    def record(self, config: Config, digests: dict[str, str], more: Row) -> None:
        """Write the settings, and the manifest with those entries of `more` that hold anything."""
        settings = redacted(config.recorded())
        manifest: Row = {"format": FORMAT, "revision": upgrade.REVISION, "versions": _versions()}
        manifest |= {"data": digests, "settings": flatten(settings)}
        self._write_manifest(manifest | {key: _jsonable(value) for key, value in more.items() if value != []})
        write_text(self._config, tomli_w.dumps(settings))

    def _write_manifest(self, manifest: Row) -> None:
        write_text(self._manifest, json.dumps(manifest, indent=2) + "\n")

    def amend_fingerprints(self, kind: str, fingerprints: Row) -> None:
        manifest = self.manifest()
        if manifest["fingerprints"][kind] != fingerprints:
            self._write_manifest(manifest | {"fingerprints": manifest["fingerprints"] | {kind: fingerprints}})

    def accept_weights(self, digest: str) -> None:
        """A model object that the run has trained may be given again, and so may one with its first weights."""
        weights, key = self.manifest()["fingerprints"]["weights"], "the weights of the model"
        self.amend_fingerprints("weights", weights | {key: " ".join(dict.fromkeys([*weights[key].split(), digest]))})

    def set_aside(self) -> None:
        """Give the run in this folder another name, unless it is still going."""
        if self._manifest.exists():
            with self.locked():
                self.path.rename(aside := unused_name(self.path, 1))
            note(f"The earlier run here is now {aside}.")

    def flush(self) -> State:
        return {log.path.name: log.flush() for log in self._logs}

    def rewind(self, sizes: State) -> None:
        for log in self._logs:
            log.rewind(sizes.get(log.path.name, 0))

    def write_status(self, state: Literal["running", "finished", "stopped", "failed"], message: str = "") -> None:
        write_text(self._status, json.dumps({"state": state, "message": scrubbed(message)}))

    def status(self) -> Row:
        """`state` is as last written, or 'killed' if no process holds a running run."""
        status = read_record(self._status) or upgrade.unrecorded_status(self._has_final_model())
        if status["state"] == "running":
            with suppress(Timeout, OSError), FileLock(self.path / ".lock").acquire(blocking=False):
                return status | {"state": "killed"}
        return status

    def write_held_out(self, rows: Sequence[Row]) -> None:
        with replacing(self.held_out.path) as partial:
            Log(partial).append(rows)

    def finish_saving(self) -> None:
        """A kill may have come while a model's files were being replaced."""
        for folder in (self.model, self.best):
            saved_models.finish_saving(folder)

    def best_record(self) -> Row:
        """The `step`, `accuracy` and `reward` of the model in best/, or nothing."""
        return read_record(self.best / saved_models.RECORD)

    def model_step(self) -> int | None:
        return read_record(self.model / saved_models.RECORD).get("step")

    def keep_if_best(self, row: Row, export: Callable[[Path], None]) -> None:
        """`row` holds an evaluation of the weights that `export` writes."""
        before, score = self.best_record(), {"accuracy": row["eval_accuracy"], "reward": row["eval_reward"]}
        if not before or is_better(score, before):
            with saved_models.saving(self.best, {"step": row["step"]} | score) as partial:
                export(partial)

    def write_model(self, step: int, export: Callable[[Path], None]) -> None:
        with saved_models.saving(self.model, {"step": step}) as partial:
            export(partial)

    def go_back_to(self, step: int) -> None:
        """The run is to go on from this step. What it had finished, or saved later, is kept under other names."""
        for later in (number for number in checkpoints.steps(self.checkpoints) if number > step):
            checkpoints.abandon(self.checkpoints, later)
        if (finished := self.model_step() or 0) > step:
            with replacing(aside := unused_name(self.path / f"finished-{finished:06d}")) as partial:
                for model in filter(Path.is_dir, (self.model, self.best)):
                    link_tree(model, partial / model.name)
                for log in filter(Path.exists, (log.path for log in self._logs)):
                    shutil.copyfile(log, partial / log.name)
            saved_models.withdraw(self.model)
            note(f"The run goes on from step {step}. Its models and logs of step {finished} are kept in {aside}.")

    def model_is_current(self) -> bool:
        """Whether model/ is there and whole, can be loaded, and no checkpoint is newer."""
        step, saved = self.model_step(), checkpoints.steps(self.checkpoints)
        if step is None or step < max(saved, default=0) or (saved and self._lost_its_base()):
            return False
        if file := saved_models.damaged_file(self.model):
            if not saved:
                raise EtudeError(f"{file} has changed since it was written, and the run has no checkpoint left.")
            note(f"{file} has changed since it was written, so the last checkpoint's weights are used.")
        return not file

    def _lost_its_base(self) -> bool:
        """An adapter names its base model by a path, which a move leaves behind."""
        configs = (json.loads(file.read_bytes()) for file in self.model.rglob("adapter_config.json"))
        bases = (config.get("base_model_name_or_path") or "" for config in configs)
        return any(os.path.isabs(base) and not os.path.exists(base) for base in bases)


def _check_storable(config: Config) -> None:
    settings = flatten(config.model_dump())
    tables = [(key, settings[key]) for key in TABLE_KEYS]
    tables += [("callbacks", entry) for entry in config.callbacks if isinstance(entry, dict)]
    for name, value in ((f"{key}.{name}", value) for key, table in tables for name, value in table.items()):
        try:
            tomli_w.dumps({name: value})
        except TypeError:
            raise EtudeError(
                f"{name} is {value!r:.80}, which a run cannot store. Leave it out, or use only text, "
                "numbers, true and false, and lists and dicts of them."
            ) from None


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in LIBRARIES:
        try:
            versions[name] = version(name)
        except PackageNotFoundError:
            continue
    return versions
