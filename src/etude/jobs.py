"""From settings to a finished job. The quickest checks come first, and the model loads last."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from etude.config import Config, Settings, read_settings
from etude.config.sources import override
from etude.console import hushed, note
from etude.data.overlap import overlap
from etude.errors import EtudeError, brief, unusable
from etude.evaluation import subset
from etude.inputs import Inputs, digest, read_inputs, running_digests
from etude.interrupts import interruptible
from etude.preflight import Demonstrations, preflight
from etude.runs.folder import RunFolder
from etude.runs.trackers import check_installed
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
    with explained(), interruptible(), _launched(inputs) as inputs:
        return _train(inputs)


def _train(inputs: Inputs) -> RunFolder:
    config, data = inputs.config, read_training_data(inputs)
    demonstrations, digests = data.demonstrations, data.digests()
    folder, leads = RunFolder(Path(config.out)), inputs.crew is None or inputs.crew.leads
    if leads:
        folder.check_can_continue(config, digests, data.began_as)
        check_installed(config.tracker.use)
    shown = [problem for problem, _ in demonstrations]
    # A team's rows need not differ in their prompts.
    warnings = [] if config.team.use else overlap(data.held_out, {"data.train": data.bank, "warm_start.data": shown})
    for warning in warnings:
        note(warning)
    with preflight(inputs, demonstrations, data.bank, data.held_out, data.checks) as cleared:
        if not leads:
            with closing(cleared.load(True)) as bench:
                bench.crew.serve()
            return folder
        bank, held_out, checks = cleared.sets

        from etude.methods import make_curriculum
        from etude.trainer import Trainer

        curriculum = make_curriculum(config, bank)
        with folder.claimed(config, digests, data.began_as, warnings), closing(cleared.load(True)) as bench:
            bench.begin()
            trainer = Trainer(bench, folder, curriculum, len(bank), subset(held_out, config.eval.problems))
            if not trainer.resume() and demonstrations:
                bench.warm_up(demonstrations, checks)
                trainer.start_from_here()
            trainer.run()
            bench.crew.dismiss()
    return folder


@contextmanager
def _launched(inputs: Inputs) -> Iterator[Inputs]:
    """With the crew that `torchrun` or `accelerate launch` started, if one did. Only its leader speaks."""
    if os.environ.get("ACCELERATE_MIXED_PRECISION") in ("fp16", "fp8"):
        raise EtudeError("Etude trains in bf16 or fp32. Launch it with --mixed_precision bf16 or no.")
    if os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true":
        raise EtudeError("Etude does not use DeepSpeed. Launch it without, and shard with optim.parallel=fsdp.")
    if "LOCAL_RANK" not in os.environ or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield inputs
        return
    from etude.crew import assembled

    with assembled(inputs.config.device) as crew, hushed(not crew.leads):
        yield replace(inputs, crew=crew)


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
    if asked := [key for key in changes if key.startswith("engine.")]:
        raise EtudeError(f"{asked[0]} is for training. This command samples in its own process.")
    settings = {key: value for key, value in settings.items() if not key.startswith("engine.")}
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
    except EtudeError:
        raise
    except Exception as error:
        if "(os error " in str(error):  # From safetensors or tokenizers.
            raise EtudeError(f"Cannot write a file ({brief(error)}). Is the disk full?") from error
        if not isinstance(error, MemoryError) and not any(
            s in str(error) for s in ("out of memory", "allocate memory")
        ):
            raise
        raise EtudeError(
            "Out of memory. Lower optim.micro_batch_tokens or rollout.batch_tokens and run again, "
            "with optim.gradient_checkpointing=true if need be, or start a run with optim.lora_rank=16."
        ) from error
