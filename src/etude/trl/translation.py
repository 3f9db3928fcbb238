"""TRL's settings as Etude's."""

from collections.abc import Collection
from typing import Any

import torch
from transformers import SchedulerType

from etude.config import Settings
from etude.config.methods import without_foreign
from etude.config.sources import flatten
from etude.engines.vllm.adapters import why_unservable
from etude.learner.router_loss import has_routers
from etude.models.hardware import choose_device
from etude.protocols import Curriculum, Run
from etude.tasks.cases import SPLIT_COLUMNS, TEST_COLUMNS
from etude.training.optimizing import why_no_bitsandbytes
from etude.trl.config import BadConfig, OnlineConfig
from etude.trl.fields import names
from etude.trl.machine import why_no_vllm
from etude.trl.objective import Extended
from etude.trl.older import UNLIMITED_TOKENS
from etude.trl.steps import StepPlan
from etude.types import Problem, State
from etude.utils.console import note

LOSSES = {
    "grpo": ("grpo", "sequence-mean"),
    "dapo": ("dapo", "token-mean"),
    "bnpo": ("dapo", "token-mean"),
    "dr_grpo": ("dr-grpo", "fixed-length"),
    "luspo": ("grpo", "sequence-sum"),
    "cispo": ("cispo", "token-mean"),
    "sapo": ("sapo", "sequence-mean"),
    "vespo": ("vespo", "token-mean"),
}
"""For each loss type, the objective and its average."""
PLATEAUS = ("reduce_lr_on_plateau", "greedy")
"""The schedules that follow the evaluations. `Events` runs them."""
SCHEDULES = dict.fromkeys(("constant_with_warmup", *PLATEAUS), "constant") | {"cosine_with_min_lr": "cosine"}
"""Etude's names for the schedules that it does not know by transformers' names."""
GENERATION = {"temperature": "temperature", "top_p": "top_p", "top_k": "top_k", "min_p": "min_p"}
GENERATION |= {"max_new_tokens": "max_tokens", "max_tokens": "max_tokens", "stop_strings": "stop", "stop": "stop"}
STOP_TOKENS = ("eos_token_id", "stop_token_ids")
IDLE_GENERATION = {"do_sample": True, "num_beams": 1, "repetition_penalty": 1, "presence_penalty": 0}
IDLE_GENERATION |= {"frequency_penalty": 0, "min_new_tokens": 0, "min_tokens": 0, "no_repeat_ngram_size": 0}
"""These keys of `generation_kwargs` do nothing with these values."""
HARMLESS_GENERATION = names("""
    use_cache cache_implementation disable_compile pad_token_id bos_token_id seed
    include_stop_str_in_output skip_special_tokens spaces_between_special_tokens
""")
OPTIMIZERS = dict.fromkeys(("adamw_torch", "adamw_torch_fused", "adamw_torch_xla", "adamw_torch_npu_fused"), "adamw")
OPTIMIZERS |= dict.fromkeys(("adamw_8bit", "adamw_bnb_8bit", "adamw_torch_8bit", "adamw_torch_4bit"), "adamw_8bit")
OPTIMIZERS |= {name: name for name in ("paged_adamw_32bit", "paged_adamw_8bit")}
AGGREGATIONS = ("sum_then_normalize", "normalize_then_sum")
# TRL gives these columns to the rewards alone, where Etude would add to the prompt from them.
REWARDS_COLUMNS = ["tools", "system", "chat_template_kwargs", *TEST_COLUMNS, *SPLIT_COLUMNS]
CORRECTIONS = ("token_truncate", "token_mask", "sequence_truncate", "sequence_mask")
UNLIMITED_ROUNDS, UNLIMITED_SECONDS = 1000, 86_400


class InOrder(Curriculum):
    """Draws the problems in the data's order, for `shuffle_dataset=False`."""

    def setup(self, run: Run) -> None:
        self.problems, self.drawn = run.problems, 0

    def draw(self, count: int) -> list[Problem]:
        self.drawn += count
        return [self.problems[index % len(self.problems)] for index in range(self.drawn - count, self.drawn)]

    def state(self) -> State:
        return {"drawn": self.drawn}


def _choice(name: str, value: Any, choices: Collection[Any]) -> Any:
    value = getattr(value, "value", value)
    if value not in choices:
        raise BadConfig(f"{name}={value!r:.60} is not supported. Use one of: {', '.join(map(str, choices))}.")
    return value


def own_settings(args: OnlineConfig) -> Settings:
    """The settings in the config's `etude`, by their dotted names. A config of TRL's own has none."""
    return flatten(getattr(args, "etude", None) or {})


