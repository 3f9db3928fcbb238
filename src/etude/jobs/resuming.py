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

    @cached_property
    def _found(self) -> Row:
        """The manifest of the run to resume, or nothing. A run that stopped before its first step is not resumed."""
        return self.folder.manifest() if self.folder.has_begun() and not self.afresh else {}

    @cached_property
    def _stored(self) -> Row:
        return self._found and upgrade.with_data(self._found, self.data, self._last_saved)

    def check(self) -> None:
        """Refuse a folder that holds anything but a run of these settings, data and code."""
        self.folder.check_writable(self.inputs.config)
        if not (manifest := self._stored):
            return
        digests = self.data.fingerprints
        changes = setting_changes(manifest["settings"], self.inputs.config, digests.keys())
        other = "rows or images" if any(problem.images for problem in self.data.bank) else "rows"
        changes += [
            f"{key} has other {other}" for key, digest in manifest["data"].items() if digests.get(key) != digest
        ]
        edited = code_changes(self.code, manifest["fingerprints"]["code"])
        repairs = self._repairs(edited)
        changes += [described(self.code[place], parts) for place, parts in edited.items() if place not in repairs]
        if changes:
            self._refuse(changes, weights_fit=not any(change.partition(" ")[0] in MODEL_SHAPE for change in changes))

    def check_models(self, sources: Sequence["ModelSource"]) -> Row:
        """Refuse a run that began with other weights, and return the models' fingerprints. It reads all their files."""
        models, stored = model_fingerprints(self.inputs, sources), self._stored.get("fingerprints")
        if stored and (others := changed_parts(stored["weights"], models["weights"])):
            # An adapter fits only the base that it was trained on.
            fits = stored["bases"] in ([], models["bases"]) or self.folder.origin.exists()
            self._refuse([f"{what} {'have' if ' weights ' in what else 'has'} changed" for what in others], fits)
        return models

    def _refuse(self, changes: list[str], weights_fit: bool) -> None:
        raise Changed(self.folder.path, changes, self.folder.ways_on(self.inputs.config, weights_fit))

    def _repairs(self, edited: Mapping[str, list[str]]) -> list[str]:
        status = self.folder.status()
        return mended(self.code, edited, status["message"]) if status["state"] == "failed" else []

    @property
    def _last_saved(self) -> int:
        saved = checkpoints.steps(self.folder.checkpoints)
        return max(saved, default=0) if self.from_step is None else self.from_step

    @contextmanager
    def claimed(self, sources: Sequence["ModelSource"], allocation: str) -> Iterator[None]:
        """Hold the folder, which has passed `check`, and record this job in it, with the allocator in use."""
        folder = self.folder
        if self.afresh:
            folder.set_aside()
        with folder.locked():
            if self._found != (folder.manifest() if folder.has_begun() else {}):
                raise EtudeError(f"Another process has worked in {folder.path} meanwhile. Run the command again.")
            folder.finish_saving()
            models = self.check_models(sources)
            if not self._found and folder.origin.exists():
                discard(folder.origin)  # It may be of a start with another model.
            for number, source in enumerate(sources):
                source.origin = folder.origin / str(number) if len(sources) > 1 else folder.origin
            code = self._record(models, {"allocation": allocation, "dtypes": [one.dtype_name for one in sources]})
            if self.from_step is not None:
                folder.go_back_to(self.from_step)
            try:
                yield
            finally:
                # The job has changed the caller's objects, which the next one may be given.
                with suppress(OSError):  # On a full disk, the job's own error is the one to tell.
                    folder.amend_fingerprints("code", without_state(self.code, code))
                    if sources[0].is_callers:
                        folder.accept_weights(sources[0].fingerprints()["weights"])

    def _record(self, models: Row, record: Row) -> dict[str, Parts]:
        """Write the manifest with the entries of `record`, and return its fingerprints of code."""
        manifest = self._stored or {"fingerprints": {"code": {}, "weights": {}}, "mended": []}
        stored = manifest["fingerprints"]
        record = record | {key: manifest[key] for key in ("mended", "upgraded") if key in manifest}
        code: dict[str, Parts] = {place: piece.parts for place, piece in self.code.items()} | stored["code"]
        for place, parts in code_changes(self.code, code).items():
            code[place], failure = self.code[place].parts, self.folder.status()["message"]
            change = described(self.code[place], parts)
            record["mended"].append({"step": self._last_saved, "change": change, "failure": failure})
            note(_mending(record["mended"][-1]))
        record["warnings"] = [*self.data.warnings, *map(_mending, record["mended"])]
        fingerprints = models | {"code": code, "weights": models["weights"] | stored["weights"]}
        self.folder.record(self.inputs.config, self.data.fingerprints, record | {"fingerprints": fingerprints})
        return code

    def is_finished(self) -> bool:
        """Whether the run's saved model is what these settings ask for. A run never goes back to an earlier end."""
        folder, config = self.folder, self.inputs.config
        if not self._found:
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
