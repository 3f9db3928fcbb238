"""Whether a job may go on with the run in its folder, and the record that lets the next one tell."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from etude.errors import EtudeError
from etude.jobs.identity import Code, code_changes, described, mended, model_fingerprints, without_state
from etude.jobs.inputs import Inputs
from etude.jobs.training_data import TrainingData
from etude.runs import checkpoints, upgrade
from etude.runs.changes import Changed, setting_changes
from etude.runs.folder import RunFolder
from etude.types import Row
from etude.utils.console import note
from etude.utils.files import discard
from etude.utils.fingerprints.code import Parts, changed_parts

if TYPE_CHECKING:
    from etude.models.source import ModelSource

MODEL_SHAPE = ("model", "team.models", "team.policies", "optim.lora_rank", "optim.lora_alpha", "optim.lora_targets")


@dataclass
class Continuation:
    """A job's claim to be the run that is in its folder, if one has begun there."""

    folder: RunFolder
    inputs: Inputs
    data: TrainingData
    code: Mapping[str, Code]
    afresh: bool = False
    """Whether any run in the folder is to be renamed, and not resumed."""
    from_step: int | None = None
    """The checkpoint to resume from, if it is not the last."""
    sources: Sequence["ModelSource"] = ()
    """Set once the models are known, which takes longer than all the rest."""

    @cached_property
    def _models(self) -> Row:
        return model_fingerprints(self.inputs, self.sources)

    @property
    def _resumes(self) -> bool:
        """False too if the run stopped before its first step, perhaps because of a setting."""
        return self.folder.has_begun() and not self.afresh

    def _stored(self) -> Row:
        """The manifest of the run that is resumed, or nothing."""
        return upgrade.with_data(self.folder.manifest(), self.data, self._last_saved) if self._resumes else {}

    def check(self) -> None:
        """Refuse to write over anything but this same run."""
        folder, config = self.folder, self.inputs.config
        folder.check_holds_training(config)
        if not (manifest := self._stored()):
            return
        stored = manifest.get("fingerprints", {})
        changes = setting_changes(manifest["settings"], config, self.data.fingerprints.keys())
        digests = self.data.fingerprints
        changes += [f"{key} has other rows" for key, digest in manifest["data"].items() if digests.get(key) != digest]
        edited = code_changes(self.code, stored.get("code", {}))
        repairs = self._repairs(edited)
        changes += [described(self.code[place], parts) for place, parts in edited.items() if place not in repairs]
        if self.sources:
            others = changed_parts(stored.get("weights", {}), self._models["weights"])
            changes += [f"{what} {'have' if ' weights ' in what else 'has'} changed" for what in others]
        if changes:
            raise Changed(folder.path, changes, folder.ways_on(config, self._weights_fit(stored, changes)))

    def _weights_fit(self, stored: Row, changes: Sequence[str]) -> bool:
        """Whether this job's model can take the run's weights. An adapter needs the base that it was trained on."""
        if any(change.partition(" ")[0] in MODEL_SHAPE for change in changes):
            return False
        bases = stored.get("bases")
        return not (bases and self.sources) or bases == self._models["bases"] or self.folder.origin.exists()

    def _repairs(self, edited: Mapping[str, list[str]]) -> list[str]:
        status = self.folder.status()
        return mended(self.code, edited, status["message"]) if status["state"] == "failed" else []

    @property
    def _last_saved(self) -> int:
        saved = checkpoints.steps(self.folder.checkpoints)
        return max(saved, default=0) if self.from_step is None else self.from_step

    @contextmanager
    def claimed(self, allocation: str) -> Iterator[None]:
        """Hold the folder. Nothing in it is altered until every check has passed. `allocation` is recorded."""
        folder = self.folder
        if self.afresh:
            folder.set_aside()
            self.afresh = False
        with folder.locked():
            self.check()
            if not folder.has_begun() and folder.origin.exists():
                discard(folder.origin)  # It may be of a start with another model.
            for number, source in enumerate(self.sources):
                source.origin = folder.origin / str(number) if len(self.sources) > 1 else folder.origin
            code = self._record(allocation)
            if self.from_step is not None:
                folder.go_back_to(self.from_step)
            try:
                yield
            finally:
                # The job has changed the caller's objects, which the next one may be given.
                with suppress(OSError):  # On a full disk, the job's own error is the one to tell.
                    folder.amend_fingerprints("code", without_state(self.code, code))
                    if self.sources[0].is_callers:
                        folder.accept_weights(self.sources[0].fingerprints()["weights"])

    def _record(self, allocation: str) -> dict[str, Parts]:
        """Write the manifest, and return its fingerprints of code."""
        manifest = self._stored()
        stored = manifest.get("fingerprints", {})
        record: Row = {key: manifest.get(key, []) for key in ("mended", "upgraded")} | {"allocation": allocation}
        record["dtypes"] = [source.dtype_name for source in self.sources]
        code = {place: piece.parts for place, piece in self.code.items()}
        code.update(stored.get("code", {}))
        for place, parts in code_changes(self.code, code).items():
            code[place], failure = self.code[place].parts, self.folder.status()["message"]
            change = described(self.code[place], parts)
            record["mended"].append({"step": self._last_saved, "change": change, "failure": failure})
            note(_mending(record["mended"][-1]))
        record["warnings"] = [*self.data.warnings, *map(_mending, record["mended"])]
        fingerprints = self._models | {"code": code, "weights": self._models["weights"] | stored.get("weights", {})}
        self.folder.record(self.inputs.config, self.data.fingerprints, record | {"fingerprints": fingerprints})
        return code

    def is_finished(self) -> bool:
        """Whether the run's saved model is what these settings ask for. A run never goes back to an earlier end."""
        folder, config = self.folder, self.inputs.config
        if not self._resumes:
            return False
        saved, rows = self._last_saved, folder.read_metrics()
        written = folder.model_step() if self.from_step is None else None
        if config.steps < (reached := max(saved, written or 0)):
            raise EtudeError(f"steps is {config.steps}, but {folder.path} is already at step {reached}. Set it higher.")
        last = rows[-1] if rows else {"step": 0, "tokens": 0}
        if written == last["step"] >= saved and config.is_over(last["step"], last["tokens"]):
            return True
        has_finished = written is not None or folder.status()["state"] == "finished"
        was_saved = has_finished or last["step"] > config.checkpoint.every > 0
        if was_saved and not checkpoints.steps(folder.checkpoints):
            raise EtudeError(
                f"{folder.path} reached step {last['step']}, and its checkpoints are gone, so it cannot go on from "
                f"there. {folder.ways_on(config)}"
            )
        return False


def _mending(entry: Row) -> str:
    return f"The run failed after step {entry['step']}, and goes on from there mended: {entry['change']}."
