"""TRL's trainers, as a translation into `etude.train` and `etude.evaluate`."""

import itertools
import json
import re
import shlex
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoTokenizer, set_seed
from transformers.integrations import get_reporting_integration_callbacks
from transformers.trainer_callback import CallbackHandler, DefaultFlowCallback, TrainerControl, TrainerState
from transformers.trainer_utils import TrainOutput

from etude import api
from etude.config import Settings
from etude.config.sources import flatten, override
from etude.console import note
from etude.errors import EtudeError, brief, explained
from etude.files import write_text
from etude.fingerprints.weights import object_digest
from etude.jobs.training import train_job
from etude.models.hardware import choose_device
from etude.models.image_text import model_class
from etude.models.quantization import loading_options
from etude.models.saving import save_alone
from etude.rewards.functions import function_name
from etude.runs import checkpoints
from etude.runs.changes import Changed
from etude.runs.saved_models import saving
from etude.runs.stored import Stored
from etude.trl.config import BadConfig, GRPOConfig, OnlineConfig, RLOOConfig
from etude.trl.events import BEST_WEIGHTS, Events
from etude.trl.metrics import evaluation_logs
from etude.trl.rewards import as_function
from etude.trl.steps import StepPlan
from etude.trl.translation import sampling_settings, training_settings
from etude.types import Row

RUN = "etude-run"
"""Etude's run folder, inside `output_dir`."""
TRLS_HOOKS = re.compile(
    r"_?compute_loss|training_step|prediction_step|create_(optimizer|scheduler)\w*|get_\w+_dataloader"
    r"|_generate\w*|_prepare_inputs|_calculate_rewards|_get_(train_sampler|per_token\w+)"
)


