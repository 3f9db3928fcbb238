"""The warm start: before step 0, a run of its own imitates `warm_start.data`, in the same loop as any other."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from filelock import FileLock
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from etude.config import Config
from etude.config.schema import WarmStart
from etude.data.digests import digest
from etude.learner.schedule import Schedule
from etude.models.policy import Policy
from etude.models.source import ModelSource
from etude.protocols import Allocator, Callback, Curriculum, Objective
from etude.runs.folder import RunFolder
from etude.runs.report import write_report
from etude.training.demonstrations import demonstration
from etude.training.evaluation import measure, subset
from etude.training.imitation import Imitation, ImitationState
from etude.training.loop import Trainer
from etude.training.methods import Methods
from etude.training.policies import Policies
from etude.training.worker import PolicyWorker
from etude.types import ACTOR, Demonstrations, Problem, Row, Sample, State
from etude.utils.console import note
from etude.utils.files import cache_folder, checksum, discard, replacing, write_text
from etude.utils.seeds import derive_seed

WARMUP_SHARE = 0.02
# Raise it when the same settings would give other weights, so that cached ones are not taken for them.
REVISION = 2
REACHED = {"accuracy": "{:.0%} of sampled answers are right", "reward": "the mean reward of sampled answers is {:.3g}"}


def warm_up(
    policies: Policies,
    demonstrations: Demonstrations,
    checks: list[Problem],
    code: Sequence[Any],
    run: RunFolder | None = None,
) -> None:
    """Run the warm start. Policies of one model start alike, so only the first of them is trained.

    `code` holds the fingerprints of the user's rewards and environments. Without a `run`, nothing is stored to resume.
    """
    settings, trained = policies.config.warm_start, dict[ModelSource, PolicyWorker]()
    checks = subset(checks, settings.check_problems)
    if not policies.learners:
        policies.add_learners(Objective())
    for name, worker in policies.workers.items():
        if (first := trained.setdefault(worker.source, worker)) is not worker:
            worker.load(first.weights())
        else:
            recipe = _recipe(policies, worker, demonstrations, checks, code)
            alone = policies.alone(worker, _as_a_run(policies.config))
            course = Course(settings, partial(_check, policies, worker, checks))
            train = partial(_train, alone, demonstrations, course, recipe, run, name if len(trained) > 1 else "")
            if settings.cache and not worker.policy.is_sharded:
                cached(worker.policy, recipe, train, worker.load)
            else:
                train()
        worker.sync()


def _as_a_run(config: Config) -> Config:
    """The settings of a run that imitates as `warm_start` says, and that evaluates, tracks and averages nothing."""
    own = config.warm_start
    sections = {
        "data": {"train": own.data, "eval": None},
        "imitation": {"use": True, "batch": own.batch, "lr": own.lr},
        "optim": {"average": False},
        "safeguards": {"recover": False},
        "checkpoint": {"keep": 1, "model": False},
    }
    changes = {name: getattr(config, name).model_copy(update=values) for name, values in sections.items()}
    changes |= {"tracker": type(config.tracker)(), "steps": own.steps, "seed": own.seed, "token_limit": None}
    return config.model_copy(update=changes)


def _train(
    alone: Policies, demonstrations: Demonstrations, course: "Course", recipe: str, run: RunFolder | None, part: str
) -> None:
    """Train in the run's `warm_start` folder, or its subfolder `part`, from any checkpoint of the same start."""
    config = alone.config
    whole = repr((recipe, run and run.manifest()["fingerprints"], config.optim, config.objective))
    start = {"warm_start.data": hashlib.sha256(whole.encode()).hexdigest()}
    with TemporaryDirectory() as elsewhere:
        (folder := RunFolder(run.warm_start / part if run else Path(elsewhere))).check_writable(config)
        with folder.locked():
            if folder.checkpoints.exists() and folder.manifest()["data"] != start:
                discard(folder.checkpoints)
            folder.record(config, start, {"is_warm_start": True})
            if until := config.warm_start.until:
                note(f"The warm start ends at warm_start.until = {until:g}, often long before its last step.")
            imitation = GivenReplies(alone, demonstrations)
            methods = Methods(Curriculum(), lambda role: Allocator(), Objective(), {"warm_start": course}, "full")
            trainer = WarmStartTrainer(alone, folder, methods, imitation, imitation.rows, [])
            trainer.saves = bool(run)
            trainer.resume()
            trainer.run()
    imitation.finish()
    alone.learners[ACTOR].recount()


class WarmStartTrainer(Trainer):
    label = "warm start"

    def _save_last_step(self) -> None:
        self._finish_saving()

    def _conclude(self) -> None:
        """The run that follows saves these weights as its step 0, so only the metrics and the report stay."""
        if self._folder.checkpoints.exists():
            discard(self._folder.checkpoints)
        self._folder.write_status("finished")
        write_report(self._folder)


