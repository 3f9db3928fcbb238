"""Which of a stored run's settings differ from a job's."""

import os
from collections.abc import Collection, Sequence
from itertools import filterfalse
from pathlib import Path
from typing import Any

from etude.config import Settings, load_as
from etude.config.base import BaseConfig
from etude.config.data_sources import SOURCE_KEYS
from etude.config.sources import flatten
from etude.errors import EtudeError
from etude.utils.secrets import redacted


class Changed(EtudeError):
    """The folder holds a run that was trained on something else."""

    def __init__(self, folder: Path, changes: Sequence[str], advice: str) -> None:
        self.finding = (
            f"{folder} holds a run that was trained otherwise: {'; '.join(changes)}. Nothing was altered, and it "
            "resumes if you put that back."
        )
        super().__init__(f"{self.finding} {advice}")


def setting_changes(stored: Settings, config: BaseConfig, data_keys: Collection[str] = ()) -> list[str]:
    """A phrase for each change that forbids resuming. The settings in `data_keys` are left to be compared by rows.

    `stored` is the manifest's copy, since config.toml may be what was edited.
    """
    before = redacted(flatten(load_as(type(config), stored).model_dump()))
    after = redacted(flatten(config.model_dump()))
    changes = []
    for key in after.keys() & SOURCE_KEYS:
        old, new = (_without_paths(settings[key]) for settings in (before, after))
        changes += [f"the sources of {key} were {old!r} and are now {new!r}"] * (old != new)
    for key in filterfalse(config.may_change, after.keys() - data_keys):
        old, new = before[key], after[key]
        if old != new and not (key in config.PATHS and _moved_together(old, before["out"], new, after["out"])):
            changes.append(f"{key} was {_differing(old, new)!r} and is now {_differing(new, old)!r}")
    return sorted(changes)


def _differing(value: Any, other: Any) -> Any:
    """The value to show: of a table, only the entries that differ from the other's."""
    if isinstance(value, dict) and isinstance(other, dict):
        return {name: entry for name, entry in value.items() if (name, entry) not in other.items()}
    return value


def _without_paths(sources: Any) -> list[tuple[Any, ...]]:
    """Each source's name, weight and reward's name. Its rows are compared by their digest."""
    tables = sources if isinstance(sources, list) else []
    return [(table["name"], table["weight"], os.path.basename(table["reward"] or "")) for table in tables]


def _moved_together(old: Any, old_run: str, new: Any, new_run: str) -> bool:
    """Whether each path is the same, or lies as it did from the run's folder."""
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return all(_moved_together(then, old_run, now, new_run) for then, now in zip(old, new, strict=True))
    if not all(isinstance(path, str) and os.path.isabs(path) for path in (old, new)):
        return bool(old == new)
    return bool(old == new or os.path.relpath(old, old_run) == os.path.relpath(new, new_run))
