"""TRL's trainers, as a translation into `etude.train` and `etude.evaluate`."""

import itertools
import re
import shlex
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

import torch
from safetensors.torch import load_file
from transformers import set_seed
from transformers.trainer_callback import CallbackHandler, DefaultFlowCallback, TrainerControl, TrainerState
from transformers.trainer_utils import TrainOutput

from etude import api
from etude.config import Settings
from etude.config.sources import override
from etude.errors import EtudeError
from etude.jobs.training import train_job
from etude.models.hardware import choose_device, choose_dtype
from etude.models.image_text import is_image_text
from etude.rewards.functions import function_name
from etude.runs import checkpoints
from etude.runs.changes import Changed
from etude.runs.folder import RunFolder
from etude.runs.stored import Stored
from etude.trl import loading, vision
from etude.trl.config import BadConfig, GRPOConfig, OnlineConfig, RLOOConfig
from etude.trl.events import BEST_WEIGHTS, Events, compare_by_reward
from etude.trl.exports import Training
from etude.trl.fields import UNUSED, check_fields, unmapped
from etude.trl.forwarding import from_trl
from etude.trl.hub import HubMembers
from etude.trl.machine import leave_unsharded, reporters
from etude.trl.metrics import evaluation_logs
from etude.trl.reward_models import as_function
from etude.trl.steps import StepPlan
from etude.trl.translation import (
    REWARDS_COLUMNS,
    STOP_TOKENS,
    UNLIMITED_SECONDS,
    engine_settings,
    own_settings,
    router_settings,
    sampling_settings,
    training_settings,
)
from etude.types import Row
from etude.utils.console import note
from etude.utils.fingerprints.weights import object_digest
from etude.utils.notebook import in_cell

RUN = "etude-run"
"""Etude's run folder, inside `output_dir`."""
TRLS_HOOKS = re.compile(
    r"_?compute_loss|training_step|prediction_step|create_(optimizer|scheduler)\w*|get_\w+_dataloader"
    r"|_generate\w*|_prepare_inputs|_calculate_rewards|_get_(train_sampler|per_token\w+)"
)


