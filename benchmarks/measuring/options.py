"""What the command line tells an experiment, and the cache of its finished measurements."""

import argparse
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from etude import EtudeError
from etude.utils.files import write_text

Case = TypeVar("Case")


def cached(file: Path, measure: Callable[[], Any]) -> Any:
    """What `measure` returns, kept as JSON in `file`, so that a stopped experiment goes on."""
    if not file.exists():
        write_text(file, json.dumps(measure()))
    return json.loads(file.read_text(encoding="utf-8"))


def seed_list(text: str) -> list[int]:
    """The value of `--seeds`, for argparse."""
    seeds = [int(seed) for seed in text.split(",")]
    if len(set(seeds)) < len(seeds) or min(seeds) < 0:
        raise argparse.ArgumentTypeError(f"seeds must differ and be 0 or more, not {text}")
    return seeds


@dataclass(frozen=True)
class Options:
    out: Path
    """The folder for this experiment's runs and cached measurements."""
    data_folder: Path | None = None
    tiny: bool = False
    """Whether to run at a size that only shows that the experiment works."""
    chosen_seeds: list[int] | None = None
    chosen_cases: list[str] | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    """Etude's settings, by dotted key, which override every run's."""
    processes: int = 1

    @property
    def is_trial(self) -> bool:
        """Whether the experiment differs from its definition, so that its result must not be published."""
        return bool(self.tiny or self.chosen_seeds or self.chosen_cases or self.settings)

    @property
    def data(self) -> Path:
        if self.data_folder is None:
            raise EtudeError("This experiment needs --data FOLDER. Its --help names the files.")
        return self.data_folder

    def seeds(self, usual: Iterable[int]) -> list[int]:
        return self.chosen_seeds or list(usual)[: 1 if self.tiny else None]

    def cases(self, named: dict[str, Case]) -> dict[str, Case]:
        """The cases that --only names. Without it, all of them, or the first at a tiny size."""
        names = self.chosen_cases or list(named)[: 1 if self.tiny else None]
        if unknown := [name for name in names if name not in named]:
            raise EtudeError(f"--only has '{unknown[0]}'. The cases are: {'; '.join(named)}.")
        return {name: named[name] for name in names}
