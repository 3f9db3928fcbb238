"""`etude train`: check the settings, data and folder, load the model, and run the loop."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from etude.config import Settings
from etude.config.hidden import require_secrets
from etude.config.sources import override
from etude.console import hushed, note
from etude.cores import sharing_cores
from etude.errors import EtudeError, explained
from etude.interrupts import interruptible
from etude.jobs.inputs import Inputs, read_inputs
from etude.jobs.preflight import preflight
from etude.jobs.training_data import read_training_data
from etude.runs import checkpoints
from etude.runs.folder import RunFolder
from etude.runs.stored import Stored
from etude.runs.trackers import check_installed
from etude.training.evaluation import subset


def _branching(settings: Settings) -> Settings:
    """A run that starts from another's checkpoint and names no model takes all that it does not set from there."""
    origin = settings.get("start_from")
    if not isinstance(origin, str | Path) or settings.get("model") or settings.get("team.models"):
        return settings
    inherited = Stored.at(origin).folder.settings()
    return override({key: value for key, value in inherited.items() if key != "out"}, settings)


def train_job(settings: Settings) -> RunFolder:
    with explained():
        settings = _branching(settings)
        inputs = read_inputs(RunFolder(Path(read_inputs(settings).config.out)).continuing(settings))
    require_secrets(inputs.config)
    if inputs.config.team.swap:
        raise EtudeError("team.swap is for `etude eval RUN team.swap=true`, not for training.")
    with explained(), interruptible(), _launched(inputs) as inputs:
        return _train(inputs)


def _train(inputs: Inputs) -> RunFolder:
    config, data = inputs.config, read_training_data(inputs)
    demonstrations, digests = data.demonstrations, data.fingerprints()
    folder, is_main = RunFolder(Path(config.out)), inputs.processes is None or inputs.processes.is_main
    if is_main:
        folder.check_can_continue(config, digests)
        check_installed(config.tracker.use)
    origin = _origin(config.start_from, folder) if config.start_from else None
    warnings = data.warnings
    for warning in warnings:
        note(warning)
    with preflight(inputs, demonstrations, data.bank, data.held_out, data.checks) as cleared, sharing_cores():
        bank, held_out, checks = cleared.sets

        from etude.training.loop import Trainer
        from etude.training.methods import make_methods, make_objective
        from etude.training.planning import check_memory
        from etude.training.state import load_checkpoint_weights

        check_memory(config, cleared.sources)
        if not is_main:
            objective = make_objective(config, inputs.source, bank, cleared.sources)
            with closing(cleared.load(True)) as policies:
                policies.add_learners(objective)
                policies.processes.serve()
            return folder
        methods = make_methods(config, inputs.source, bank, cleared.sources)
        with folder.claimed(config, digests, None, warnings), closing(cleared.load(True)) as policies:
            policies.add_learners(methods.objective)
            policies.begin()
            trainer = Trainer(policies, folder, methods, bank, subset(held_out, config.eval.problems))
            if not trainer.resume() and (origin or demonstrations):
                if origin:
                    load_checkpoint_weights(policies, origin)
                else:
                    policies.warm_up(demonstrations, checks)
                trainer.start_from_here()
            try:
                trainer.run()
            except KeyboardInterrupt:
                policies.processes.shut_down()  # A launcher also sends that signal when another process has died.
                raise
            policies.processes.shut_down()
    return folder


def _origin(path: str, folder: RunFolder) -> Stored | None:
    """The checkpoint to branch from. A run that has one of its own no longer needs it."""
    if checkpoints.steps(folder.checkpoints):
        return None
    origin = Stored.at(path)
    if origin.is_best:
        raise EtudeError(f"start_from takes a run or a checkpoint. To start from its best model, set model={path}.")
    return origin


@contextmanager
def _launched(inputs: Inputs) -> Iterator[Inputs]:
    """With the processes that `torchrun` or `accelerate launch` started, if one did. Only the main one speaks."""
    if os.environ.get("ACCELERATE_MIXED_PRECISION") == "fp8":
        raise EtudeError("Etude does not train in fp8. Launch it with --mixed_precision bf16, fp16 or no.")
    if os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true":
        raise EtudeError("Etude does not use DeepSpeed. Launch it without, and shard with optim.parallel=fsdp.")
    if "LOCAL_RANK" not in os.environ or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield inputs
        return
    from etude.distributed import joined_process_group

    with joined_process_group(inputs.config.device) as processes, hushed(not processes.is_main):
        yield replace(inputs, processes=processes)
