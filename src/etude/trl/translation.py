"""TRL's settings as Etude's."""

from collections.abc import Collection
from typing import Any

import torch

from etude.config import Settings
from etude.console import note
from etude.protocols import Curriculum, Run
from etude.trl.config import BadConfig, GRPOConfig, OnlineConfig, RLOOConfig
from etude.trl.steps import StepPlan
from etude.types import Problem, State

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
SCHEDULES = {name: name for name in ("linear", "cosine", "constant")}
SCHEDULES |= {"constant_with_warmup": "constant", "cosine_with_min_lr": "cosine"}
GENERATION = {"temperature": "temperature", "top_p": "top_p", "top_k": "top_k", "min_p": "min_p"}
GENERATION |= {"max_new_tokens": "max_tokens", "max_tokens": "max_tokens", "stop_strings": "stop", "stop": "stop"}
ADAMW = ("adamw_torch", "adamw_torch_fused", "paged_adamw_32bit")
SMALLER_ADAMW = ("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "adamw_torch_8bit", "adamw_torch_4bit")
"""These round AdamW's moments to save memory."""
CORRECTIONS = ("token_truncate", "token_mask", "sequence_truncate", "sequence_mask")
UNLIMITED_TOKENS, UNLIMITED_SECONDS = 1_000_000, 86_400


class InOrder(Curriculum):
    """For `shuffle_dataset=False`."""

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


def sampling_settings(args: OnlineConfig) -> Settings:
    """Those that an evaluation needs too."""
    by_bf16 = {None: "auto", True: "bfloat16" if torch.cuda.is_available() else "auto"}
    settings: Settings = {
        "seed": args.seed,
        "device": "cpu" if args.use_cpu else "auto",
        "optim.dtype": "float16" if args.fp16 else by_bf16.get(args.bf16, "float32"),
        "trust_remote_code": args.trust_remote_code,
        "data.prompt": "prompt",
        "data.chat": False,
        "data.ignore": ["tools"],  # TRL gives that column to the rewards alone.
        "data.chat_args": args.chat_template_kwargs or {},
        "data.placeholders": [],
        "data.context": [],  # A prompt is finished, and the other columns are for the rewards.
        "reward.check": False,
        "reward.timeout": UNLIMITED_SECONDS,
        "rollout.group": args.num_generations,
        "rollout.max_tokens": args.max_completion_length or UNLIMITED_TOKENS,
        "rollout.temperature": args.temperature,
        "rollout.top_p": args.top_p,
        "rollout.top_k": max(0, args.top_k or 0),
        "rollout.min_p": args.min_p or 0.0,
        "eval.samples": args.num_generations_eval or args.num_generations,
        "tools.rounds": getattr(args, "max_tool_calling_iterations", None) or 1000,
    }
    for name, value in (args.generation_kwargs or {}).items():
        if (name, value) != ("do_sample", True):
            settings[f"rollout.{GENERATION[_choice('a key of generation_kwargs', name, GENERATION)]}"] = value
    return settings | {"eval.temperature": settings["rollout.temperature"]}


def training_settings(args: OnlineConfig, plan: StepPlan) -> Settings:
    if (optimizer := _choice("optim", args.optim, ADAMW + SMALLER_ADAMW)) in SMALLER_ADAMW:
        note(f"optim='{optimizer}' runs as AdamW in 32 bits here, which takes 8 bytes for each trained weight.")
    recomputes = [value for value in (args.activation_checkpointing, args.gradient_checkpointing) if value is not None]
    settings = {
        "steps": plan.batches(plan.updates),
        "rollout.problems": plan.problems,
        "curriculum.use": "uniform" if args.shuffle_dataset else InOrder,
        "safeguards.recover": False,
        "optim.updates": plan.updates,
        "optim.minibatches": plan.minibatches,
        "optim.epochs": plan.passes,
        "optim.betas": [args.adam_beta1, args.adam_beta2],
        "optim.epsilon": args.adam_epsilon,
        "optim.weight_decay": args.weight_decay,
        "optim.max_grad_norm": args.max_grad_norm or 0.0,
        "optim.gradient_checkpointing": any(recomputes) if recomputes else "auto",
        "eval.every": plan.batches(plan.interval(args.eval_strategy, args.eval_steps)),
        "eval.at_start": args.eval_on_start,
        "checkpoint.every": plan.batches(plan.interval(args.save_strategy, args.save_steps)),
        "checkpoint.keep": plan.updates,  # `Events` applies save_total_limit, which spares the best.
        "checkpoint.best": False,
    }
    return sampling_settings(args) | settings | _schedule(args, plan) | objective_settings(args) | _engine(args)


def _schedule(args: OnlineConfig, plan: StepPlan) -> Settings:
    kind, options = _choice("lr_scheduler_type", args.lr_scheduler_type, SCHEDULES), args.lr_scheduler_kwargs or {}
    for name in options:
        _choice(f"a key of {kind}'s lr_scheduler_kwargs", name, ("min_lr", "min_lr_rate") * ("min_lr" in kind))
    return {
        "optim.lr": args.learning_rate,
        "optim.schedule": SCHEDULES[kind],
        "optim.warmup_steps": 0 if kind == "constant" else args.get_warmup_steps(plan.updates),
        "optim.min_lr_share": options["min_lr"] / args.learning_rate
        if "min_lr" in options
        else options.get("min_lr_rate", 0),
    }


def objective_settings(args: OnlineConfig) -> Settings:
    settings: Settings = {
        "kl": args.beta,
        "clip_low": args.epsilon,
        "clip_high": args.epsilon if args.epsilon_high is None else args.epsilon_high,
        "mask_truncated": args.mask_truncated_completions,
        "reference_every": args.ref_model_sync_steps if args.sync_ref_model and args.beta else 0,
        "reference_mix": args.ref_model_mixup_alpha,
    }
    if isinstance(args, RLOOConfig):
        scale = "advantages" if args.normalize_advantages else "none"
        settings |= {"use": "rloo", "kl_form": "reward", "scale_rewards": scale, "reward_clip": args.reward_clip_range}
    elif isinstance(args, GRPOConfig):
        settings |= _grpo_objective(args)
    return {f"objective.{key}": value for key, value in settings.items()}


def _grpo_objective(args: GRPOConfig) -> Settings:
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
    return settings


def _engine(args: OnlineConfig) -> Settings:
    if not args.use_vllm:
        return {}
    settings: Settings = {"engine.use": "vllm", "engine.memory": args.vllm_gpu_memory_utilization}
    if _choice("vllm_mode", args.vllm_mode, ("colocate", "server")) == "server":
        settings["engine.url"] = args.vllm_server_base_url or f"http://{args.vllm_server_host}:{args.vllm_server_port}"
    if not (isinstance(args, GRPOConfig) and args.vllm_importance_sampling_correction):
        return settings | {"engine.correction": "none"}
    mode = _choice("vllm_importance_sampling_mode", args.vllm_importance_sampling_mode, CORRECTIONS)
    return settings | {
        "engine.correction": mode.partition("_")[0],
        "engine.correction_masks": mode.endswith("mask"),
        "engine.correction_cap": args.vllm_importance_sampling_cap or args.vllm_importance_sampling_clip_max or 1e9,
    }
