"""From settings to a finished job. The quickest checks come first, and the model loads last."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from etude.config import Config, Settings, read_settings
from etude.config.sources import override
from etude.errors import EtudeError, unusable
from etude.evaluation import subset
from etude.inputs import Inputs, digest, read_inputs, running_digests
from etude.interrupts import interruptible
from etude.preflight import Demonstrations, preflight
from etude.runs.folder import RunFolder
from etude.types import Problem

if TYPE_CHECKING:
    from etude.bench import Bench


@dataclass(frozen=True)
class TrainingData:
    bank: list[Problem]
    held_out: list[Problem]
    demonstrations: Demonstrations
    checks: list[Problem]

    def digests(self) -> dict[str, str]:
        return {
            "data.train": digest(self.bank),
            "data.eval": digest(self.held_out),
            "warm_start.data": digest([problem for problem, _ in self.demonstrations]),
        }

    def began_as(self, earlier: str) -> bool:
        return earlier in running_digests(self.bank)


def read_training_data(inputs: Inputs) -> TrainingData:
    bank = _required(inputs, "data.train")
    return TrainingData(bank, inputs.problems("data.eval", "eval"), *_warm_start_data(inputs, bank))


def train_job(settings: Settings) -> RunFolder:
    inputs = read_inputs(settings)
    if inputs.config.team.swap:
        raise EtudeError("team.swap is for `etude eval RUN team.swap=true`, not for training.")
    config, data = inputs.config, read_training_data(inputs)
    demonstrations, digests = data.demonstrations, data.digests()
    folder = RunFolder(Path(config.out))
    with explained(), interruptible(), ExitStack() as stack:
        folder.check_can_continue(config, digests, data.began_as)
        cleared = stack.enter_context(preflight(inputs, demonstrations, data.bank, data.held_out, data.checks))
        bank, held_out, checks = cleared.sets

        from etude.methods import make_curriculum
        from etude.trainer import Trainer

        curriculum = make_curriculum(config, bank)
        with folder.claimed(config, digests, data.began_as), closing(cleared.load(True)) as bench:
            trainer = Trainer(bench, folder, curriculum, len(bank), subset(held_out, config.eval.problems))
            if not trainer.resume() and demonstrations:
                bench.warm_up(demonstrations, checks)
                trainer.start_from_here()
            trainer.run()
    return folder


def evaluate_job(source_name: str | Path | None, changes: Settings) -> dict[str, Any]:
    with _frozen(source_name, changes, "data.eval") as (bench, held_out):
        return bench.evaluate(subset(held_out, bench.config.eval.problems))


def audit_job(source_name: str | None, changes: Settings, practice: int, batches: int, replays: int) -> dict[str, Any]:
    def check(config: Config) -> None:
        if config.team.use:
            raise EtudeError("An audit measures one agent's gradient, so it does not take team.use.")
        config.allocation.check_budget(config.rollout)
        if config.rollout.problems < 2:
            raise EtudeError("An audit compares the groups of a batch, so rollout.problems must be at least 2.")

    with _frozen(source_name, changes, "data.train", check) as (bench, bank):
        from etude.auditing import run_audit
        from etude.workbench import Workbench

        assert isinstance(bench, Workbench)
        return run_audit(bench, bank, practice, batches, replays)


@contextmanager
def _frozen(
    source_name: str | Path | None, changes: Settings, key: str, check: Callable[[Config], None] | None = None
) -> Iterator[tuple["Bench", list[Problem]]]:
    """A run folder's model at its last checkpoint, or a configuration's at step 0, and the problems that `key` names.

    With the training data, the model is ready for gradients.
    """
    gradients = key == "data.train"
    folder = RunFolder(Path(source_name)) if source_name and Path(source_name).is_dir() else None
    settings = folder.settings() if folder else read_settings(source_name)
    other_weights = not changes.keys().isdisjoint(("model", "team.models"))
    own_weights = folder is not None and not other_weights
    exported = folder is not None and own_weights and not gradients and folder.model_is_current()
    if own_weights and changes.get("team.policies") not in (None, settings.get("team.policies", "shared")):
        raise EtudeError("team.policies is how this run was trained, and cannot change here.")
    if "model" in changes:
        settings |= {"team.models": []}
    if folder and exported:
        settings |= _exported(folder, read_inputs(override(settings, changes)))
    inputs = read_inputs(override(settings, changes))
    if check:
        check(inputs.config)
    problems = _required(inputs, key)
    demonstrations, checks = ([], []) if folder or other_weights else _warm_start_data(inputs, None)
    with explained(), preflight(inputs, demonstrations, problems, checks) as cleared:
        problems, checks = cleared.sets

        from etude.trainer import load_checkpoint_weights

        from_checkpoint = folder is not None and own_weights and not exported
        trainable = gradients or from_checkpoint or bool(demonstrations)
        with closing(cleared.load(trainable)) as bench:
            if folder and from_checkpoint:
                load_checkpoint_weights(bench, folder)
            elif demonstrations:
                bench.warm_up(demonstrations, checks)
            yield bench, problems


def _exported(folder: RunFolder, inputs: Inputs) -> Settings:
    """The settings that load a run's model/."""
    settings: Settings = {"model": str(folder.model), "tokenizer": None, "optim.lora_rank": 0}
    if folder.settings().get("team.policies") == "per-role":
        with closing(inputs.referee):
            settings["team.models"] = [str(folder.model / role) for role in inputs.referee.roles]
    return settings


def _required(inputs: Inputs, key: str) -> list[Problem]:
    if inputs.source(key) is not None:
        return inputs.problems(key, "train" if key == "data.train" else "eval")
    if key == "data.train":
        raise EtudeError("No training data is set. Add data.train=FILE, or name a recipe from `etude recipes`.")
    raise EtudeError("No held-out data is set. Add data.eval=FILE.")


def _warm_start_data(inputs: Inputs, bank: list[Problem] | None) -> tuple[Demonstrations, list[Problem]]:
    """The demonstrations, and the problems that `warm_start.until` is measured on."""
    demonstrations = inputs.demonstrations()
    if not (demonstrations and inputs.config.warm_start.until):
        return demonstrations, []
    checks = inputs.problems("warm_start.check_data", "train") or bank or inputs.problems("data.train", "train")
    if not checks:
        raise EtudeError("warm_start.until needs problems to measure on. Set warm_start.check_data or data.train.")
    return demonstrations, checks


@contextmanager
def explained() -> Iterator[None]:
    """The machine's limits, as messages."""
    try:
        yield
    except OSError as error:
        raise unusable(error) from error
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not any(s in str(error) for s in ("out of memory", "allocate memory")):
            raise
        raise EtudeError(
            "Out of memory. Lower optim.micro_batch_tokens or rollout.batch_tokens and run again, "
            "or start a run with optim.lora_rank=16."
        ) from error
