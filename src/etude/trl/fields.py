"""What becomes of each of TRL's settings: it is mapped, or cannot change the result, or is refused."""

from dataclasses import MISSING, fields
from typing import Any

from etude.errors import EtudeError
from etude.trl.machine import UNSHARDED


class BadConfig(EtudeError, ValueError):
    """A setting of TRL's that cannot be honoured. It is a ValueError too, as TRL's callers expect."""


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


MAPPED = names("""
    etude output_dir seed use_cpu resume_from_checkpoint model_init_kwargs trust_remote_code bf16 fp16
    activation_checkpointing gradient_checkpointing
    per_device_train_batch_size gradient_accumulation_steps generation_batch_size steps_per_generation num_iterations
    num_train_epochs max_steps shuffle_dataset
    learning_rate lr_scheduler_type lr_scheduler_kwargs warmup_steps optim weight_decay adam_beta1
    adam_beta2 adam_epsilon max_grad_norm
    num_generations num_generations_eval max_completion_length temperature top_p top_k min_p generation_kwargs
    chat_template_kwargs max_tool_calling_iterations
    loss_type scale_rewards importance_sampling_level epsilon epsilon_high delta sapo_temperature_neg
    sapo_temperature_pos vespo_k_pos vespo_lambda_pos vespo_k_neg vespo_lambda_neg beta use_bias_correction_kl
    sync_ref_model ref_model_mixup_alpha ref_model_sync_steps entropy_coef reward_weights mask_truncated_completions
    normalize_advantages reward_clip_range router_aux_loss_coef multi_objective_aggregation off_policy_mask_threshold
    push_to_hub hub_token hub_private_repo hub_model_id hub_revision hub_strategy hub_always_push
    use_vllm vllm_mode vllm_server_base_url vllm_server_host vllm_server_port vllm_gpu_memory_utilization
    vllm_importance_sampling_correction vllm_importance_sampling_mode vllm_importance_sampling_clip_max
    vllm_importance_sampling_cap vllm_importance_sampling_clip_min
    use_adaptive_entropy entropy_coef_min entropy_coef_max entropy_coef_delta entropy_target
    logging_strategy logging_steps logging_first_step report_to eval_strategy eval_steps eval_delay eval_on_start
    save_strategy save_steps save_total_limit load_best_model_at_end metric_for_best_model greater_is_better
""")
"""These become Etude's settings, or are acted on by the trainer."""

HARMLESS = names("""
    average_tokens_across_devices tf32 bf16_full_eval fp16_full_eval activation_checkpointing_kwargs
    gradient_checkpointing_kwargs torch_compile torch_compile_backend torch_compile_mode use_liger_kernel
    liger_kernel_config use_cache torch_empty_cache_steps pad_to_multiple_of cache_implementation
    use_transformers_continuous_batching transformers_continuous_batching_config use_transformers_paged
    log_on_each_node logging_nan_inf_filter include_num_input_tokens_seen log_level log_level_replica disable_tqdm
    run_name project trackio_space_id trackio_bucket_id trackio_static_space_id skip_memory_metrics debug
    log_completions log_multimodal num_completions_to_print log_unique_prompts
    per_device_eval_batch_size prediction_loss_only eval_do_concat_batches eval_use_gather_object
    eval_accumulation_steps include_for_metrics batch_eval_metrics do_train do_eval do_predict
    save_only_model save_on_each_node enable_jit_checkpoint restore_callback_states_from_checkpoint full_determinism
    optim_args optim_target_modules auto_find_batch_size ignore_data_skip
    accelerator_config dataloader_drop_last dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers
    dataloader_prefetch_factor dataloader_multiprocessing_context dataloader_in_order remove_unused_columns label_names
    train_sampling_strategy length_column_name data_seed label_smoothing_factor disable_dropout
    ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers ddp_static_graph ddp_backend ddp_timeout
    local_rank fsdp_config ds3_gather_for_generation
    vllm_model_impl vllm_enable_sleep_mode vllm_server_timeout vllm_group_port vllm_max_model_length
""")
"""These are about speed, memory or display, or TRL's online trainers ignore them too."""

UNUSED = {
    "fsdp": UNSHARDED,
    "deepspeed": f"Nor is an optimiser or a schedule in its file. {UNSHARDED}",
    "parallelism_config": UNSHARDED,
    "log_completions_hub_repo": "The run's samples.jsonl has the completions.",
    "cast_lm_head_to_fp32": "bf16=False keeps the whole model in fp32.",
    "vllm_tensor_parallel_size": "For several GPUs, start `vllm serve` yourself, and use vllm_mode='server'.",
}
"""These are about memory, rounding or logs too, but whoever sets one should hear that it does nothing here."""

REFUSED = {
    "neftune_noise_alpha": "It would part the learner from the sampler. To explore, use entropy_coef.",
    "repetition_penalty": "It would part the sampler from the learner. Use a reward against repetition.",
    "vllm_structured_outputs_regex": "Use a reward for the format.",
    "top_entropy_quantile": "Use entropy_coef, or an objective of your own.",
}
"""These are refused unless they have their defaults. Each comes with the nearest thing that works."""


def unmapped(config: Any, kind: type) -> dict[str, Any]:
    """The values that `config` sets and Etude does not act on. A field that a newer transformers adds is among them.

    Only `kind`'s fields count, since those that a user's subclass adds are for its script to read.
    """
    found = {}
    for field in fields(kind):
        default = field.default_factory() if field.default_factory is not MISSING else field.default
        value = getattr(config, field.name, default)
        if field.name not in MAPPED | HARMLESS and value != default and (value or default):
            found[field.name] = value
    return found


def check_fields(config: Any, kind: type) -> None:
    """Refuse, by name, each setting that would change what is learned and would otherwise be dropped."""
    refused = {name: value for name, value in unmapped(config, kind).items() if name not in UNUSED}
    advised = ((name, value, REFUSED.get(name, "Leave it out.")) for name, value in refused.items())
    if refused:
        raise BadConfig(" ".join(f"{name}={value!r:.60} is not supported. {advice}" for name, value, advice in advised))
