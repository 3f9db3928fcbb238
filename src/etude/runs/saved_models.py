"""Replacing a saved model in a folder that may hold the user's files too, so that a kill loses neither."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from etude.runs.upgrade import model_checksums
from etude.types import Row
from etude.utils.console import note
from etude.utils.files import checksum, read_record, replacing, unused_name

RECORD = "etude.json"
"""The file beside a saved model that holds its step, and the checksum of each file that Etude wrote."""
CARD = "README.md"
# Left beside a newer model, any of these could be loaded in its place.
LOADED = re.compile(
    r"(adapter_)?config\.json|(adapter_|pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
)


def _ready(folder: Path) -> Path:
    return folder / ".ready"


def _files(folder: Path) -> list[str]:
    return sorted(file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())


def written_files(folder: Path) -> dict[str, str]:
    """The checksum of each file that Etude wrote in a model's folder."""
    return model_checksums(folder, read_record(folder / RECORD))


@contextmanager
def saving(folder: Path, record: Row) -> Iterator[Path]:
    """Yields an empty path to save a model at, whose files then replace those of the model in `folder`."""
    finish_saving(folder)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with replacing(_ready(folder) if folder.exists() else folder) as partial:
        yield partial
        checksums = {name: checksum(partial / name) for name in _files(partial)}
        (partial / RECORD).write_text(json.dumps(record | {"checksums": checksums}), encoding="utf-8")
    finish_saving(folder)


def finish_saving(folder: Path) -> None:
    """Move a model that has been written whole into its folder. After a kill, this takes up where it stopped."""
    ready = _ready(folder)
    if not ready.is_dir():
        return
    with suppress(FileNotFoundError):  # A reader in another process may be doing the same.
        if (ready / RECORD).exists():
            _move_in(ready, folder)
        shutil.rmtree(ready)


def _move_in(ready: Path, folder: Path) -> None:
    written, known = written_files(ready), written_files(folder)

    def is_users(name: str) -> bool:
        return (folder / name).is_file() and checksum(folder / name) not in (known.get(name), written.get(name))

    for name in [name for name in _files(ready) if name != RECORD]:
        if is_users(name):
            # Changed weights may be damaged ones, so they never stay in place.
            if name.endswith(CARD) or (known.get(name) == written[name] and not name.endswith(".safetensors")):
                continue
            _set_aside(folder / name)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (ready / name).replace(folder / name)
    beside = {(folder / name).parent for name in written}
    for name in (file.relative_to(folder).as_posix() for place in beside for file in sorted(place.iterdir())):
        if name not in written and LOADED.fullmatch(os.path.basename(name)):
            _set_aside(folder / name) if is_users(name) else (folder / name).unlink()
    (ready / RECORD).replace(folder / RECORD)


def _set_aside(file: Path) -> None:
    aside = unused_name(file.with_name(f"{file.name}.earlier"))
    file.replace(aside)
    note(f"{file} was not as Etude wrote it, and is kept as {aside.name}.")


def withdraw(folder: Path) -> None:
    """Delete what Etude wrote in a model's folder, and the folder if nothing else is in it."""
    for name, expected in written_files(folder).items():
        if (folder / name).is_file() and checksum(folder / name) == expected:
            (folder / name).unlink()
    (folder / RECORD).unlink(missing_ok=True)
    for place in [*sorted(folder.rglob("*"), reverse=True), folder]:
        with suppress(OSError):
            place.rmdir()


def damaged_file(folder: Path) -> Path | None:
    """The first file of weights that is not as it was written."""
    for name, expected in written_files(folder).items():
        if name.endswith(".safetensors") and not ((folder / name).is_file() and checksum(folder / name) == expected):
            return folder / name
    return None