class OnlineTrainer(HubMembers):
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
        self.args = args = self.CONFIG(f"{name}-{self.method}") if args is None else args
        self._check_args()
        set_seed(args.seed)
        self.train_dataset, self.eval_dataset = train_dataset, eval_dataset
        self.tools: list[Any] = []
        settings, options = override(sampling_settings(args), own_settings(args)), loading.init_options(args)
        device = choose_device(settings["device"])
        if isinstance(model, str | Path):
            is_small = peft_config is not None and choose_dtype(settings["optim.dtype"], device, True).itemsize < 4
            quantized = {"quantization_config": quantization_config} if quantization_config else {}
            model = loading.load_policy(str(model), options | quantized, device, is_small)
        else:
            options.pop("revision", None)
        for key in STOP_TOKENS:
            if tokens := (args.generation_kwargs or {}).get(key):
                loading.stop_at(model, tokens)
        self.model = self._adapted(model, peft_config, options.get("revision"))
        self.processing_class = processing_class or loading.load_processing_class(self.model.config, options)
        self._take_rewards(reward_funcs, reward_processing_classes, device, options)
        self.state, self.control = TrainerState(), TrainerControl()
        handled = [DefaultFlowCallback, *reporters(args.report_to), *(callbacks or [])]
        self.callback_handler = CallbackHandler(handled, self.model, self.processing_class, None, None)
        self.control = self.callback_handler.on_init_end(args, self.state, self.control)

    def _check_args(self) -> None:
        """Refuse what the config cannot have. TRL's own class is taken too, since projects often extend it."""
        args, wanted = self.args, self.CONFIG.__name__
        if wanted not in (kind.__name__ for kind in type(args).__mro__):
            raise BadConfig(f"args must be a {wanted}, from etude.trl or from trl, and is a {type(args).__name__}.")
        check_fields(args, self.CONFIG)
        leave_unsharded()
        for name in unmapped(args, self.CONFIG):
            note(f"{name} is not used. {UNUSED[name]}")
        compare_by_reward(args)
        if args.push_to_hub:
            self._check_hub()

    def _refuse_overrides(self) -> None:
        """Refuse a subclass that has its own loss or sampling, since they would never be called."""
        if overridden := [name for name in dir(self) if TRLS_HOOKS.fullmatch(name)]:
            raise BadConfig(
                f"{type(self).__name__}.{overridden[0]} would never be called. Write it as an objective, a curriculum "
                "or an environment (docs/extending.md), and give that in the config's `etude`."
            )

    def _adapted(self, model: Any, peft_config: Any, revision: str | None) -> Any:
        if peft_config is not None:
            from peft import get_peft_model

            if hasattr(model, "active_peft_config"):
                raise BadConfig("The model has an adapter already. Leave peft_config out, or merge that adapter first.")
            model = get_peft_model(model, peft_config, revision=None if revision == "main" else revision)
        has_dropout = any(isinstance(module, torch.nn.Dropout) and module.p for module in model.modules())
        if has_dropout and not self.args.disable_dropout:
            note("Dropout stays off, as with disable_dropout=True, so that the learner sees the policy that sampled.")
        return model

    def _take_rewards(self, rewards: Any, tokenizers: Any, device: torch.device, options: dict[str, Any]) -> None:
        rewards = rewards if isinstance(rewards, list | tuple) else [rewards] * (rewards is not None)
        tokenizers = [None] * len(rewards) if tokenizers is None else tokenizers
        tokenizers = tokenizers if isinstance(tokenizers, list) else [tokenizers]
        for name, given in (("reward_processing_classes", tokenizers), ("reward_weights", self.args.reward_weights)):
            if given is not None and len(given) != len(rewards):
                raise BadConfig(f"{name} has {len(given)} entries, and reward_funcs has {len(rewards)}.")
        pairs, chat_args = zip(rewards, tokenizers, strict=True), self.args.chat_template_kwargs or {}
        self.reward_funcs = [as_function(reward, tokenizer, device, options, chat_args) for reward, tokenizer in pairs]
        self.reward_func_names = list(map(function_name, self.reward_funcs))

    def _settings(self, translated: Settings, data_sets: list[Any]) -> Settings:
        if any(map(self._meets_images, data_sets)) and self.processing_class.chat_template:
            # TRL writes prompts with the processor's template, which the script may have replaced.
            self._tokenizer.chat_template = self.processing_class.chat_template
        tokenizer = self.processing_class if hasattr(self.processing_class, "image_processor") else self._tokenizer
        objects = {"model": self.model, "tokenizer": tokenizer, "reward.use": self.reward_funcs or None}
        objects["data.ignore"] = [*REWARDS_COLUMNS, *vision.unshown_columns(data_sets)]
        objects |= {"reward.weights": self.args.reward_weights, "tools.use": self.tools or None}
        if self.environment_factory:
            objects |= {"environment.use": self.environment_factory, "environment.tools": True}
        if self.tools or self.environment_factory:
            objects["data.chat"] = True  # Tools are offered through the chat template.
            objects["tools.timeout"] = UNLIMITED_SECONDS
        return override(translated | objects, own_settings(self.args))

    def _meets_images(self, rows: Any) -> bool:
        """Whether the model may be shown an image: by these rows, or by a tool or an environment."""
        acts = bool(self.tools or self.environment_factory) and self.processing_class is not self._tokenizer
        return is_image_text(self.model.config) and (vision.shows_images(rows) or acts)

    @in_cell()
    def train(
        self,
        resume_from_checkpoint: str | Path | bool | None = None,
        trial: None = None,
        ignore_keys_for_eval: Any = None,
    ) -> TrainOutput:
        args, out = self.args, Path(self.args.output_dir).absolute() / RUN
        if self.train_dataset is None and not self.environment_factory:
            raise BadConfig("Training needs a train_dataset.")
        if args.eval_strategy != "no" and self.eval_dataset is None:
            raise BadConfig("eval_strategy needs an eval_dataset.")
        bank = self._rows()
        plan = StepPlan.of(args, len(bank))
        settings = (
            training_settings(args, plan)
            | engine_settings(args, self.model)
            | router_settings(args, self.model)
            | {"out": out, "data.train": bank}
        )
        # A callback of the script's own may ask to save.
        has_own = any(not type(each).__module__.startswith("transformers.") for each in self.callback_handler.callbacks)
        settings["checkpoint.model"] = args.save_strategy != "no" or has_own
        evaluates = args.eval_strategy != "no" or args.eval_on_start
        # On text alone the tower gets no gradient in TRL, so freezing it only saves its optimiser's memory.
        if self._meets_images(bank) and vision.trains_tower(self.model):
            settings["optim.freeze_vision"] = False
        settings["data.eval"] = _named(self.eval_dataset) if evaluates else None
        settings = self._settings(settings, [bank, *_data_sets(self.eval_dataset)])
        from_step = _step_to_resume(out, resume_from_checkpoint)
        self.state, self.control = self._first_state(plan), TrainerControl()
        events, started = Events(self, plan), time.monotonic()
        settings["callbacks"] = [events, *(settings.get("callbacks") or [])]
        self._training, self._best_is_loaded = Training(RunFolder(out), bank, plan, self._tokenizer), False
        try:
            # As in TRL, a run resumes only when asked to. One that would be in its way is renamed, and never deleted.
            with vision.restoring_tower(self.model):
                folder = train_job(settings, afresh=not resume_from_checkpoint, from_step=from_step)
        except Changed as error:
            raise EtudeError(
                f"{error.finding} To start afresh, call train() without resume_from_checkpoint. To go on from its "
                f"weights, run `etude export {shlex.quote(str(out))} --out NEW`, and give NEW as `model`."
            ) from None
        events.begin()
        if args.load_best_model_at_end and self.state.best_metric is not None:
            self.model.load_state_dict(load_file(out / BEST_WEIGHTS), strict=False)
            self._best_is_loaded = True
            if self.is_world_process_zero():
                folder.accept_weights(object_digest(self.model, self._tokenizer))
        seconds, loss = time.monotonic() - started, sum(events.losses) / max(1, len(events.losses))
        summary = {"train_runtime": seconds, "train_steps_per_second": len(events.losses) / seconds, "train_loss": loss}
        batch = args.per_device_train_batch_size * args.world_size * args.gradient_accumulation_steps
        summary["train_samples_per_second"] = batch * summary["train_steps_per_second"]
        self.log(summary)
        self._finish_uploads()
        self.control = self.callback_handler.on_train_end(args, self.state, self.control)
        return TrainOutput(self.state.global_step, loss, summary)

    def _rows(self) -> Any:
        """The rows to train on. Of a stream, as many are read as the run can use."""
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
        if args.shuffle_dataset and hasattr(rows, "shuffle"):
            rows = rows.shuffle(seed=args.seed)
        prompts = args.per_device_train_batch_size * args.world_size * args.gradient_accumulation_steps * args.max_steps
        return list(itertools.islice(rows, max(prompts, args.generation_batch_size) // args.num_generations))

    def _first_state(self, plan: StepPlan) -> TrainerState:
        args, is_main = self.args, self.args.process_index == 0
        state = TrainerState(max_steps=plan.updates, is_local_process_zero=is_main, is_world_process_zero=is_main)
        state.epoch, state.num_train_epochs = 0, -(-plan.updates // plan.updates_an_epoch)
        state.compute_steps(args, plan.updates)
        return state

    @in_cell()
    def evaluate(self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval") -> Row:
        rows = self.eval_dataset if eval_dataset is None else eval_dataset
        rows = self.eval_dataset[rows] if isinstance(rows, str) and isinstance(self.eval_dataset, Mapping) else rows
        if rows is None:
            raise BadConfig("Evaluation needs an eval_dataset.")
        settings = self._settings(sampling_settings(self.args) | {"data.eval": _named(rows)}, _data_sets(rows))
        wanted = {key: value for key, value in settings.items() if not key.startswith(("engine.", "callbacks"))}
        with vision.restoring_tower(self.model):
            self.log(logs := evaluation_logs(api.evaluate(**wanted), metric_key_prefix))
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, logs)
        return logs


def _step_to_resume(out: Path, resume: str | Path | bool | None) -> int | None:
    """The step of the checkpoint that `resume` names, if it names one."""
    kept = checkpoints.steps(out / "checkpoints")
    chosen = None if isinstance(resume, bool) or not resume else Path(resume).resolve()
    is_ours = not chosen or (chosen.is_dir() and chosen.parent == (out / "checkpoints").resolve())
    if resume and not (kept and is_ours):
        raise BadConfig(
            f"There is no checkpoint of Etude's to resume from in {out.parent}{f' at {resume}' if chosen else ''}. "
            "It must be one of this output_dir's. To go on from other weights, give their checkpoint as `model`."
        )
    return Stored.at(chosen).step if chosen else None


def _data_sets(data: Any) -> list[Any]:
    return list(data.values()) if isinstance(data, Mapping) else [data]


def _named(data: Any) -> Any:
    """The held-out data as a setting. A dict of data sets is several named sets, whatever their names."""
    return [{"name": name, "use": rows} for name, rows in data.items()] if isinstance(data, Mapping) else data


class GRPOTrainer(OnlineTrainer):
    CONFIG, method = GRPOConfig, "GRPO"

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
        if rollout_func:
            raise BadConfig(
                "rollout_func is not supported. Use `tools` or `environment_factory`, or give an environment or an "
                "agent (docs/environments.md) in the config's `etude`."
            )
        self.environment_factory = environment_factory
        data = train_dataset, eval_dataset, processing_class, reward_processing_classes
        super().__init__(model, reward_funcs, args, *data, callbacks, optimizers, quantization_config, peft_config)
        self.tools = list(tools or [])
        if (tools or environment_factory) and not getattr(self._tokenizer, "response_template", None):
            # With it, rewards get a thought apart from the answer. TRL has one for the templates that it knows.
            with suppress(ImportError, ValueError):
                from_trl("trl", "add_response_schema")(self._tokenizer)


class RLOOTrainer(OnlineTrainer):
    CONFIG, method = RLOOConfig, "RLOO"
