"""The run folder. docs/runs.md describes its format."""

import json
import math
import os
import platform
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, Literal

import tomli_w
from filelock import FileLock, Timeout

from etude.config import Config, Settings, judge, load_config, read_settings
from etude.config.data_sources import SOURCE_KEYS
from etude.config.engine import Engine
from etude.config.sources import PATH_KEYS, TABLE_KEYS, flatten
from etude.console import note
from etude.errors import EtudeError
from etude.files import checksum, replacing, write_text
from etude.runs import checkpoints
from etude.runs.best import is_better
from etude.runs.choices import Choices
from etude.secrets import redacted, scrubbed
from etude.types import Row, State

FORMAT = 1
LIBRARIES = ("etude-rl", "torch", "transformers", "peft", "datasets", "math-verify", "jax", "mujoco", "xminigrid")
# Where a run ends, how often it is judged and saved, and limits of the machine.
MAY_CHANGE = {
    "steps",
    "optim.updates",
    "token_limit",
    "out",
    "callbacks",
    "eval.every",
    "reward.timeout",
    "reward.check",
    "reward.retries",
    "data.ignore",
    "rollout.batch_tokens",
    "optim.micro_batch_tokens",
    "optim.gradient_checkpointing",
    "optim.memory_gib",
    "optim.parallel",
    *(f"engine.{key}" for key in Engine.model_fields),
    *(f"judge.{key}" for key in judge.MAY_CHANGE),
    "eval.at_start",
    "checkpoint.best",
    "checkpoint.every",
    "checkpoint.keep",
    "tracker.use",
    "tracker.project",
    "tools.timeout",
    "tools.variables",
    "environment.max_failures",
    "agent.max_failures",
    "agent.calls",
    "sandbox.seconds",
    "sandbox.memory_mb",
    "sandbox.allow_unisolated",
}
# What a run did that was stored before these settings existed. It keeps these values unless told otherwise.
PLAIN = {
    "curriculum.use": "uniform",
    "curriculum.prior": 0.0,
    "allocation.use": "full",
    "allocation.length_power": 1.0,
    "safeguards.explore": False,
    "safeguards.recover": False,
    "data.placeholders": [],
    "data.context": [],
    "data.decimal": ".",
    "optim.freeze_vision": False,
}
# Defaults that have changed. A run that began with one keeps it too.
FORMER_DEFAULTS = (
    *PLAIN.items(),
    ("curriculum.use", "guided"),
    ("data.placeholders", ["proof", "notfound", "not found", "n/a", "tbd", "todo"]),
)
# A run keeps its own values of these unless told otherwise, since their defaults or its recipe may have changed.
KEPT = ("optim.lr", "optim.schedule", "optim.warmup_steps", "rollout.problems")
RETYPED = " Rows may be appended, but text added to a column of numbers turns the earlier ones into text too."
MODEL_STEP = "etude.json"

