"""A training run's folder. docs/runs.md describes its format."""

import json
import os
import shlex
import shutil
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

import tomli_w
from filelock import FileLock, Timeout

from etude.config import Config
from etude.config.sources import TABLE_KEYS, flatten
from etude.errors import EtudeError
from etude.runs import checkpoints, saved_models, upgrade
from etude.runs.base_folder import BaseFolder, Log
from etude.runs.best import is_better
from etude.runs.choices import Choices
from etude.runs.thumbnails import Thumbnails
from etude.runs.transcripts import at_step
from etude.types import Row, State
from etude.utils.console import note
from etude.utils.files import link_tree, read_record, replacing, unused_name, write_text
from etude.utils.secrets import scrubbed

# A report takes its training samples from so many of the latest, since early ones say little about the model as it is.
LATEST_SAMPLES = 320


class RunFolder(BaseFolder):
    SCHEMA = Config

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.samples = Log(self.path / "samples.jsonl")
        self.choices = Log(self.path / "choices.jsonl")
        self.transcripts = Log(self.path / "transcripts.jsonl")
        self.scores = Log(self.path / "held_out_scores.jsonl")
        """Each evaluation's accuracy and reward on every problem."""
        self._logs = self.metrics, self.samples, self.choices, self.transcripts, self.scores
        self.checkpoints = self.path / "checkpoints"
        self.fallback = self.path / "fallback.safetensors"
        self.model = self.path / "model"
        self.best = self.path / "best"
        self.origin = self.path / "origin"
        """The adapter as the run began, with a copy of its base, where the model's name would not load those."""
        self.warm_start = self.path / "warm_start"
        """The folder of the run that imitated `warm_start.data`."""
        self.held_out = Log(self.path / "held_out.jsonl")
        """The latest evaluation's attempts. It is replaced, and no checkpoint winds it back."""
        self.first_held_out = Log(self.path / "held_out_first.jsonl")
        """The first evaluation's attempts. A branch also keeps those that it inherited, which name their `run`."""
        self.suspects = Log(self.path / "suspects.jsonl")
        """The problems that seemed broken at the latest checkpoint. It is replaced."""
        self.thumbnails = Thumbnails(self.path / "thumbnails", self._shown_rows)
        self._status = self.path / "status.json"

    def _has_progress(self) -> bool:
        has_weights = bool(checkpoints.steps(self.checkpoints)) or self.model_step() is not None
        return has_weights or any(row["step"] for row in self.metrics.rows())

    def read_choices(self, periods: int) -> Choices:
        steps = max((row["step"] for row in self.metrics.rows()), default=0)
        return Choices(self.choices.rows(), steps, periods)

    def check_writable(self, config: Config) -> None:
        """Refuse settings that cannot be stored, and a folder with files that are not a training run's."""
        _check_storable(config)
        models = [self.checkpoints, self.fallback, self.model, self.best, self.origin]
        logs = (*self._logs, self.held_out, self.first_held_out, self.suspects)
        self._check_ours([*(log.path for log in logs), self._status, *models])

    def ways_on(self, config: Config, weights_fit: bool = True) -> str:
        """The sentences that say how to train on without touching this run."""
        out = shlex.quote(f"out={unused_name(self.path, 2)}")
        start = f"again from the weights of {config.start_from}" if config.start_from else "afresh"
        afresh = f"To start {start}, add `{out}` to the same command."
        if not (weights_fit and (checkpoints.steps(self.checkpoints) or self.model_step() is not None)):
            return afresh
        words = shlex.quote(f"start_from={self.path}") + f" {out}" + " warm_start.data=" * bool(config.warm_start.data)
        return f"{afresh} To go on from its weights, add `{words}`."

    def amend_fingerprints(self, kind: str, fingerprints: Row) -> None:
        manifest = self.manifest()
        if manifest["fingerprints"][kind] != fingerprints:
            self._write_manifest(manifest | {"fingerprints": manifest["fingerprints"] | {kind: fingerprints}})

    def accept_weights(self, digest: str) -> None:
        """Add the digest of a model object that the run has trained, so that it may be given again to resume."""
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
        """The run's `state` and `message`. The state is 'killed' if no process holds a run that was running."""
        status = read_record(self._status) or upgrade.unrecorded_status(
            self.model_step(), checkpoints.steps(self.checkpoints)
        )
        if status["state"] == "running":
            with suppress(Timeout, OSError), FileLock(self._lock).acquire(blocking=False):
                return status | {"state": "killed"}
        return status

    def add_examples(self, log: Log, rows: Sequence[Row]) -> None:
        """Append to the samples or the transcripts, and keep a thumbnail of the rows' images."""
        log.append(rows)
        self.thumbnails.keep(rows)

    def write_held_out(self, rows: Sequence[Row], log: Log | None = None) -> None:
        """Replace the latest evaluation's attempts, or those in `log`, and keep a thumbnail of their images."""
        (log or self.held_out).replace(rows)
        self.thumbnails.keep(rows)

    def write_suspects(self, rows: Sequence[Row]) -> None:
        if rows:
            self.suspects.replace(rows)
        else:
            self.suspects.path.unlink(missing_ok=True)

    def read_scores(self) -> dict[int, Row]:
        return {row["step"]: row for row in self.scores.rows()}

    def latest_samples(self) -> list[Row]:
        return list(deque(self.samples.rows(), LATEST_SAMPLES))

    def _shown_rows(self) -> list[Row]:
        episodes, samples = at_step(self.transcripts.rows(), None), reversed(self.latest_samples())
        return [*self.first_held_out.rows(), *self.held_out.rows(), *episodes, *samples]

    def finish_saving(self) -> None:
        """Finish replacing a model's files, if a kill interrupted that."""
        for folder in (self.model, self.best):
            saved_models.finish_saving(folder)

    def best_record(self) -> Row:
        """The `step`, `accuracy` and `reward` of the model in best/, or nothing."""
        return read_record(self.best / saved_models.RECORD)

    def model_record(self) -> Row:
        """The `step` of the model in model/, and whether it `is_average` of several steps' weights, or nothing."""
        return read_record(self.model / saved_models.RECORD)

    def model_step(self) -> int | None:
        return self.model_record().get("step")

    def keep_if_best(self, row: Row, export: Callable[[Path], None]) -> None:
        """Save the model in best/ if its evaluation, which is in `row`, is the best so far."""
        before, score = self.best_record(), {"accuracy": row["eval_accuracy"], "reward": row["eval_reward"]}
        if not before or is_better(score, before):
            with saved_models.saving(self.best, {"step": row["step"]} | score) as partial:
                export(partial)

    def write_model(self, step: int, export: Callable[[Path], None], is_average: bool = False) -> None:
        with saved_models.saving(self.model, {"step": step, "is_average": is_average}) as partial:
            export(partial)

    def go_back_to(self, step: int) -> None:
        """Make this step the run's last. What it had finished, or saved later, is kept under other names."""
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
        """Whether a saved adapter names its base model by a path that is gone, as after a move."""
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