class OnlineTrainer:
    CONFIG: ClassVar[type[OnlineConfig]]
    environment_factory: Any = None

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        callbacks: list[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: Any = None,
        peft_config: Any = None,
    ) -> None:
        self._refuse_overrides()
        if any(part is not None for part in optimizers):
            raise BadConfig("optimizers is not supported. Etude uses AdamW, with the config's rate and schedule.")
        if not (reward_funcs or self.environment_factory or getattr(args, "etude", None)):
            raise BadConfig("reward_funcs needs a reward function or model, or a list of them.")
        name = str(model if isinstance(model, str | Path) else model.config.name_or_path).rpartition("/")[2]
        self.args = args = self.CONFIG(f"{name}-{self.CONFIG.__name__[:4]}") if args is None else args
        if not isinstance(args, self.CONFIG):
            raise BadConfig(f"args must be a {self.CONFIG.__name__} from etude.trl. Import it from there too.")
        set_seed(args.seed)
        self.train_dataset, self.eval_dataset = train_dataset, eval_dataset
        self.tools: list[Any] = []
        self.model = self._adapted(self._loaded(model, quantization_config), peft_config)
        tokenizer = processing_class or self._pretrained(AutoTokenizer, self.model.config.name_or_path)
        self.processing_class = getattr(tokenizer, "tokenizer", tokenizer)
        self._take_rewards(reward_funcs, reward_processing_classes)
        self.state, self.control = TrainerState(), TrainerControl()
        handled = [DefaultFlowCallback, *get_reporting_integration_callbacks(args.report_to), *(callbacks or [])]
        self.callback_handler = CallbackHandler(handled, self.model, self.processing_class, None, None)
        self.control = self.callback_handler.on_init_end(args, self.state, self.control)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"Etude's {type(self).__name__} has no '{name}'. docs/moving.md lists what it has.")

    def _refuse_overrides(self) -> None:
        """A subclass's own loss or sampling would never be called."""
        if overridden := [name for name in dir(self) if TRLS_HOOKS.fullmatch(name)]:
            raise BadConfig(
                f"{type(self).__name__}.{overridden[0]} would never be called. Write it as an objective, a curriculum "
                "or an environment (docs/extending.md), and give that in the config's `etude`."
            )

    def _pretrained(self, kind: Any, name: str, **options: Any) -> Any:
        try:
            return kind.from_pretrained(name, **{"trust_remote_code": self.args.trust_remote_code} | options)
        except (OSError, ValueError) as error:
            raise EtudeError(f"Cannot load '{name}' ({brief(error)})") from error

    def _loaded(self, model: Any, quantization: Any) -> Any:
        if not isinstance(model, str | Path):
            return model
        options = {"dtype": "float32"} | (self.args.model_init_kwargs or {})
        options |= {"quantization_config": quantization} if quantization else {}
        stored = self._pretrained(
            AutoConfig, str(model), **{key: options[key] for key in options.keys() & {"revision", "trust_remote_code"}}
        )
        options = loading_options(stored, False, torch.float32) | options
        return self._pretrained(model_class(stored), str(model), **options)

    def _adapted(self, model: Any, peft_config: Any) -> Any:
        if peft_config is not None:
            from peft import get_peft_model

            model = get_peft_model(model, peft_config)
        has_dropout = any(isinstance(module, torch.nn.Dropout) and module.p for module in model.modules())
        if has_dropout and not self.args.disable_dropout:
            note("Dropout stays off, as with disable_dropout=True, so that the learner sees the policy that sampled.")
        return model

    def _take_rewards(self, rewards: Any, tokenizers: Any) -> None:
        rewards = rewards if isinstance(rewards, list | tuple) else [rewards] * (rewards is not None)
        tokenizers = [None] * len(rewards) if tokenizers is None else tokenizers
        tokenizers = tokenizers if isinstance(tokenizers, list) else [tokenizers]
        for name, given in (("reward_processing_classes", tokenizers), ("reward_weights", self.args.reward_weights)):
            if given is not None and len(given) != len(rewards):
                raise BadConfig(f"{name} has {len(given)} entries, and reward_funcs has {len(rewards)}.")
        device, options = choose_device("cpu" if self.args.use_cpu else "auto"), self.args.model_init_kwargs or {}
        self.reward_funcs = [as_function(r, t, device, options) for r, t in zip(rewards, tokenizers, strict=True)]
        self.reward_func_names = list(map(function_name, self.reward_funcs))

    def _settings(self, translated: Settings) -> Settings:
        objects = {"model": self.model, "tokenizer": self.processing_class, "reward.use": self.reward_funcs or None}
        objects |= {"reward.weights": self.args.reward_weights, "tools.use": self.tools or None}
        if self.environment_factory:
            objects |= {"environment.use": self.environment_factory, "environment.tools": True}
        if self.tools or self.environment_factory:
            objects["data.chat"] = True  # Tools are offered through the chat template.
        return override(translated | objects, flatten(self.args.etude or {}))

    def train(self, resume_from_checkpoint: str | Path | bool | None = None) -> TrainOutput:
        args, out = self.args, Path(self.args.output_dir).absolute() / RUN
        if self.train_dataset is None and not self.environment_factory:
            raise BadConfig("Training needs a train_dataset.")
        if args.eval_strategy != "no" and self.eval_dataset is None:
            raise BadConfig("eval_strategy needs an eval_dataset.")
        bank = self._rows()
        plan = StepPlan.of(args, len(bank))
        settings = training_settings(args, plan) | {"out": out, "data.train": bank}
        evaluates = args.eval_strategy != "no" or args.eval_on_start
        settings = self._settings(settings | {"data.eval": _named(self.eval_dataset) if evaluates else None})
        from_step = _step_to_resume(out, resume_from_checkpoint)
        self.state, self.control = self._first_state(plan), TrainerControl()
        events, started = Events(self, plan), time.monotonic()
        settings["callbacks"] = [events, *(settings.get("callbacks") or [])]
        try:
            # As in TRL, a run resumes only when asked to. One that would be in its way is renamed, and never deleted.
            folder = train_job(settings, afresh=not resume_from_checkpoint, from_step=from_step)
        except Changed as error:
            raise EtudeError(
                f"{error.finding} To start afresh, call train() without resume_from_checkpoint. To go on from its "
                f"weights, run `etude export {shlex.quote(str(out))} --out NEW`, and give NEW as `model`."
            ) from None
        events.begin()
        if args.load_best_model_at_end and self.state.best_metric is not None:
            self.model.load_state_dict(load_file(out / BEST_WEIGHTS), strict=False)
            if self.is_world_process_zero():
                folder.accept_weights(object_digest(self.model, self.processing_class))
        seconds, loss = time.monotonic() - started, sum(events.losses) / max(1, len(events.losses))
        summary = {"train_runtime": seconds, "train_steps_per_second": len(events.losses) / seconds, "train_loss": loss}
        self.log(summary)
        self.control = self.callback_handler.on_train_end(args, self.state, self.control)
        return TrainOutput(self.state.global_step, loss, summary)

    def _rows(self) -> Any:
        """Of a stream, as many as the run can use."""
        args, rows = self.args, self.train_dataset
        if hasattr(rows, "__len__"):
            return rows
        if args.max_steps <= 0:
            raise BadConfig("A train_dataset that is a stream, or none, needs max_steps.")
        assert args.generation_batch_size
        if rows is None:  # The environment writes the prompts.
            return [{"prompt": [{"role": "user", "content": ""}]}] * (
                args.generation_batch_size // args.num_generations
            )
        prompts = args.per_device_train_batch_size * args.world_size * args.gradient_accumulation_steps * args.max_steps
        return list(itertools.islice(rows, max(prompts, args.generation_batch_size) // args.num_generations))

    def _first_state(self, plan: StepPlan) -> TrainerState:
        args, is_main = self.args, self.args.process_index == 0
        state = TrainerState(max_steps=plan.updates, is_local_process_zero=is_main, is_world_process_zero=is_main)
        state.epoch, state.num_train_epochs = 0, -(-plan.updates // plan.updates_an_epoch)
        state.compute_steps(args, plan.updates)
        return state

    def evaluate(self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval") -> Row:
        rows = self.eval_dataset if eval_dataset is None else eval_dataset
        if rows is None:
            raise BadConfig("Evaluation needs an eval_dataset.")
        settings = self._settings(sampling_settings(self.args) | {"data.eval": _named(rows)})
        wanted = {key: value for key, value in settings.items() if not key.startswith(("engine.", "callbacks"))}
        self.log(logs := evaluation_logs(api.evaluate(**wanted), metric_key_prefix))
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, logs)
        return logs

    def log(self, logs: Row, start_time: float | None = None) -> None:
        logs |= {} if self.state.epoch is None else {"epoch": self.state.epoch}
        self.state.log_history.append(logs | {"step": self.state.global_step})
        self.control = self.callback_handler.on_log(self.args, self.state, self.control, logs)

    def save_model(self, output_dir: str | Path | None = None) -> None:
        if self.is_world_process_zero():
            folder = Path(output_dir or self.args.output_dir).absolute()
            with explained(), saving(folder, {"step": self.state.global_step}) as partial:
                save_alone(self.model, partial, folder, self.args.trust_remote_code)
                self.processing_class.save_pretrained(partial)

    def save_state(self) -> None:
        if self.is_world_process_zero():
            self.state.save_to_json(str(Path(self.args.output_dir, "trainer_state.json")))

    def log_metrics(self, split: str, metrics: Row) -> None:
        note("\n".join([f"{split} metrics", *(f"  {name} = {value}" for name, value in sorted(metrics.items()))]))

    def save_metrics(self, split: str, metrics: Row, combined: bool = True) -> None:
        if self.is_world_process_zero():
            write_text(Path(self.args.output_dir, f"{split}_results.json"), json.dumps(metrics, indent=2))

    def add_callback(self, callback: Any) -> None:
        self.callback_handler.add_callback(callback)

    def remove_callback(self, callback: Any) -> None:
        self.callback_handler.remove_callback(callback)

    def is_world_process_zero(self) -> bool:
        return bool(self.args.process_index == 0)


def _step_to_resume(out: Path, resume: str | Path | bool | None) -> int | None:
    """The step of the checkpoint that `resume` names, if it names one."""
    kept = checkpoints.steps(out / "checkpoints")
    chosen = None if isinstance(resume, bool) or not resume else Path(resume).resolve()
    is_ours = not chosen or (chosen.is_dir() and chosen.parent == (out / "checkpoints").resolve())
    if resume and not (kept and is_ours):
        raise BadConfig(
            f"There is no checkpoint of Etude's to resume from in {out.parent}{f' at {resume}' if chosen else ''}. "
            "It must be one of this output_dir's. To go on from other weights, give them as `model`: a checkpoint "
            "of TRL's as it is, and one of Etude's after `etude export CHECKPOINT`."
        )
    return Stored.at(chosen).step if chosen else None


def _named(data: Any) -> Any:
    """A dict of data sets is several named sets, whatever their names."""
    return [{"name": name, "use": rows} for name, rows in data.items()] if isinstance(data, Mapping) else data


class GRPOTrainer(OnlineTrainer):
    CONFIG = GRPOConfig

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        callbacks: list[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: Any = None,
        peft_config: Any = None,
        tools: list[Any] | None = None,
        rollout_func: Any = None,
        environment_factory: Any = None,
    ) -> None:
        if rollout_func or isinstance(environment_factory, Mapping):
            raise BadConfig(
                f"{'rollout_func' if rollout_func else 'A dict for environment_factory'} is not supported. Use `tools` "
                "or one factory, or give an environment or an agent (docs/environments.md) in the config's `etude`."
            )
        self.environment_factory = environment_factory
        data = train_dataset, eval_dataset, processing_class, reward_processing_classes
        super().__init__(model, reward_funcs, args, *data, callbacks, optimizers, quantization_config, peft_config)
        self.tools = list(tools or [])


class RLOOTrainer(OnlineTrainer):
    CONFIG = RLOOConfig