BeganAs = Callable[[str], bool]
"""Whether the first rows of the training data have this digest."""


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
        if "settings" in manifest:  # An older run stored its secrets.
            manifest["settings"] = redacted(manifest["settings"])
        return manifest

    def settings(self) -> Settings:
        self.manifest()
        return PLAIN | read_settings(self._config)

    def continuing(self, settings: Settings) -> Settings:
        """The settings, with the rate, batch and former defaults of the run in this folder where they name none."""
        if not (self._manifest.exists() and self._has_begun()):
            return settings
        before = PLAIN | self.manifest().get("settings", {})
        kept = [*KEPT, *(key for key, former in FORMER_DEFAULTS if before[key] == former)]
        return settings | {key: before[key] for key in kept if key in before and settings.get(key) is None}

    def _has_begun(self) -> bool:
        return bool(checkpoints.steps(self.checkpoints)) or any(row["step"] for row in self.metrics.rows())

    def read_metrics(self) -> list[Row]:
        return list(self.metrics.rows())

    def read_choices(self, periods: int) -> Choices:
        steps = max((row["step"] for row in self.metrics.rows()), default=0)
        return Choices(self.choices.rows(), steps, periods)

    def check_can_continue(self, config: Config, digests: dict[str, str], began_as: BeganAs | None = None) -> None:
        """Refuse to write over anything but this same run. With `began_as`, its training data may have grown."""
        _check_storable(config)
        if not self._manifest.exists():
            return self._check_unclaimed(
                [*(log.path for log in self._logs), self.checkpoints, self.fallback, self.model, self.best]
            )
        manifest = self.manifest()
        if "task.use" in manifest.get("settings", {}):
            raise EtudeError(f"{self.path} holds a search of `etude discover`. Choose another `out`.")
        if not self._has_begun():
            return  # It stopped before its first step, perhaps because of a setting.
        earlier = manifest["data"]["data.train"]
        if began_as and earlier != digests["data.train"] and began_as(earlier):
            digests = digests | {"data.train": earlier}
        if changes := self._changes(manifest, config, digests):
            from_table = str(config.data.train).lower().endswith((".csv", ".tsv"))
            retyped = from_table and digests["data.train"] != earlier
            raise EtudeError(
                f"{self.path} holds a run with other settings: {'; '.join(changes)}. "
                "Put them back to resume it, or choose another `out`." + (RETYPED if retyped else "")
            )
        if (saved := checkpoints.steps(self.checkpoints)) and config.steps < saved[-1]:
            raise EtudeError(f"steps is {config.steps}, but {self.path} is already at step {saved[-1]}. Set it higher.")

    def _check_unclaimed(self, written: list[Path]) -> None:
        if taken := [path.name for path in (self._config, self.metrics.path, *written, self.report) if path.exists()]:
            raise EtudeError(f"{self.path} is not a run, and its {taken[0]} would be lost. Choose another `out`.")

    def _changes(self, manifest: dict[str, Any], config: Config, digests: dict[str, str]) -> list[str]:
        """Against the manifest's copy of the settings, since config.toml may be what was edited."""
        unrecorded = {} if config.task.use else PLAIN  # A search has no such methods.
        before = redacted(flatten(load_config(unrecorded | manifest["settings"]).model_dump()))
        after = redacted(flatten(config.model_dump()))
        changes = [f"{key} has other rows" for key in digests if digests[key] != manifest["data"][key]]
        for key in SOURCE_KEYS:
            old, new = (_without_paths(settings[key]) for settings in (before, after))
            changes += [f"the sources of {key} were {old!r} and are now {new!r}"] * (old != new)
        for key in after.keys() - MAY_CHANGE - digests.keys():
            old, new = before[key], after[key]
            if old != new and not (key in PATH_KEYS and _moved_together(old, before["out"], new, after["out"])):
                changes.append(f"{key} was {old!r} and is now {new!r}")
        return sorted(changes)

    @contextmanager
    def claimed(
        self, config: Config, digests: dict[str, str], began_as: BeganAs | None = None, warnings: Sequence[str] = ()
    ) -> Iterator[None]:
        """Hold the folder against other processes, and record the settings."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / ".lock").acquire(timeout=0.2)  # A report may be looking at the lock.
        except Timeout:
            raise EtudeError(f"Another process is working in {self.path}. Stop it, or choose another `out`.") from None
        with lock:
            self.check_can_continue(config, digests, began_as)
            settings = redacted(config.recorded())
            manifest = {"format": FORMAT, "versions": _versions(), "data": digests, "settings": flatten(settings)}
            manifest |= {"warnings": list(warnings)} if warnings else {}
            write_text(self._manifest, json.dumps(manifest, indent=2) + "\n")
            write_text(self._config, tomli_w.dumps(settings))
            yield

    def flush(self) -> State:
        return {log.path.name: log.flush() for log in self._logs}

    def rewind(self, sizes: State) -> None:
        for log in self._logs:
            log.rewind(sizes.get(log.path.name, 0))

    def write_status(self, state: Literal["running", "finished", "stopped", "failed"], message: str = "") -> None:
        write_text(self._status, json.dumps({"state": state, "message": scrubbed(message)}))

    def status(self) -> Row:
        """`state` is as last written, or 'killed' if no process holds a running run, or 'unknown' for an older run."""
        status = _read_record(self._status) or {"state": "unknown", "message": ""}
        if status["state"] == "running":
            with suppress(Timeout, OSError), FileLock(self.path / ".lock").acquire(blocking=False):
                return status | {"state": "killed"}
        return status

    def write_held_out(self, rows: Sequence[Row]) -> None:
        with replacing(self.held_out.path) as partial:
            Log(partial).append(rows)

    def best_record(self) -> Row:
        """The `step`, `accuracy` and `reward` of the model in best/, or nothing."""
        return _read_record(self.best / MODEL_STEP)

    def keep_if_best(self, row: Row, export: Callable[[Path], None]) -> None:
        """`row` holds an evaluation of the weights that `export` writes. The reward breaks ties."""
        before, score = self.best_record(), {"accuracy": row["eval_accuracy"], "reward": row["eval_reward"]}
        if (before and is_better(score, before)) or not self.best.exists():
            with replacing(self.best) as partial:
                export(partial)
                (partial / MODEL_STEP).write_text(json.dumps({"step": row["step"]} | score), encoding="utf-8")

    def write_model(self, step: int, export: Callable[[Path], None]) -> None:
        with replacing(self.model) as partial:
            export(partial)
            checksums = {str(file.relative_to(partial)): checksum(file) for file in partial.rglob("*.safetensors")}
            (partial / MODEL_STEP).write_text(json.dumps({"step": step, "checksums": checksums}), encoding="utf-8")

    def outdate_model(self, step: int) -> None:
        """The run goes on from this step, so a model of a later one no longer stands for it."""
        if _read_record(self.model / MODEL_STEP).get("step", -1) > step:
            (self.model / MODEL_STEP).unlink()

    def model_is_current(self) -> bool:
        """Whether model/ is there and whole, can be loaded, and no checkpoint is newer."""
        if self._lost_its_base():
            return False
        record, saved = _read_record(self.model / MODEL_STEP), checkpoints.steps(self.checkpoints)
        if record.get("step", -1) < max(saved, default=0):
            return False
        for name, expected in record.get("checksums", {}).items() if saved else ():
            if not (file := self.model / name).is_file() or checksum(file) != expected:
                note(f"{file} has changed since it was written, so the last checkpoint's weights are used.")
                return False
        return True

    def _lost_its_base(self) -> bool:
        """An adapter names its base model by a path, which a move leaves behind."""
        configs = (json.loads(file.read_bytes()) for file in self.model.rglob("adapter_config.json"))
        bases = (config.get("base_model_name_or_path") or "" for config in configs)
        return any(os.path.isabs(base) and not os.path.exists(base) for base in bases)


def _without_paths(sources: Any) -> list[tuple[Any, ...]]:
    """Each source's name, weight and reward's name. Its rows are compared by their digest."""
    tables = sources if isinstance(sources, list) else []
    return [(table["name"], table["weight"], os.path.basename(table["reward"] or "")) for table in tables]


def _read_record(file: Path) -> Row:
    try:
        return dict(json.loads(file.read_bytes()))
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError):
        return {}


def _moved_together(old: Any, old_run: str, new: Any, new_run: str) -> bool:
    """Whether each path is the same, or lies as it did from the run's folder."""
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return all(_moved_together(then, old_run, now, new_run) for then, now in zip(old, new, strict=True))
    if not all(isinstance(path, str) and os.path.isabs(path) for path in (old, new)):
        return bool(old == new)
    return bool(old == new or os.path.relpath(old, old_run) == os.path.relpath(new, new_run))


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