def sampling_settings(args: OnlineConfig) -> Settings:
    """The settings that both training and evaluation need."""
    has_bf16 = torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    by_bf16 = {None: "auto", True: "bfloat16" if has_bf16 else "auto"}
    rounds = getattr(args, "max_tool_calling_iterations", None)
    settings: Settings = {
        "seed": args.seed,
        "device": "cpu" if args.use_cpu else "auto",
        "optim.dtype": "float16" if args.fp16 else by_bf16.get(args.bf16, "float32"),
        "trust_remote_code": args.trust_remote_code,
        "data.prompt": "prompt",
        "data.chat": False,
        "data.chat_args": args.chat_template_kwargs or {},
        "data.placeholders": [],
        "data.context": [],  # A prompt is finished, and the other columns are for the rewards.
        "reward.check": False,
        "reward.as_trl": "reward.use" not in own_settings(args),
        "reward.timeout": UNLIMITED_SECONDS,
        "rollout.group": args.num_generations,
        "rollout.max_tokens": args.max_completion_length or UNLIMITED_TOKENS,
        "rollout.temperature": args.temperature,
        "rollout.top_p": args.top_p,
        "rollout.top_k": args.top_k,
        "rollout.min_p": args.min_p or 0.0,
        "eval.samples": args.num_generations_eval or args.num_generations,
        "tools.rounds": UNLIMITED_ROUNDS if rounds is None else min(rounds, UNLIMITED_ROUNDS),
    }
    for name, value in (args.generation_kwargs or {}).items():
        if value not in (None, IDLE_GENERATION.get(name)) and name not in {*HARMLESS_GENERATION, *STOP_TOKENS}:
            settings[f"rollout.{GENERATION[_choice('a key of generation_kwargs', name, GENERATION)]}"] = value
    top_k = max(0, settings["rollout.top_k"] or 0)
    return settings | {"rollout.top_k": top_k, "eval.temperature": settings["rollout.temperature"]}


def training_settings(args: OnlineConfig, plan: StepPlan) -> Settings:
    saves, unaligned = divmod(plan.interval(args.save_strategy, args.save_steps), plan.updates_a_batch)
    recomputes = [value for value in (args.activation_checkpointing, args.gradient_checkpointing) if value is not None]
    limit = args.save_total_limit  # `Events` applies it, and spares the best. The check for room goes by `keep`.
    settings = {
        "steps": plan.batches(plan.updates),
        "rollout.problems": plan.problems,
        "curriculum.use": "uniform" if args.shuffle_dataset else InOrder,
        "safeguards.recover": False,
        "safeguards.dead_after": 0,
        "optim.use": _optimizer(args),
        "optim.updates": plan.updates,
        "optim.minibatches": plan.minibatches,
        "optim.epochs": plan.passes,
        "optim.betas": [args.adam_beta1, args.adam_beta2],
        "optim.epsilon": args.adam_epsilon,
        "optim.weight_decay": args.weight_decay,
        "optim.max_grad_norm": args.max_grad_norm or 0.0,
        "optim.gradient_checkpointing": any(recomputes) if recomputes else "auto",
        "eval.every": 0,  # `Events` asks for each evaluation and checkpoint, as the callbacks decide.
        "eval.at_start": args.eval_on_start,
        "checkpoint.every": 0 if unaligned else saves,  # Known ahead, a checkpoint has no batch in flight.
        "checkpoint.keep": plan.updates if args.metric_for_best_model or not limit else limit + 1,
        "checkpoint.best": False,
    }
    return sampling_settings(args) | settings | _schedule(args, plan) | objective_settings(args)


def _optimizer(args: OnlineConfig) -> str:
    kind = OPTIMIZERS[name := _choice("optim", args.optim, OPTIMIZERS)]
    if kind != "adamw" and (reason := why_no_bitsandbytes(choose_device("cpu" if args.use_cpu else "auto"))):
        note(f"optim='{name}' {reason}. AdamW runs in 32 bits, which takes 8 bytes for each trained weight.")
        return "adamw"
    return kind


def _schedule(args: OnlineConfig, plan: StepPlan) -> Settings:
    kind: str = SchedulerType(args.lr_scheduler_type).value
    shape = SCHEDULES.get(kind, kind)
    options, floor = dict(args.lr_scheduler_kwargs or {}) if shape != "constant" else {}, 0.0
    if kind == "cosine_with_min_lr":
        least, share = options.pop("min_lr", None), options.pop("min_lr_rate", None)
        floor = least / args.learning_rate if least else share or 0.0
    return {
        "optim.lr": args.learning_rate,
        "optim.schedule": shape,
        "optim.schedule_args": options,
        "optim.warmup_steps": 0 if kind in ("constant", *PLATEAUS) else args.get_warmup_steps(plan.updates),
        "optim.min_lr_share": floor,
    }


