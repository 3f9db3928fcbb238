"""transformers' callbacks, log history and choice of the best model, driven by an Etude run."""

import json
import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from etude.errors import EtudeError
from etude.learner.schedule import scheduler
from etude.protocols import Callback, Run
from etude.trl.hub import HubMembers
from etude.trl.metrics import batch_logs, evaluation_in, evaluation_logs, update_logs
from etude.trl.steps import StepPlan
from etude.trl.translation import PLATEAUS, own_settings
from etude.types import Group, Row, State, rollouts_of
from etude.utils.console import NoteOnce, note
from etude.utils.files import discard, replacing

BEST_WEIGHTS = "best_weights.safetensors"
# A checkpoint keeps these fields of `TrainerState`, beside its history.
SAVED = ("global_step", "epoch", "num_input_tokens_seen", "best_metric", "best_global_step", "best_model_checkpoint")


class Events(Callback):
    def __init__(self, trainer: HubMembers, plan: StepPlan) -> None:
        self._trainer, self._plan = trainer, plan
        self._unlogged: dict[str, list[float]] = defaultdict(list)
        self._batch: Row = {}
        self._history, self._entries = "", 0
        self._has_begun = self._in_epoch = False
        self._note_once = NoteOnce()
        self._saves = self._is_evaluated = False
        self.losses: list[float] = []
        self._plateau: Any = None
        args = trainer.args
        if args.lr_scheduler_type in PLATEAUS:
            self._plateau = scheduler(args.lr_scheduler_type, args.learning_rate, 0, 0, args.lr_scheduler_kwargs or {})

    def setup(self, run: Run) -> None:
        self._out, self._evaluates = Path(run.config.out), run.config.data.eval is not None

    def _tell(self, event: str, *arguments: Row) -> None:
        trainer = self._trainer
        trainer.control = getattr(trainer.callback_handler, event)(
            trainer.args, trainer.state, trainer.control, *arguments
        )

    def begin(self) -> None:
        """Tell the callbacks that training begins. `setup` is too early, since a resumed run's state comes after it."""
        if not self._has_begun:
            self._has_begun = True
            self._tell("on_train_begin")

    def on_batch(self, groups: Sequence[Group]) -> None:
        self.begin()
        self._begin_update()
        self._batch = batch_logs(groups)
        tokens = sum(len(rollout.prompt) + len(rollout.tokens) for rollout in rollouts_of(groups) if rollout.weight)
        self._batch["num_tokens"] = self._trainer.state.num_input_tokens_seen + tokens

    def _begin_update(self) -> None:
        if not self._in_epoch:
            self._in_epoch = True
            self._tell("on_epoch_begin")
        self._tell("on_step_begin")

    def rate_share(self) -> float:
        peak = self._trainer.args.learning_rate
        return float(self._plateau.optimizer.param_groups[0]["lr"] / peak) if self._plateau and peak else 1.0

    def wants_evaluation(self, metrics: Row) -> bool:
        """Tell the callbacks of each of TRL's steps in this one of Etude's, and return whether they ask to evaluate."""
        trainer, plan, state = self._trainer, self._plan, self._trainer.state
        self.begin()
        evaluates = self._saves = False
        state.num_input_tokens_seen = self._batch.pop("num_tokens", state.num_input_tokens_seen)
        logs, first = update_logs(metrics) | self._batch, state.global_step + 1
        for step in range(first, min(plan.updates, metrics["step"] * plan.updates_a_batch) + 1):
            if step > first:
                self._begin_update()
            for name, value in logs.items():
                self._unlogged[name].append(value)
            self.losses.append(metrics["loss"])
            state.global_step, state.epoch = step, step / plan.updates_an_epoch
            for event in ("on_pre_optimizer_step", "on_optimizer_step", "on_step_end"):
                self._tell(event)
            if step % plan.updates_an_epoch == 0 or step == plan.updates:
                self._in_epoch = False
                self._tell("on_epoch_end")
            if trainer.control.should_log:
                self._log()
            evaluates = evaluates or trainer.control.should_evaluate
            self._saves = self._saves or trainer.control.should_save
        if evaluates and not self._evaluates:
            self._note_once("A callback asked for an evaluation. That needs an eval_strategy, or eval_on_start.")
        self._is_evaluated = evaluates or (state.global_step == plan.updates and trainer.args.eval_strategy != "no")
        return evaluates

    def on_step(self, metrics: Row) -> bool:
        trainer = self._trainer
        if "eval_accuracy" in metrics and (self._is_evaluated or "eval.every" in own_settings(trainer.args)):
            self._compare(self._evaluated(metrics))
        return bool(trainer.control.should_training_stop)

    def wants_checkpoint(self) -> bool:
        """Whether a callback has asked to save, at a step's end or when it heard of the evaluation."""
        self._saves = self._saves or self._trainer.control.should_save
        return self._saves

    def on_evaluation(self, metrics: Row) -> None:
        if metrics["step"] == 0:
            self.begin()
            self._evaluated(metrics)

    def _log(self) -> None:
        latest = {"learning_rate": self._unlogged["learning_rate"][-1]} if self._unlogged else {}
        means = {name: statistics.fmean(values) for name, values in self._unlogged.items()}
        self._unlogged.clear()
        self._trainer.log(means | latest | {"num_tokens": self._trainer.state.num_input_tokens_seen})

    def _evaluated(self, row: Row) -> Row:
        self._trainer.log(logs := evaluation_logs(evaluation_in(row)))
        self._tell("on_evaluate", logs)
        return logs

    def _compare(self, logs: Row) -> None:
        """Compare an evaluation with the earlier ones, for the schedule and for the best model."""
        trainer, state = self._trainer, self._trainer.state
        if not (name := trainer.args.metric_for_best_model):
            return
        if (value := logs.get(name if name.startswith("eval_") else f"eval_{name}")) is None:
            raise EtudeError(f"metric_for_best_model is '{name}', and an evaluation gives: {', '.join(logs)}.")
        if self._plateau:
            self._plateau.step(value)
        sign = 1 if trainer.args.greater_is_better else -1
        if state.best_metric is None or sign * value > sign * state.best_metric:
            state.best_metric, state.best_global_step = value, state.global_step
            self._saves = self._saves or trainer.args.save_strategy == "best"
            if trainer.args.load_best_model_at_end:
                trained = {
                    key: w.detach().contiguous() for key, w in trainer.model.named_parameters() if w.requires_grad
                }
                with replacing(self._out / BEST_WEIGHTS) as partial:
                    save_file(trained, partial)

    def on_checkpoint(self, step: int, folder: Path) -> None:
        """Link checkpoint-N to the folder, since scripts resume from that name, and apply `save_total_limit`."""
        root, state = Path(self._trainer.args.output_dir), self._trainer.state
        _remove_dead_links(root)
        # Etude saves the last step in any case, where transformers would not.
        if not (self._saves or self._trainer.args.save_strategy in ("steps", "epoch")):
            return
        if state.best_global_step == state.global_step:
            state.best_model_checkpoint = str(root / f"checkpoint-{state.global_step}")
        if limit := self._trainer.args.save_total_limit:
            spared = {folder.resolve(), Path(state.best_model_checkpoint or folder).resolve()}
            others = [path for path in sorted(folder.parent.glob("step-*")) if path.resolve() not in spared]
            for old in others[: max(0, len(others) + len(spared) - limit)]:
                discard(old)
            _remove_dead_links(root)
        if not (link := root / f"checkpoint-{self._trainer.state.global_step}").exists():
            link.symlink_to(folder.relative_to(root.absolute()), target_is_directory=True)
        self._trainer.state.save_to_json(str(folder / "trainer_state.json"))
        self._trainer._push_checkpoint(folder)
        self._tell("on_save")

    def state(self) -> State:
        """The trainer's state. Its history is kept as one text that only grows, since this is taken at every step."""
        history = self._trainer.state.log_history
        self._history += "".join(f"{json.dumps(entry, default=str)}\n" for entry in history[self._entries :])
        self._entries = len(history)
        saved = {name: getattr(self._trainer.state, name) for name in SAVED}
        if self._plateau:
            saved["plateau"] = [self._plateau.state_dict(), self._plateau.optimizer.param_groups[0]["lr"]]
        return saved | {"log_history": self._history, "unlogged": dict(self._unlogged)}

    def restore(self, state: State) -> None:
        self._unlogged.update(state.pop("unlogged"))
        if (plateau := state.pop("plateau", None)) and self._plateau:
            self._plateau.load_state_dict(plateau[0])
            self._plateau.optimizer.param_groups[0]["lr"] = plateau[1]
        history = list(map(json.loads, state["log_history"].splitlines()))
        self._history, self._entries = state["log_history"], len(history)
        vars(self._trainer.state).update(state | {"log_history": history})


def _remove_dead_links(root: Path) -> None:
    for link in root.glob("checkpoint-*"):
        if link.is_symlink() and not link.exists():
            link.unlink()


def compare_by_reward(args: Any) -> None:
    """Compare models by reward where transformers would use the held-out loss, which in RL is always near zero."""
    name = args.metric_for_best_model or ("loss" if args.save_strategy == "best" else "")
    if name.endswith("loss"):
        args.metric_for_best_model, args.greater_is_better = name.removesuffix("loss") + "reward", True
        note(f"Models are compared by '{args.metric_for_best_model}', since the loss says nothing of how good one is.")
        if args.lr_scheduler_type in PLATEAUS:
            args.lr_scheduler_kwargs = (args.lr_scheduler_kwargs or {}) | {"mode": "max"}
