"""Reading users' text, and writing so that a crash leaves the old version or the new."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain, count
from pathlib import Path
from typing import Any

import xxhash

from etude.errors import EtudeError


def cache_folder() -> Path:
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("ETUDE_CACHE") or root / "etude")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError:
        raise EtudeError(f"{path}, line {_first_bad_line(path)} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise EtudeError(f"Cannot read {path}: {error.strerror or error}.") from None


def _first_bad_line(path: Path) -> int:
    line = 1
    with path.open(encoding="utf-8", errors="surrogateescape") as file:
        while (text := file.read(1 << 20)) and not (bad := re.search("[\udc80-\udcff]", text)):
            line += text.count("\n")
    return line + (text.count("\n", 0, bad.start()) if text and bad else 0)


def read_text(path: Path, max_bytes: int) -> str:
    with reading(path):
        if path.stat().st_size > max_bytes:
            raise EtudeError(f"{path} is over the limit of {max_bytes >> 20} MiB for such a file.")
        return path.read_text(encoding="utf-8-sig")


def checksum(path: Path) -> str:
    digest = xxhash.xxh3_64()
    with path.open("rb") as file:
        while block := file.read(1 << 24):  # Large, since a thread waits for the interpreter's lock after each.
            digest.update(block)
    return digest.hexdigest()


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yields a path to write a file or folder at, which takes the target's place once it is whole."""
    partial = target.with_name(f".{target.name}.partial")
    _remove(partial)
    try:
        yield partial
        for path in [partial, *partial.rglob("*")]:
            if path.is_file():
                with path.open("rb+") as file:
                    os.fsync(file.fileno())
        if target.is_dir():
            discard(target)
        partial.replace(target)
    finally:
        _remove(partial)


def write_text(target: Path, text: str) -> None:
    with replacing(target) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def read_record(file: Path) -> dict[str, Any]:
    """A JSON object, or nothing if the file is missing or holds none."""
    try:
        return dict(json.loads(file.read_bytes()))
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError):
        return {}


def unused_name(path: Path, first: int | None = None) -> Path:
    """The first of NAME-1, NAME-2 and so on that does not exist, from `first`, or else from NAME itself."""
    numbered = (path.with_name(f"{path.name}-{number}") for number in count(first or 1))
    return next(name for name in chain([path] * (first is None), numbered) if not os.path.lexists(name))


def link_tree(source: Path, target: Path, with_folders: bool = True) -> None:
    """Copy a folder. Its weights are hard links where they can be: Etude replaces such files, and never edits them."""

    def copy(old: str, new: str) -> None:
        with suppress(OSError):
            if old.endswith(".safetensors"):
                return os.link(old, new)
        shutil.copyfile(old, new)

    left_out = [] if with_folders else [path.name for path in source.iterdir() if path.is_dir()]
    shutil.copytree(source, target, ignore=lambda *_: left_out, copy_function=copy)


def discard(folder: Path) -> None:
    """Delete a folder. It is renamed first, so that no half-deleted folder is ever taken for a whole one."""
    doomed = folder.with_name(".discarded")
    _remove(doomed)
    folder.replace(doomed)
    _remove(doomed)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