def router_settings(args: OnlineConfig, model: Any) -> Settings:
    """The weight of a mixture of experts' router loss: the config's, or else the model's own."""
    if not has_routers(model):
        if args.router_aux_loss_coef:
            raise BadConfig("router_aux_loss_coef is for a mixture of experts, and this model is not one.")
        return {}
    declared = getattr(model.config.get_text_config(), "router_aux_loss_coef", 0.0)
    return {"objective.router_loss": declared if args.router_aux_loss_coef is None else args.router_aux_loss_coef}


def objective_settings(args: OnlineConfig) -> Settings:
    settings: Settings = {
        "kl": args.beta,
        "clip_low": args.epsilon,
        "clip_high": args.epsilon if args.epsilon_high is None else args.epsilon_high,
        "mask_truncated": args.mask_truncated_completions,
        "reference_every": args.ref_model_sync_steps if args.sync_ref_model and args.beta else 0,
        "reference_mix": args.ref_model_mixup_alpha,
    }
    if not hasattr(args, "loss_type"):
        scale = "advantages" if args.normalize_advantages else "none"
        settings |= {"use": "rloo", "kl_form": "reward", "scale_rewards": scale, "reward_clip": args.reward_clip_range}
    else:
        settings |= _grpo_objective(args)
    return without_foreign({f"objective.{key}": value for key, value in settings.items()})


def _grpo_objective(args: Any) -> Settings:
    loss = _choice("loss_type", args.loss_type, LOSSES)
    level = _choice("importance_sampling_level", args.importance_sampling_level, ("token", "sequence"))
    scale = args.scale_rewards if isinstance(args.scale_rewards, str) else "group" if args.scale_rewards else "none"
    if loss == "bnpo" and args.gradient_accumulation_steps * args.world_size > 1:
        note("loss_type='bnpo' divides by the tokens of the whole update here, and not of each device's batch.")
    settings: Settings = {
        "use": LOSSES[loss][0],
        "average": LOSSES[loss][1],
        "scale_rewards": _choice("scale_rewards", scale, ("group", "batch", "none")),
        "ratio": "token" if level == "token" else "geometric-mean",
        "max_ratio": args.delta,
        "kl_form": "weighted" if args.use_bias_correction_kl else "loss",
        "entropy": args.entropy_coef,
    }
    if args.use_adaptive_entropy:
        settings |= {"entropy_target": args.entropy_target, "entropy_step": args.entropy_coef_delta}
        settings["entropy_range"] = [args.entropy_coef_min, args.entropy_coef_max]
    if loss == "cispo":
        if (cap := 5.0 if args.epsilon_high is None else args.epsilon_high) < 1:
            raise BadConfig(f"With loss_type='cispo', epsilon_high is the largest weight, and {cap} is under 1. Try 5.")
        settings |= {"clip_low": 1.0, "clip_high": cap - 1}
    if loss == "sapo":
        positive, negative = args.sapo_temperature_pos, args.sapo_temperature_neg
        settings["args"] = {"temperature_positive": positive, "temperature_negative": negative}
    if loss == "vespo":
        settings["args"] = {"k_positive": args.vespo_k_pos, "lambda_positive": args.vespo_lambda_pos}
        settings["args"] |= {"k_negative": args.vespo_k_neg, "lambda_negative": args.vespo_lambda_neg}
    each = _choice("multi_objective_aggregation", args.multi_objective_aggregation, AGGREGATIONS) != AGGREGATIONS[0]
    drift = args.off_policy_mask_threshold
    if each or drift is not None:
        base = {"base": settings["use"], "base_args": settings.get("args", {})}
        settings["args"] = base | {"normalises_each": each} | ({} if drift is None else {"most_drift": drift})
        settings["use"] = Extended
    return settings


def engine_settings(args: OnlineConfig, model: Any) -> Settings:
    if not args.use_vllm:
        return {}
    settings: Settings = {"engine.use": "vllm", "engine.memory": args.vllm_gpu_memory_utilization}
    if _choice("vllm_mode", args.vllm_mode, ("colocate", "server")) == "server":
        settings["engine.url"] = args.vllm_server_base_url or f"http://{args.vllm_server_host}:{args.vllm_server_port}"
    is_named = any(key in own_settings(args) for key in ("engine.use", "engine.url", "engine.command"))
    if not is_named and (reason := why_unservable(model) or why_no_vllm(settings.get("engine.url"))):
        note(f"{reason}, so Etude's own engine samples.")
        return {}
    if not getattr(args, "vllm_importance_sampling_correction", False):
        return settings | {"engine.correction": "none"}
    mode = _choice("vllm_importance_sampling_mode", args.vllm_importance_sampling_mode, CORRECTIONS)
    return settings | {
        "engine.correction": mode.partition("_")[0],
        "engine.correction_floor": args.vllm_importance_sampling_clip_min or 0.0,
        "engine.correction_masks": mode.endswith("mask"),
        "engine.correction_cap": args.vllm_importance_sampling_cap or args.vllm_importance_sampling_clip_max or 1e9,
    }
