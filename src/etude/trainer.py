"""The training loop."""

import time
from dataclasses import asdict, dataclass, replace

from transformers import set_seed

from etude.bench import Bench, Player
from etude.console import note
from etude.credit import credit
from etude.errors import EtudeError
from etude.interrupts import uninterrupted
from etude.learner.learner import Learner, joined, saved_weights
from etude.learner.objectives import OBJECTIVES
from etude.learner.optimizer import Optimizer, Schedule
from etude.learner.scoring import Scorer
from etude.methods import make_allocator, needs_log_ratios
from etude.runs import checkpoints
from etude.runs.choices import choice_rows
from etude.runs.folder import RunFolder
from etude.runs.metrics import SignalWatch, Timed, batch_metrics, sample_rows
from etude.runs.progress import Progress
from etude.runs.report import write_report
from etude.seeds import derive_seed
from etude.types import Curriculum, Problem, Row, State, Stateful, rollouts_of


@dataclass
class Tally:
    step: int = 0
    tokens: int = 0
    seconds: float = 0.0
    unwritten: Row | None = None
    """The last step's metrics, while they wait for its evaluation."""


class Trainer:
    def __init__(
        self, bench: Bench, folder: RunFolder, curriculum: Curriculum, bank_size: int, held_out: list[Problem]
    ) -> None:
        config = self._config = bench.config
        self._bench = bench
        self._folder = folder
        self._bank_size = bank_size
        self._held_out = held_out
        self._objective = replace(
            OBJECTIVES[config.objective.use],
            **config.objective.model_dump(include={"kl", "clip_low", "clip_high"}, exclude_none=True),
        )
        self._curriculum = curriculum
        self._collector = bench.collector(make_allocator(config))
        self._learners = {name: self._make_learner(player) for name, player in bench.players.items()}
        self._watch = SignalWatch()
        self._parts: dict[str, Stateful] = {
            **{_part(name): learner for name, learner in self._learners.items()},
            "curriculum": self._curriculum,
            **self._collector.parts,
            "signal": self._watch,
        }
        self._tally = Tally(unwritten={"step": 0, "reward": None, "tokens": 0, "seconds": 0.0} if held_out else None)
        self._saved: Tally | None = None
        self._whole: dict[str, State] | None = self._states()
        """The state after the last whole step. None during an update, when there is none."""

    def _step(self) -> None:
        config, tally = self._config, self._tally
        set_seed(derive_seed(config.seed, "step", tally.step) % 2**32)  # For rewards that draw random numbers.
        context = self._bench.context
        context.step, context.epoch = tally.step, self._collector.drawn / self._bank_size
        started = time.perf_counter()

        draw, observe = Timed(self._curriculum.draw), Timed(self._curriculum.observe)
        groups = self._collector.collect(draw)
        collected = time.perf_counter()
        with uninterrupted():
            self._whole = None
            samples = credit(groups, self._objective.baseline, config.objective.mask_truncated)
            updates = {
                name: learner.update([sample for sample in samples if sample.policy == name])
                for name, learner in self._learners.items()
            }
            update = joined(updates)
            self._sync()
            observe(groups, update)

            ended = time.perf_counter()
            tally.step += 1
            tally.tokens += sum(len(rollout.tokens) for rollout in rollouts_of(groups))
            tally.seconds += ended - started
            tally.unwritten = (
                {"step": tally.step, "tokens": tally.tokens, "seconds": tally.seconds}
                | batch_metrics(groups)
                | update.metrics
                | self._collector.take_metrics()
                | dict(self._curriculum.metrics)
                | {"sample_seconds": collected - started, "update_seconds": ended - collected}
                | {"curriculum/seconds": draw.seconds + observe.seconds}
            )
            self._folder.samples.append(sample_rows(tally.step, groups, config.checkpoint.samples))
            self._folder.choices.append(choice_rows(tally.step, groups))
            self._folder.transcripts.append([{"step": tally.step} | row for row in self._collector.transcripts()])
            self._watch.observe(tally.unwritten, config.objective.mask_truncated)
            self._whole = self._states()

    def run(self) -> None:
        config, tally = self._config, self._tally
        try:
            with Progress("step", tally.step, config.steps) as progress:
                self._close_step(progress)
                while not config.is_over(tally.step, tally.tokens):
                    self._step()
                    self._close_step(progress)
        except (KeyboardInterrupt, EtudeError, MemoryError, RuntimeError):
            if self._whole and tally.step:
                self._save()
                note(f"Saved step {tally.step}. The same command resumes from there.")
            raise
        self._save()
        with uninterrupted():
            if not self._folder.model_is_current():
                self._folder.write_model(tally.step, self._bench.export)
            write_report(self._folder)
        note(f"Finished step {tally.step}. The model is in {self._folder.model}, and the report beside it.")

    def _close_step(self, progress: Progress) -> None:
        """Evaluate if that is due, write the step's row, and save if that is due."""
        config, tally = self._config, self._tally
        if (row := tally.unwritten) is None:
            return
        first_or_last = tally.step == 0 or config.is_over(tally.step, tally.tokens)
        if self._held_out and (first_or_last or _due(tally.step, config.eval.every)):
            set_seed(derive_seed(config.seed, "eval", tally.step) % 2**32)
            result = self._bench.evaluate(self._held_out)
            wanted = [name for name in result if name not in ("problems", "samples", "temperature", "pass@1")]
            row = row | {f"eval_{name}": result[name] for name in wanted}
        with uninterrupted():
            self._folder.metrics.append([row])
            tally.unwritten = None
        progress.show_row(row)
        if tally.step and _due(tally.step, config.checkpoint.every):
            self._save()

    def resume(self) -> bool:
        """Take up the last checkpoint, if there is one, and drop the rows that were written after it."""
        states = checkpoints.load_latest(self._folder.checkpoints)
        self._folder.rewind(states["logs"] if states else {})
        if states is None:
            return False
        for name, part in self._parts.items():
            part.restore(states[name])
        self._sync()
        self._tally = Tally(**states["tally"])
        self._saved, self._whole = replace(self._tally), self._states()
        if self._tally.step >= self._config.steps:
            note("This run has done all its steps. Raise `steps` to extend it.")
        elif self._config.is_over(self._tally.step, self._tally.tokens):
            note("This run has generated all its tokens. Raise `token_limit` to extend it.")
        else:
            note(f"Resuming from step {self._tally.step}.")
        return True

    def start_from_here(self) -> None:
        """The weights as they are now are step 0."""
        for learner in self._learners.values():
            learner.anchor()
        self._whole = self._states()
        self._save()

    def _sync(self) -> None:
        for name, learner in self._learners.items():
            self._bench.players[name].engine.sync(learner.version)

    def _states(self) -> dict[str, State]:
        return {name: part.state() for name, part in self._parts.items()}

    def _save(self) -> None:
        if self._saved == self._tally or self._whole is None:
            return
        with uninterrupted():
            states = self._whole | {"tally": asdict(self._tally), "logs": self._folder.flush()}
            checkpoints.save(self._folder.checkpoints, self._tally.step, states, self._config.checkpoint.keep)
            self._saved = replace(self._tally)

    def _make_learner(self, player: Player) -> Learner:
        bench, optim = self._bench, self._config.optim
        return Learner(
            player.policy,
            self._objective,
            Scorer(player.policy, bench.sampling.temperature, player.micro_batch_tokens),
            Optimizer(player.policy, (optim.betas[0], optim.betas[1]), optim.weight_decay, optim.max_grad_norm),
            Schedule(optim.lr or 0.0, self._config.steps, optim.schedule, optim.warmup_steps),
            bench.sampling.max_tokens,
            optim.epochs,
            optim.minibatches,
            measures_change=needs_log_ratios(self._config),
        )


def load_checkpoint_weights(bench: Bench, folder: RunFolder) -> None:
    states = checkpoints.load_latest(folder.checkpoints)
    if states is None:
        raise EtudeError(f"{folder.path} has no checkpoint yet.")
    for name, player in bench.players.items():
        if _part(name) not in states:
            raise EtudeError(f"{folder.path} has no policy '{name}'. Keep its team.policies and team.use.")
        player.policy.load(saved_weights(states[_part(name)]))
        player.engine.sync(states[_part(name)]["version"])
    note(f"Using the checkpoint of step {states['tally']['step']}.")


def _part(policy: str) -> str:
    return f"learner.{policy}"


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
