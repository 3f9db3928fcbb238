"""Fields that Unsloth adds, or that earlier versions of TRL and transformers had, as today's."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch

from etude.errors import suggestion
from etude.trl.fields import BadConfig, names
from etude.utils.console import note

UNLIMITED_TOKENS = 1_000_000

RENAMED = {
    "evaluation_strategy": "eval_strategy",
    "no_cuda": "use_cpu",
    "per_gpu_train_batch_size": "per_device_train_batch_size",
    "vllm_guided_decoding_regex": "vllm_structured_outputs_regex",
    "rloo_k": "num_generations",
    "cliprange": "epsilon",
    "kl_coef": "beta",
    "exp_name": "run_name",
    "normalize_advantage": "normalize_advantages",
    "normalize_reward": "normalize_advantages",
    "num_ppo_epochs": "num_iterations",
    "response_length": "max_completion_length",
}
DROPPED = names("""
    unsloth_num_chunks unsloth_logit_chunk_multiplier unsloth_grpo_mini_batch
    vllm_device vllm_dtype vllm_max_model_len vllm_enable_prefix_caching use_liger_loss wandb_log_unique_prompts
    dataset_num_proc local_rollout_forward_batch_size num_sample_generations
    overwrite_output_dir logging_dir save_safetensors per_gpu_eval_batch_size use_mps_device jit_mode_eval use_ipex
    fp16_opt_level fp16_backend half_precision_backend tpu_num_cores tpu_metrics_debug past_index fsdp_min_num_params
    fsdp_transformer_layer_cls_to_wrap group_by_length use_legacy_prediction_loop include_inputs_for_metrics
    include_tokens_per_second push_to_hub_model_id push_to_hub_organization push_to_hub_token mp_parameters torchdynamo
    ray_scope dispatch_batches split_batches max_seq_length num_processes dataset_configs
""")
"""These are about speed, memory or display, serve a refused one, or are read by `take_hub_fields`."""
STOP = "Use generation_kwargs={'stop': [TEXT]}."
GONE = {
    "adafactor": "Etude uses AdamW. To save memory, use optim='adamw_8bit' or peft_config.",
    "total_episodes": "Use max_steps or num_train_epochs.",
    "num_mini_batches": "Use steps_per_generation.",
    "reward_model_path": "Give it to the trainer, in reward_funcs.",
    "sft_model_path": "Give it to the trainer, as model.",
    "whiten_rewards": "Use normalize_advantages.",
    "token_level_kl": "Use beta, which weighs each rollout's summed KL.",
    "missing_eos_penalty": "Use mask_truncated_completions, or a reward for it.",
    "stop_token": STOP,
    "stop_token_id": STOP,
}
"""These are refused if they are set. Each comes with what to use in its place."""

SAMPLING = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1, "stop": [], "max_tokens": 16}
"""The fields that are taken from vLLM's SamplingParams, each unless it has this default."""
UNSUPPORTED_SAMPLING = names("""
    presence_penalty frequency_penalty min_tokens ignore_eos stop_token_ids bad_words logit_bias allowed_token_ids
    logits_processors guided_decoding structured_outputs
""")


def as_today(given: Mapping[str, Any], known: Collection[str], config: str) -> dict[str, Any]:
    """A config's keywords, with only `known` ones left. What cannot be honoured is refused."""
    fields = {name: value for name, value in given.items() if name in known}
    if "warmup_ratio" in given and not fields.get("warmup_steps"):
        fields.pop("warmup_steps", None)
    for name, value in given.items():
        # transformers let warmup_steps override the ratio.
        if name in known or name in DROPPED or (name == "warmup_ratio" and "warmup_steps" in fields):
            continue
        if name in GONE:
            if value:
                raise BadConfig(f"{name}={value!r:.60} is not supported. {GONE[name]}")
        elif name in TRANSLATED or RENAMED.get(name) in known:
            if value is not None:
                _merge(fields, name, TRANSLATED[name](value) if name in TRANSLATED else {RENAMED[name]: value})
        else:
            raise BadConfig(
                f"{config} has no field '{name}'.{suggestion(name, known)} Etude's own settings go in `etude`."
            )
    return fields


def take_hub_fields(config: Any, given: Mapping[str, Any]) -> None:
    """Set `hub_token` and `hub_model_id` from the three fields that came before them."""
    owner, name = given.get("push_to_hub_organization"), given.get("push_to_hub_model_id")
    config.hub_token = config.hub_token or given.get("push_to_hub_token")
    if (owner or name) and not config.hub_model_id:
        config.hub_model_id = f"{owner}/" * bool(owner) + (name or Path(config.output_dir).absolute().name)


def _merge(fields: dict[str, Any], name: str, meant: Mapping[str, Any]) -> None:
    for key, value in meant.items():
        if isinstance(value, dict):
            fields[key] = value | (fields.get(key) or {})
        elif fields.setdefault(key, value) != value:
            raise BadConfig(
                f"{name} sets {key} to {value!r:.60}, and it is also given as {fields[key]!r:.60}. Keep one."
            )


def _whole_prompts(tokens: int) -> dict[str, Any]:
    note(
        f"As in today's TRL, max_prompt_length={tokens} cuts no prompt. Only those too long for the model are skipped."
    )
    return {"etude": {"data.max_prompt_tokens": UNLIMITED_TOKENS}}


def _warmup(ratio: float) -> dict[str, Any]:
    if not (isinstance(ratio, int | float) and 0 <= ratio < 1):
        raise BadConfig(f"warmup_ratio is {ratio!r:.60}. It must be at least 0 and under 1, or use warmup_steps.")
    return {"warmup_steps": ratio} if ratio else {}


def _sampling(params: Any) -> dict[str, Any]:
    """The config's fields that vLLM's SamplingParams set. Its `n`, `seed` and the like are left to the config."""

    def read(name: str) -> Any:
        return params.get(name) if isinstance(params, Mapping) else getattr(params, name, None)

    if unsupported := sorted(filter(read, UNSUPPORTED_SAMPLING)):
        raise BadConfig(
            f"vllm_sampling_params sets {unsupported[0]}, which is not supported. Use temperature, top_p, top_k, "
            "min_p or generation_kwargs={'stop': [TEXT]}."
        )
    chosen = {name: read(name) for name, idle in SAMPLING.items() if read(name) not in (None, idle, -1)}
    options = {name: chosen.pop(name) for name in ("stop", "max_tokens") if name in chosen}
    return chosen | ({"generation_kwargs": options} if options else {})


TRANSLATED = {
    "max_prompt_length": _whole_prompts,
    "warmup_ratio": _warmup,
    "vllm_sampling_params": _sampling,
}
OLDER = frozenset({*RENAMED, *DROPPED, *GONE, *TRANSLATED})


def get_kbit_device_map() -> dict[str, int] | None:
    """The `device_map` that keeps a quantised model on this process's GPU. TRL had this, and scripts import it."""
    return {"": int(os.environ.get("LOCAL_RANK", 0))} if torch.cuda.is_available() else None
