"""`etude train`: check the settings, data and folder, load the model, and run the loop."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from etude.config import Settings
from etude.config.hidden import require_secrets
from etude.errors import EtudeError, explained
from etude.jobs.branching import branch_settings, own_folder, starting_checkpoint
from etude.jobs.identity import judging_code, users_code
from etude.jobs.inputs import Inputs, read_inputs
from etude.jobs.preflight import Cleared, check_replies, preflight
from etude.jobs.resuming import Continuation
from etude.jobs.stored_models import check_bases, keep_dtypes
from etude.jobs.training_data import read_training_data
from etude.runs import checkpoints
from etude.runs.changes import Changed
from etude.runs.folder import RunFolder
from etude.runs.stored import Stored
from etude.runs.trackers import check_installed
from etude.training.evaluation import subset
from etude.utils import plugins
from etude.utils.console import hushed, note
from etude.utils.cores import sharing_cores
from etude.utils.interrupts import interruptible


def train_job(settings: Settings, afresh: bool = False, from_step: int | None = None) -> RunFolder:
    """Train, or resume the run in `out`, from its last checkpoint or `from_step`'s. `afresh` renames that run."""
    with explained(), plugins.loading_once():
        inputs = job_inputs(settings, afresh)
        with interruptible(), _launched(inputs) as inputs:
            folder, data = RunFolder(Path(inputs.config.out)), read_training_data(inputs)
            run = Continuation(folder, inputs, data, users_code(inputs), afresh, from_step)
            if inputs.processes is None or inputs.processes.is_main:
                run.check()  # What can be refused quickly is, before any model is looked for.
                check_installed(inputs.config.tracker.use)
            for warning in data.warnings:
                note(warning)
            with (
                preflight(inputs, data.demonstrations, data.bank, data.held_out, data.checks) as cleared,
                sharing_cores(),
            ):
                _train(run, cleared)
    return folder


def train_beside(settings: Settings) -> RunFolder:
    """Train in the first of `out`, `out`-2, `out`-3 and so on that is free or holds this same job's run."""
    first = own_folder(settings).path
    path, number, has_passed = first, 1, False
    while True:
        is_free = not (path.is_file() or any(path.glob("*")))
        if path == first or is_free or (path / "manifest.json").is_file():
            if has_passed and not RunFolder(path).has_begun():
                note(_new_run(path, settings))
            try:
                return train_job(settings | {"out": path})
            except Changed as error:
                note(error.finding)
                has_passed = True
        path = first.with_name(f"{first.name}-{(number := number + 1)}")


def _new_run(path: Path, settings: Settings) -> str:
    begins = f"A new run begins in {path}"
    if origin := settings.get("start_from"):
        return f"{begins}, from the weights of {origin}."
    if isinstance(settings.get("model"), str | Path | None):
        return f"{begins}, from the base model. To keep what an earlier run learned, give it as `start_from`."
    return (
        f"{begins}, from the model object as it is now, with whatever an earlier run taught it. "
        "To start untrained, load the model again."
    )


def job_inputs(settings: Settings, afresh: bool = False) -> Inputs:
    """A training job's inputs, with the settings that a branch inherits and that a resumed run keeps."""
    settings = branch_settings(settings)
    folder = own_folder(settings)
    inputs = read_inputs(settings if afresh else folder.as_begun(settings))
    if not afresh and folder.has_begun() and not folder.manifest()["settings"].get("rollout.distinct"):
        inputs.forgo_search()
    require_secrets(inputs.config)
    if inputs.config.team.swap:
        raise EtudeError("team.swap is for `etude eval RUN team.swap=true`, not for training.")
    return inputs


def _train(run: Continuation, cleared: Cleared) -> None:
    from etude.training.imitation import Imitation
    from etude.training.loop import Trainer
    from etude.training.methods import make_methods, make_objective
    from etude.training.optimizing import check_optimizer
    from etude.training.planning import check_memory, workloads_of
    from etude.training.state import load_checkpoint_weights
    from etude.training.storage import check_storage
    from etude.training.warm_start import warm_up

    inputs, folder, config, demonstrations = run.inputs, run.folder, run.inputs.config, run.data.demonstrations
    bank, held_out, checks = cleared.sets
    is_main = inputs.processes is None or inputs.processes.is_main
    is_finished = run.is_finished()
    if is_finished and not Stored(folder).has_checkpoint:
        run.check_models(cleared.sources)
        return note(f"This run has finished, at step {folder.model_step()}. The model is in {folder.model}.")
    if folder.has_begun() and not run.afresh:
        keep_dtypes(folder, cleared.sources)
    check_optimizer(config, cleared.sources[0].device)
    check_memory(config, workloads := workloads_of(config, cleared.sources))
    if not is_main:
        objective = make_objective(config, inputs.source, bank, cleared.sources)
        with closing(cleared.load(True)) as policies:
            policies.add_learners(objective)
            return policies.processes.serve()
    if not is_finished:
        check_storage(config, workloads, folder, bool(held_out), run.afresh)
    is_new = run.afresh or not checkpoints.steps(folder.checkpoints)
    grade, found = check_replies(inputs, cleared, is_new) if config.imitation.use else (None, [])
    if is_new and (found or config.only_imitates):
        inputs.forgo_search()
    if is_new and config.rollout.distinct:
        note(
            f"Each {'move' if config.team.use else 'problem'} gets up to {config.rollout.group} different replies, so "
            "that rare right ones are found. rollout.distinct=false draws them independently."
        )
    methods = make_methods(config, inputs.source, bank, cleared.sources)
    if origin := starting_checkpoint(config.start_from) if is_new else None:
        check_bases(origin.folder, (source for source in cleared.sources if not source.is_callers))
    with run.claimed(cleared.sources, methods.allocation), closing(cleared.load(True)) as policies:
        policies.add_learners(methods.objective)
        policies.begin()
        imitation = Imitation(policies, bank, grade, found)
        trainer = Trainer(policies, folder, methods, imitation, bank, subset(held_out, config.eval.problems))
        if not trainer.resume() and (origin or demonstrations):
            if origin:
                load_checkpoint_weights(policies, origin)
            if demonstrations:
                warm_up(policies, demonstrations, checks, judging_code(run.code), folder)
            trainer.start_from_here()
        try:
            trainer.run()
        except KeyboardInterrupt:
            policies.processes.shut_down()  # A launcher also sends that signal when another process has died.
            raise
        policies.processes.shut_down()


@contextmanager
def _launched(inputs: Inputs) -> Iterator[Inputs]:
    """Join the processes that `torchrun` or `accelerate launch` started, if one did. Only the main one prints."""
    if os.environ.get("ACCELERATE_MIXED_PRECISION") == "fp8":
        raise EtudeError("Etude does not train in fp8. Launch it with --mixed_precision bf16, fp16 or no.")
    if os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true":
        raise EtudeError("Etude does not use DeepSpeed. Launch it without, and shard with optim.parallel=fsdp.")
    if "LOCAL_RANK" not in os.environ or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield inputs
        return
    from etude.utils.distributed import joined_process_group

    with joined_process_group(inputs.config.device) as processes, hushed(not processes.is_main):
        yield replace(inputs, processes=processes)
