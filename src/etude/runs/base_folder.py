"""What the folders of a training run and of a search share: the settings, the manifest, the metrics and a lock."""

import json
import math
import os
import platform
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, ClassVar, Self

import tomli_w
from filelock import FileLock, Timeout

from etude.config import Config, SearchConfig, Settings
from etude.config.base import BaseConfig
from etude.config.sources import MODEL_FILES, flatten
from etude.errors import EtudeError
from etude.runs import upgrade
from etude.types import Row
from etude.utils.files import replacing, write_text
from etude.utils.secrets import redacted, scrubbed

FORMAT = 1
LIBRARIES = ("etude-rl", "torch", "transformers", "peft", "datasets", "math-verify", "jax", "mujoco", "xminigrid")
KINDS: dict[type[BaseConfig], str] = {Config: "a training run", SearchConfig: "a search"}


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

    def replace(self, rows: Sequence[Row]) -> None:
        with replacing(self.path) as partial:
            Log(partial).append(rows)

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


def read_manifest(folder: Path) -> Row:
    """The manifest of a training run or a search, in today's form."""
    if not (file := folder / "manifest.json").is_file():
        nearby = [*folder.parent.glob(file.name), *folder.glob(f"*/seed-*/{file.name}"), *folder.glob(f"*/{file.name}")]
        nearby.sort(key=lambda manifest: not manifest.with_name("model").is_dir())
        hint = f" Did you mean {nearby[0].parent}?" if nearby else ""
        if any((folder / name).is_file() for name in MODEL_FILES):
            hint += f" To evaluate or train this model, use model={folder}."
        raise EtudeError(f"{folder} is not a run's folder: it has no manifest.json.{hint}")
    try:
        manifest = json.loads(file.read_text(encoding="utf-8"))
        if manifest["format"] > FORMAT:
            raise EtudeError(f"{folder} has format {manifest['format']}, and this Etude reads {FORMAT}. Upgrade it.")
        return upgrade.upgraded_manifest(manifest)
    except (ValueError, KeyError, TypeError):
        raise EtudeError(f"{file} is damaged, or is not Etude's.") from None


def schema_of(manifest: Row) -> type[BaseConfig]:
    return SearchConfig if "task.use" in manifest["settings"] else Config


class BaseFolder(ABC):
    SCHEMA: ClassVar[type[BaseConfig]]

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.metrics = Log(self.path / "metrics.jsonl")
        self.report = self.path / "report.html"
        self._config = self.path / "config.toml"
        self._manifest = self.path / "manifest.json"
        self._lock = self.path / ".lock"

    @classmethod
    def existing(cls, path: Path) -> Self:
        """The folder at `path`, which must hold a run of this kind."""
        folder = cls(path)
        folder.manifest()
        return folder

    @abstractmethod
    def _has_progress(self) -> bool:
        """Whether the folder holds work that starting afresh would lose."""

    def has_begun(self) -> bool:
        return self._manifest.exists() and self._has_progress()

    def manifest(self) -> Row:
        manifest = read_manifest(self.path)
        if (schema := schema_of(manifest)) is not self.SCHEMA:
            raise EtudeError(
                f"{self.path} holds {KINDS[schema]} of `{schema.COMMAND}`, and this command is for "
                f"{KINDS[self.SCHEMA]}. Choose another folder."
            )
        return manifest

    def settings(self) -> Settings:
        self.manifest()
        return upgrade.settings_in(self._config)

    def as_begun(self, settings: Settings) -> Settings:
        """What a command's settings mean to the run in this folder, if one has begun."""
        return upgrade.as_begun(self.manifest(), settings) if self.has_begun() else settings

    def read_metrics(self) -> list[Row]:
        return list(self.metrics.rows())

    def _check_ours(self, outputs: Sequence[Path]) -> None:
        """Refuse another command's folder, and a folder without a run whose files a run would write over."""
        if self._manifest.exists():
            self.manifest()
        elif taken := [path.name for path in (self._config, self.metrics.path, *outputs, self.report) if path.exists()]:
            raise EtudeError(f"{self.path} is not a run, and its {taken[0]} would be lost. Choose another `out`.")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder against other processes."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self._lock).acquire(timeout=0.2)  # A report may be looking at the lock.
        except Timeout:
            raise EtudeError(f"Another process is working in {self.path}. Stop it, or choose another `out`.") from None
        with lock:
            yield

    def record(self, config: BaseConfig, digests: dict[str, str], more: Row) -> None:
        """Write config.toml, and the manifest with the entries of `more`."""
        settings = redacted(config.recorded())
        manifest: Row = {"format": FORMAT, "revision": upgrade.REVISION, "versions": _versions()}
        self._write_manifest(manifest | {"data": digests, "settings": flatten(settings)} | _jsonable(more))
        write_text(self._config, tomli_w.dumps(settings))

    def _write_manifest(self, manifest: Row) -> None:
        write_text(self._manifest, json.dumps(manifest, indent=2) + "\n")


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in LIBRARIES:
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    return versions