class GivenReplies(Imitation):
    """Imitates these replies in every step, and asks no reward about them."""

    def __init__(self, policies: Policies, demonstrations: Demonstrations) -> None:
        self.rows = [replace(problem) for problem, _ in demonstrations]  # Copies, as a problem may have many replies.
        self._replies = {id(row): reply for row, (_, reply) in zip(self.rows, demonstrations, strict=True)}
        super().__init__(policies, self.rows, None, [])
        self._progress = ImitationState(is_decided=True, end=None)

    def _samples(self, problems: Sequence[Problem]) -> list[Sample]:
        source = self._policies.workers[ACTOR].source
        return [demonstration(row, self._replies[id(row)], source.prompter, source.context) for row in problems]


class Course(Callback):
    """Warms the rate up, and ends the warm start at `warm_start.until`.

    That is a share of right answers or, where `check` gives no accuracy, a mean reward.
    """

    def __init__(self, settings: WarmStart, check: Callable[[], Row]) -> None:
        self._settings, self._check, self.done = settings, check, 0
        self._shares = Schedule(1.0, settings.steps, warmup=int(settings.steps * WARMUP_SHARE))

    def rate_share(self) -> float:
        return self._shares(self.done)

    def on_step(self, metrics: Row) -> bool:
        settings, self.done = self._settings, metrics["step"]
        if not (settings.until and (self.done % settings.check_every == 0 or self.done == settings.steps)):
            return False
        figures = self._check()
        name = "reward" if figures["accuracy"] is None else "accuracy"
        metrics[f"check/{name}"], reached = figures[name], REACHED[name].format(figures[name])
        if has_reached := bool(figures[name] >= settings.until):
            note(f"Warm start: {reached} after {self.done} steps.")
        elif self.done == settings.steps:
            note(f"Warm start: {reached}, short of warm_start.until. Try more warm_start.steps.")
        return has_reached

    def state(self) -> State:
        return {"done": self.done}


def _check(policies: Policies, worker: PolicyWorker, checks: list[Problem]) -> Row:
    """Sample an answer to each problem. It decides where the warm start ends, so `eval`'s settings play no part."""
    worker.sync()
    seed, attempts = derive_seed(policies.config.warm_start.seed, "warm start"), list[Row]()
    play = policies.playing(policies.sampling, seed, worker)
    result = measure(checks, 1, play, policies.make_verdicts().mark, attempts=attempts)
    policies.check_scored(result, attempts, "that warm_start.until is measured on")
    return result


def _recipe(
    policies: Policies, worker: PolicyWorker, demonstrations: Demonstrations, checks: list[Problem], code: Sequence[Any]
) -> str:
    """All that the result depends on, but for the model."""
    config, policy = policies.config, worker.policy
    shown = digest([problem for problem, _ in demonstrations])
    form = (
        demonstration(*demonstrations[0], worker.source.prompter, policy.context).tokens,
        config.data.model_dump(exclude={"train", "eval", "placeholders", "ignore"}),
        policy.dtype,
        config.optim.model_dump(include={"use", "betas", "epsilon", "weight_decay", "max_grad_norm"}),
    )
    team = config.team.use, config.team.turns, config.team.args
    scoring = config.reward, config.environment, config.agent, config.tools, team, code
    stop = (digest(checks), policies.sampling, scoring) if config.warm_start.until else None
    return repr((REVISION, config.warm_start, shown, form, stop))


def cached(policy: Policy, recipe: str, train: Callable[[], None], load: Callable[[State], None]) -> None:
    """Load the result of this `recipe` on these weights, or `train` and store it."""
    # The same weights make another model with, say, another number of heads.
    form = {name: value for name, value in policy.network.config.to_dict().items() if type(value) in (int, float, dict)}
    key = hashlib.sha256(repr((recipe, form)).encode())
    for weight in policy.model.parameters():
        key.update(weight.detach().float().cpu().contiguous().numpy().data)
    file = cache_folder() / f"warm-{key.hexdigest()[:24]}.safetensors"
    recorded = file.with_suffix(".checksum")
    file.parent.mkdir(parents=True, exist_ok=True)
    # Runs that start together wait for the first.
    with FileLock(file.with_suffix(".lock")):
        try:
            if recorded.exists() and recorded.read_bytes() != checksum(file).encode():
                file.unlink()
            load(load_file(file))
            note("Warm start: loaded from the cache.")
        except (FileNotFoundError, SafetensorError):
            note("Warm start: nothing is cached for this model, data, reward and sampling, so it is trained now.")
            train()
            with replacing(file) as partial:
                save_file({name: master.detach() for name, master in policy.masters.items()}, partial)
            write_text(recorded, checksum(file))
