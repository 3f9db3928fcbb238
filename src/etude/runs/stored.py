"""Which of a run's weights a path means."""

import re
from dataclasses import dataclass
from pathlib import Path

from etude.errors import EtudeError
from etude.runs import checkpoints
from etude.runs.best import better_than_last
from etude.runs.folder import RunFolder
from etude.types import State

LEARNER = "learner."


@dataclass(frozen=True)
class Stored:
    folder: RunFolder
    step: int | None = None
    """The checkpoint's step, or None for the latest."""
    is_best: bool = False

    @classmethod
    def at(cls, path: str | Path) -> "Stored":
        """The weights at `path`, which is a run's folder, one of its checkpoints, or its best/."""
        path = Path(path).expanduser().resolve()
        if (step := re.fullmatch(r"step-(\d+)", path.name)) and path.parent.name == "checkpoints":
            stored = cls(RunFolder(path.parents[1]), int(step[1]))
        elif path.name == "best" and (path.parent / "manifest.json").exists():
            stored = cls(RunFolder(path.parent), is_best=True)
        else:
            stored = cls(RunFolder(path))
        stored.folder.manifest()
        stored.folder.finish_saving()
        if stored.is_best and not stored.folder.best_record():
            raise EtudeError(f"{path.parent} has kept no best model. That takes data.eval and checkpoint.best.")
        if stored.step is not None and stored.step not in (kept := checkpoints.steps(stored.folder.checkpoints)):
            raise EtudeError(
                f"{stored.folder.path} has no checkpoint of step {stored.step}. It has: "
                f"{', '.join(map(str, kept)) or 'none'}. A higher checkpoint.keep keeps more."
            )
        return stored

    def saved_model(self) -> Path | None:
        """The folder that holds these weights as a model, if one does."""
        if self.is_best:
            return self.folder.best
        return self.folder.model if self.step is None and self.folder.model_is_current() else None

    @property
    def has_checkpoint(self) -> bool:
        saved = checkpoints.steps(self.folder.checkpoints)
        is_behind = self.step is None and max(saved, default=-1) < (self.folder.model_step() or 0)
        return not (self.is_best or is_behind)

    def better_model(self) -> str | None:
        """What to say if these are the run's latest weights, and best/ did better on the held-out problems."""
        if self.is_best or self.step is not None:
            return None
        folder = self.folder
        step = max([folder.model_step() or 0, *checkpoints.steps(folder.checkpoints)])
        evaluated = [row for row in folder.read_metrics() if row["step"] <= step and "eval_accuracy" in row]
        return better_than_last(folder.best_record(), evaluated, folder.best)

    def states(self) -> dict[str, State]:
        if self.step is not None:
            return checkpoints.load(self.folder.checkpoints, self.step)
        if (states := checkpoints.load_latest(self.folder.checkpoints)) is None:
            raise EtudeError(f"{self.folder.path} has no checkpoint yet.")
        return states


def names_a_checkpoint(path: str | Path) -> bool:
    return Path(path).parent.name == "checkpoints" and Path(path).parent.is_dir()
