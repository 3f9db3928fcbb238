"""From settings to a finished job. The quickest checks come first, and the model loads last."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from etude.config import Settings, read_settings
from etude.config.sources import override
from etude.errors import EtudeError, brief
from etude.evaluation import subset
from etude.inputs import Inputs, digest, read_inputs, try_rewards
from etude.interrupts import interruptible
from etude.rewards.grader import Grader
from etude.runs.folder import RunFolder
from etude.types import Problem

if TYPE_CHECKING:
    from etude.models.source import ModelSource

Demonstrations = list[tuple[Problem, str]]


def train_job(settings: Settings) -> RunFolder:
    inputs = read_inputs(settings)
    config = inputs.config
    if config.data.train is None:
        raise EtudeError("No training data is set. Add data.train=FILE, or name a recipe from `etude recipes`.")
    bank, held_out = inputs.problems("data.train", "train"), inputs.problems("data.eval", "eval")
    demonstrations, checks = _warm_start_data(inputs, bank)
    digests = {
        "data.train": digest(bank),
        "data.eval": digest(held_out),
        "warm_start.data": digest([problem for problem, _ in demonstrations]),
    }
    folder = RunFolder(Path(config.out))
    with _explained(), interruptible(), closing(inputs.grader()) as grader:
        folder.check_can_continue(config, digests)
        source, (bank, held_out, checks) = _preflight(inputs, grader, demonstrations, bank, held_out, checks)

        from etude.trainer import Trainer
        from etude.workbench import Workbench

        with folder.claimed(config, digests), closing(Workbench(config, source, grader)) as bench:
            trainer = Trainer(bench, folder, bank, subset(held_out, config.eval.problems))
            if not trainer.resume() and demonstrations:
                bench.warm_up(demonstrations, checks)
                trainer.start_from_here()
            trainer.run()
    return folder


def evaluate_job(source_name: str | Path | None, changes: Settings) -> dict[str, Any]:
    """A run folder is evaluated at its last checkpoint, and a configuration at its step 0."""
    folder = RunFolder(Path(source_name)) if source_name and Path(source_name).is_dir() else None
    settings = folder.settings() if folder else read_settings(source_name)
    own_weights = folder is not None and "model" not in changes
    exported = folder is not None and own_weights and folder.model_is_current()
    if folder and exported:
        settings |= {"model": str(folder.model), "tokenizer": None, "optim.lora_rank": 0}
    inputs = read_inputs(override(settings, changes))
    config = inputs.config
    if config.data.eval is None:
        raise EtudeError("No held-out data is set. Add data.eval=FILE.")
    held_out = inputs.problems("data.eval", "eval")
    demonstrations, checks = ([], []) if folder or "model" in changes else _warm_start_data(inputs, None)
    with _explained(), closing(inputs.grader()) as grader:
        source, (held_out, checks) = _preflight(inputs, grader, demonstrations, held_out, checks)

        from etude.trainer import load_checkpoint_weights
        from etude.workbench import Workbench

        from_checkpoint = folder is not None and own_weights and not exported
        with closing(Workbench(config, source, grader, trainable=bool(demonstrations) or from_checkpoint)) as bench:
            if folder and from_checkpoint:
                load_checkpoint_weights(bench, folder)
            elif demonstrations:
                bench.warm_up(demonstrations, checks)
            return bench.evaluate(subset(held_out, config.eval.problems))


def _warm_start_data(inputs: Inputs, bank: list[Problem] | None) -> tuple[Demonstrations, list[Problem]]:
    """The demonstrations, and the problems that `warm_start.until` is measured on."""
    demonstrations = inputs.demonstrations()
    if not (demonstrations and inputs.config.warm_start.until):
        return demonstrations, []
    checks = inputs.problems("warm_start.check_data", "train") or bank or inputs.problems("data.train", "train")
    if not checks:
        raise EtudeError("warm_start.until needs problems to measure on. Set warm_start.check_data or data.train.")
    return demonstrations, checks


def _preflight(
    inputs: Inputs, grader: Grader, demonstrations: Demonstrations, *sets: list[Problem]
) -> tuple["ModelSource", list[list[Problem]]]:
    """Check rewards and prompts. Returns the model's source, and the problems of each set that fit."""
    config = inputs.config
    for problems in filter(None, sets):
        grader.check(problems)

    from etude.models.source import ModelSource
    from etude.warm_start import demonstration
    from etude.workbench import fitting

    source = ModelSource(inputs.source("model"), inputs.source("tokenizer"), config)
    kept = [fitting(problems, source, config) for problems in sets]
    for problem, reply in demonstrations:
        if source.context and source.prompter.overlong(
            problem, source.context - len(reply.encode(errors="replace")) - 1
        ):
            demonstration(problem, reply, source.prompter, source.context)
    if config.reward.check:
        try_rewards(grader, kept[0][0], config.rollout.group, source.prompter.encode_text)
    return source, kept


@contextmanager
def _explained() -> Iterator[None]:
    """The machine's limits, as messages."""
    try:
        yield
    except OSError as error:
        raise EtudeError(f"Cannot use {error.filename or 'a file'}: {error.strerror or brief(error)}.") from error
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not any(s in str(error) for s in ("out of memory", "allocate memory")):
            raise
        raise EtudeError(
            "Out of memory. Lower optim.micro_batch_tokens or rollout.batch_tokens and run again, "
            "or start a run with optim.lora_rank=16."
        ) from error
