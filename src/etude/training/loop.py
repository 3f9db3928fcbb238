"""The training loop."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from accelerate.utils import set_seed

from etude.algorithms.credit import credit, weighed
from etude.algorithms.shaping import shaped_rewards
from etude.errors import EtudeError, brief
from etude.protocols import Objective
from etude.rollout.batches import Batch, Collector
from etude.rollout.queue import BatchQueue
from etude.runs.choices import choice_rows
from etude.runs.conclusion import conclude
from etude.runs.events import AT_END, IMITATED, TRIAL_TOKENS, WENT_BACK
from etude.runs.folder import RunFolder
from etude.runs.metrics import batch_metrics, sample_rows, source_metrics
from etude.runs.report import write_report
from etude.runs.summary import closing_facts
from etude.runs.suspects import suspect_rows
from etude.training.callbacks import Callbacks
from etude.training.evaluation import store_evaluation
from etude.training.imitation import Imitation
from etude.training.methods import Methods
from etude.training.policies import Policies
from etude.training.recovery import Recovery
from etude.training.state import CALLBACK, RunState
from etude.training.watch import Watch
from etude.training.writing import BackgroundWriter
from etude.types import Group, Problem, Row, Stateful, Update, rollouts_of
from etude.utils.console import note
from etude.utils.interrupts import uninterrupted
from etude.utils.seeds import derive_seed

UNLOGGED_RESULTS = ("problems", "samples", "temperature", "pass@1", "judge", "graded", "gives_acc")


class Trainer:
    label = "step"
    """What the progress bar counts."""
    saves = True
    """Whether it writes checkpoints."""

    def __init__(
        self,
        policies: Policies,
        folder: RunFolder,
        methods: Methods,
        imitation: Imitation,
        bank: list[Problem],
        held_out: list[Problem],
    ) -> None:
        config = self._config = policies.config
        self._policies, self._folder, self._bank, self._held_out = policies, folder, bank, held_out
        self._curriculum, self._objective, self._imitation = methods.curriculum, methods.objective, imitation
        self._callbacks = Callbacks(methods.callbacks)
        self._runner = policies.training_runner()
        collector = Collector(config, self._curriculum, self._runner, methods.allocator_for, policies.take_logged)
        self._queue = BatchQueue(collector.collect, self._enter_batch, config.engine.depth)
        self._epochs: dict[int, float] = {}
        """How far through the data the run was when each batch in the queue began."""
        self._watch = Watch(policies, bank, held_out, self._objective.needs_rewards)
        self._latest: list[Group] | None = None
        """The groups of the latest update, if this process made it."""
        self._writer = BackgroundWriter(next(iter(policies.workers.values())).policy)
        self._unannounced: Path | None = None
        """A checkpoint that is being written, and that a callback is to hear of."""
        recovery = Recovery(policies, bank, folder.fallback, self._writer, lambda: self._state.saved_tensors())
        self._recovery = recovery if config.safeguards.recover else None
        parts: dict[str, Stateful] = {"curriculum": self._curriculum, "objective": self._objective}
        parts |= {"imitation": imitation} if config.imitation.use else {}
        parts |= collector.parts | {"signal": self._watch} | ({"recovery": self._recovery} if self._recovery else {})
        parts |= {CALLBACK + name: callback for name, callback in methods.callbacks.items()}
        self._state: RunState = RunState(folder, policies, parts, self._writer)
        if held_out and (config.eval.at_start or not config.steps):
            self._state.tally.unwritten = {"step": 0, "reward": None, "tokens": 0, "seconds": 0.0}
        self._stopped = False

    def run(self) -> None:
        with self._running():
            self._close_step()
            while not self._is_over:
                self._step()
                self._close_step()  # Evaluate, call the callbacks, log, and save.

    def _step(self) -> None:
        step, started = self._state.tally.step, time.perf_counter()
        batch = self._demonstrations(step) or self._rollouts(step)
        started += self._prepare(batch)
        sampled = time.perf_counter()
        with uninterrupted():
            with self._state.updating() as before:
                update = self._imitate(batch) if batch.demonstrations else self._learn(batch)
            with self._recording(batch, update, started, sampled, before):
                self._follow(batch, update)  # The engine takes the new weights, and the curriculum learns.

    def _demonstrations(self, step: int) -> Batch | None:
        """The step's batch of the rows' own replies, while the run imitates."""
        if self._imitation.end is None or not step:
            self._enter_batch(step, is_new=True)
        samples = self._imitation.take(step)
        return Batch([], {IMITATED: len(samples)}, [], demonstrations=samples) if samples else None

    def _rollouts(self, step: int) -> Batch:
        """The curriculum draws problems, the runner plays them, and the allocator thins the rollouts."""
        if step and step == self._imitation.end:  # Imitation has made the weights that the rest is measured from.
            self._writer.before_update()
            self._imitation.finish()
            self._anchor()
            if self._recovery:
                self._recovery.restart(step)
        batch = self._queue.take(step)
        self._queue.sample_ahead(step, self._last_before_pause(batch))
        return batch

    def _prepare(self, batch: Batch) -> float:
        """Check the batch and finish saving. Returns the seconds of saving, which are no part of the step's."""
        self._policies.undo_cuts(batch.groups)
        is_last = self._ends_with(batch)
        if not batch.demonstrations:
            self._watch.check(batch.groups, is_last)
        started = time.perf_counter()
        self._announce()
        if is_last and self._recovery and not batch.demonstrations:
            self._recovery.before_last_update(self._state.tally.step)
        self._writer.before_update()
        self._latest = batch.groups
        return time.perf_counter() - started

    def _ends_with(self, batch: Batch) -> bool:
        tally = self._state.tally
        return self._config.is_over(tally.step + 1, tally.tokens + batch.tokens)

    def _imitate(self, batch: Batch) -> Update:
        return self._imitation.learn(self._state.tally.step, batch.demonstrations, self._callbacks.rate_share())

    def _learn(self, batch: Batch) -> Update:
        """The objective gives the rollouts their advantages, and the loss."""
        self._callbacks.on_batch(batch.groups)
        if self._recovery:
            self._recovery.observe(batch.groups, self._state.tally.step, self._at_checkpoint)
            self._writer.before_update()
        settings, gaps = self._config.objective, {}
        if settings.kl and settings.kl_form == "reward":
            unweighted = credit(batch.groups, Objective(), settings.mask_truncated)
            gaps = self._policies.reference_gaps(unweighted)
            tokens = sum(len(sample.logprobs) for sample in unweighted)
            batch.metrics["kl"] = sum(gaps.values()) / tokens if tokens else None
        penalties = {rollout: settings.kl * gap for rollout, gap in gaps.items()}
        rewards = shaped_rewards(batch.groups, settings.reward_clip, penalties)
        samples = credit(batch.groups, self._objective, settings.mask_truncated, rewards)
        samples = weighed(batch.groups, samples, self._objective)
        share = self._callbacks.rate_share()
        for learner in self._policies.learners.values():
            learner.scale_rate(share)
        update = self._policies.update(samples)
        self._policies.average(is_noisy=any(rollout.is_distinct for rollout in rollouts_of(batch.groups)))
        return replace(update, metrics=update.metrics | dict(self._objective.metrics))

    def _sync(self) -> None:
        if self._config.engine.url:
            self._queue.drain_server()
        self._policies.sync()

    def _follow(self, batch: Batch, update: Update) -> None:
        if batch.demonstrations:  # Nothing samples until an evaluation, or the end of imitation.
            return
        self._sync()
        started = time.perf_counter()
        self._curriculum.observe(batch.groups, update)
        batch.metrics["curriculum/seconds"] += time.perf_counter() - started

    def _enter_batch(self, step: int, is_new: bool) -> None:
        if is_new:
            set_seed(derive_seed(self._config.seed, "step", step) % 2**32)  # For rewards that draw random numbers.
            self._epochs[step] = self._runner.opened / len(self._bank)
        context = self._policies.context
        context.step, context.epoch = self._updates_before(step), self._epochs[step]

    def _updates_before(self, step: int) -> int:
        """The `global_step` that rewards see. It counts updates if `optim.updates` is set, as in TRL."""
        optim = self._config.optim
        return min(optim.updates, step * optim.epochs * optim.minibatches) if optim.updates else step

    def _last_before_pause(self, batch: Batch) -> int:
        """The last step to sample ahead for, so that no batch is in flight at a checkpoint or at the end."""
        config, tally = self._config, self._state.tally
        if self._ends_with(batch):
            return tally.step
        every = config.checkpoint.every or config.steps
        return min(config.steps, (tally.step // every + 1) * every) - 1

    @contextmanager
    def _recording(self, batch: Batch, update: Update, started: float, sampled: float, before: Row) -> Iterator[None]:
        """Record the step after the block. If that fails, the step still counts, with the curriculum of `before`."""
        try:
            yield
        except Exception:
            if self._policies.processes.size == 1:
                self._record(batch, update, sampled - started, time.perf_counter() - sampled)
                self._state.finish_step(before, ["curriculum"])
            raise
        self._record(batch, update, sampled - started, time.perf_counter() - sampled)
        self._state.finish_step(before)

    def _record(self, batch: Batch, update: Update, sample_seconds: float, update_seconds: float) -> None:
        config, tally = self._config, self._state.tally
        self._policies.set_verdicts(batch.groups)
        row = (
            batch_metrics(batch.groups)
            | source_metrics(batch.groups)
            | update.metrics
            | batch.metrics
            | self._imitation.take_metrics()
            | dict(self._curriculum.metrics)
            | self._policies.verdicts.metrics
        )
        if config.engine.depth:
            versions = [rollout.version for rollout in rollouts_of(batch.groups) if rollout.weight]
            row["staleness"] = tally.step - statistics.fmean(versions) if versions else None
        del self._epochs[tally.step]
        tally.step += 1
        tally.tokens += batch.tokens
        tally.seconds += sample_seconds + update_seconds
        totals = {"step": tally.step, "tokens": tally.tokens, "seconds": tally.seconds}
        tally.unwritten = totals | row | totals | {"sample_seconds": sample_seconds, "update_seconds": update_seconds}
        folder = self._folder
        folder.add_examples(folder.samples, sample_rows(tally.step, batch.groups, config.checkpoint.samples))
        folder.choices.append(choice_rows(tally.step, batch.groups))
        folder.add_examples(folder.transcripts, [{"step": tally.step} | each for each in batch.transcripts])
        if not batch.demonstrations:
            tally.unwritten |= self._watch.observe(batch.groups, tally.unwritten)

    def _close_step(self) -> None:
        """Undo any damage, evaluate, call the callbacks, write the step's row, and save."""
        config, tally = self._config, self._state.tally
        self._recover()
        if self._is_over:
            self._recover_at_end()
        if tally.unwritten is None:
            return
        row = dict(tally.unwritten)
        if (
            tally.step == 0
            or self._callbacks.wants_evaluation(row)
            or self._is_over
            or _due(tally.step, config.eval.every)
        ):
            row |= self._evaluate()
        if tally.step and self._callbacks.on_step(row) and not self._is_over:
            self._stopped = row["stopped"] = True
            self._queue.close()
            self._watch.check_end(self._latest or [])
            if outcome := self._recover_at_end():
                row = {name: value for name, value in row.items() if not name.startswith(("eval_", "eval/"))} | outcome
            row |= {} if "eval_accuracy" in row else self._evaluate()
        with uninterrupted():
            self._folder.metrics.append([row])
            tally.unwritten = None
            self._state.take_snapshot(CALLBACK)
        self._callbacks.on_log(row)
        self._state.take_snapshot(CALLBACK)
        if (tally.step and self._callbacks.wants_checkpoint()) or self._at_checkpoint:
            self._save()

    def _evaluate(self) -> Row:
        if not self._held_out:
            return {}
        if self._policies.has_average:
            self._writer.before_update()
        if self._policies.has_average or IMITATED in (self._state.tally.unwritten or {}):
            self._sync()
        with self._policies.averaged():
            return self._evaluate_as_is()

    def _evaluate_as_is(self) -> Row:
        set_seed(derive_seed(self._config.seed, "eval", self._state.tally.step) % 2**32)
        step, attempts = self._state.tally.step, list[Row]()
        self._policies.context.step = self._updates_before(step)
        result = self._policies.evaluate(self._held_out, attempts)
        if not self._config.steps:
            self._policies.check_scored(result, attempts, "to the held-out problems")
        sets = {f"eval/{name}/": figures for name, figures in result.pop("sets", {}).items()}
        row = {
            prefix + name: value
            for prefix, figures in ({"eval_": result} | sets).items()
            for name, value in figures.items()
            if name not in UNLOGGED_RESULTS
        }
        with uninterrupted():
            store_evaluation(self._folder, step, attempts, self._config.start_from)
            if self._config.checkpoint.best and not self._config.only_imitates:
                self._folder.keep_if_best(row | {"step": step}, self._policies.export)
        return row | self._policies.verdicts.metrics

    def _recover(self) -> None:
        """Undo any damage, but not while batches from the present weights are in flight."""
        tally = self._state.tally
        if self._recovery and tally.unwritten and not self._queue:
            self._review(partial(self._recovery.review, tally.step, self._at_checkpoint))

    def _recover_at_end(self) -> Row:
        tally, recovery = self._state.tally, self._recovery
        if not (recovery and tally.step and tally.unwritten) or tally.unwritten.keys() & {WENT_BACK, IMITATED}:
            return {}
        if not (self._objective.needs_rewards or tally.unwritten["reward"]):
            return {}  # There is no reward to tell damage by.
        return self._review(
            lambda: (outcome := recovery.review_end(tally.step, self._latest)) and outcome | {AT_END: 1}
        )

    def _review(self, review: Callable[[], Row]) -> Row:
        """Run one of recovery's reviews, and add what it did and cost to the step's row. Returns those entries."""
        tally, started = self._state.tally, time.perf_counter()
        with uninterrupted():
            if (outcome := review()) and tally.unwritten:
                tally.tokens += outcome[TRIAL_TOKENS]
                tally.seconds += time.perf_counter() - started
                outcome |= {"tokens": tally.tokens, "seconds": tally.seconds}
                tally.unwritten = tally.unwritten | outcome
                self._state.weights_replaced |= WENT_BACK in outcome
                self._state.take_snapshot()
        return outcome

    @property
    def _is_over(self) -> bool:
        return self._stopped or self._config.is_over(self._state.tally.step, self._state.tally.tokens)

    @property
    def _at_checkpoint(self) -> bool:
        return self.saves and self._state.tally.step > 0 and _due(self._state.tally.step, self._config.checkpoint.every)

    def _save(self) -> None:
        """Begin a checkpoint, which is written while the next batch is sampled, or longer."""
        self._announce()
        with uninterrupted():
            if (path := self._state.save(self._config.checkpoint.model)) and self._callbacks.hear_of_checkpoints:
                self._unannounced = path
        self._folder.write_suspects(suspect_rows(self._curriculum))

    def _announce(self) -> None:
        """Tell the callbacks of a checkpoint once it is whole, and before the weights move on from it."""
        if self._unannounced:
            self._writer.wait()
            path, self._unannounced = self._unannounced, None
            if path.is_dir():  # Its write may have failed in an earlier wait.
                self._callbacks.on_checkpoint(self._state.tally.step, path)

    def _finish_saving(self) -> None:
        self._writer.wait()
        self._announce()

    @contextmanager
    def _running(self) -> Iterator[None]:
        """Wrap the loop. At its end this writes the model, and after a fault it saves the last whole step."""
        tally = self._state.tally
        with closing(self._callbacks):
            try:
                self._folder.write_status("running")
                if tally.step:  # The page must not go on saying that the run has stopped.
                    write_report(self._folder)
                with closing(self._queue), self._callbacks.logging(self._config, self._folder, tally.step, self.label):
                    if self._recovery:
                        self._recovery.store(tally.step)
                        self._state.take_snapshot()
                    yield
                self._save_last_step()
            except BaseException as error:
                # The first fault is the one that is told, even if a launcher's signal or a full disk follows it.
                with suppress(Exception, KeyboardInterrupt), uninterrupted():
                    with suppress(Exception):
                        self._finish_saving()
                    with suppress(Exception):
                        if self.saves and self._state.can_save and tally.step:
                            self._state.save()
                            self._writer.wait()
                            when = ", once the error below is mended" * isinstance(error, Exception)
                            note(f"Saved step {tally.step}. The same command resumes from there{when}.")
                    is_fault, cause = (
                        isinstance(error, Exception),
                        str(error) if isinstance(error, EtudeError) else brief(error),
                    )
                    self._folder.write_status("failed" if is_fault else "stopped", cause if is_fault else "")
                    write_report(self._folder)
                raise
            self._conclude()

    def _save_last_step(self) -> None:
        self._save()
        self._finish_saving()

    def _conclude(self) -> None:
        """Write the model and the report, and say what the run comes to and where they are."""
        tally = self._state.tally
        with uninterrupted():
            self._policies.adopt_average()
            if not self._folder.model_is_current():
                self._folder.write_model(tally.step, self._policies.export, self._policies.has_average)
            if self._recovery:
                self._recovery.finish()
            self._folder.write_status("finished")
            write_report(self._folder)
        for line in (*conclude(self._folder).lines(), *closing_facts(self._folder)):
            note(line)
        ending = "A callback ended the run at" if self._stopped else "Finished"
        note(f"{ending} step {tally.step}. The model is in {self._folder.model}, and the report beside it.")
        self._callbacks.on_end(self._folder.model)

    def resume(self) -> bool:
        if not self._state.resume():
            return False
        self._policies.verdicts.recall(self._state.tally.unwritten or (self._folder.read_metrics() or [{}])[-1])
        if self._state.tally.step >= self._config.steps:
            note("This run has done all its steps. Raise `steps` to extend it.")
        elif self._is_over:
            note("This run has generated all its tokens. Raise `token_limit` to extend it.")
        else:
            note(f"Resuming from step {self._state.tally.step}.")
        return True

    def start_from_here(self) -> None:
        """Make the present weights those of step 0, and save them."""
        self._anchor()
        with uninterrupted():
            self._state.save()
            self._writer.wait()

    def _anchor(self) -> None:
        for learner in self._policies.learners.values():
            learner.anchor()


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
