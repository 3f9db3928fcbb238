"""TRL's settings, with its names and defaults. `fields.py` says what becomes of each."""

import inspect
import json
import os
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

from transformers import TrainingArguments
from transformers.utils import is_torch_tf32_available

from etude.trl.fields import BadConfig as BadConfig
from etude.trl.fields import check_fields
from etude.trl.machine import leave_unsharded
from etude.trl.older import as_today, take_hub_fields
from etude.utils.console import note
from etude.utils.secrets import redacted

if TYPE_CHECKING:
    Options = dict[str, Any] | None
else:
    Options = dict | str | None  # A command line gives JSON, which is read as the config is made.
# On a command line, such a field may be named without a value.
FLAG = {"nargs": "?", "const": True}
# transformers refuses these on a machine that lacks the hardware or the package. Etude decides for itself.
WITHHELD = ("bf16", "bf16_full_eval", "fsdp", "deepspeed", "parallelism_config", "auto_find_batch_size")
FORMER_ADAMW = ("adamw_hf", "adamw_apex_fused")


class TakesOlderFields(type):
    """Lets a config take older fields. It is a metaclass, since each dataclass that extends a config has a new init."""

    def __call__(cls: Any, *args: Any, **given: Any) -> Any:
        taken = inspect.signature(cls.__init__).parameters.values()
        known = {each.name for each in fields(cls) if each.init} | {parameter.name for parameter in taken}
        config = type.__call__(cls, *args, **as_today(given, known, cls.__name__))
        vars(config).update({name: value for name, value in given.items() if name not in known})  # Scripts read them.
        take_hub_fields(config, given)
        return config


@dataclass
class Portable(metaclass=TakesOlderFields):
    """A mixin, put before `TrainingArguments`, that lets a config written for another machine or version be made."""

    etude: Options = None
    """Etude's own settings, which override the rest, as in {"optim.lr": "auto", "curriculum": "curator"}."""

    def __post_init__(self: Any) -> None:
        leave_unsharded()
        self.etude = json.loads(self.etude) if isinstance(self.etude, str) else self.etude
        self.optim = "adamw_torch" if self.optim in FORMER_ADAMW else self.optim
        self.tf32 = None if self.tf32 and not is_torch_tf32_available() else self.tf32
        self._fit_a_group()
        withheld = {name: getattr(self, name) for name in WITHHELD if getattr(self, name) or name == "bf16"}
        vars(self).update({name: False if "bf16" in name else None for name in withheld})
        super().__post_init__()  # type: ignore[misc]
        vars(self).update(withheld)

    def _fit_a_group(self: Any) -> None:
        """Raise a batch that is too small for a group, as Unsloth does. TRL once counted a batch in prompts."""
        size, group = self.per_device_train_batch_size, self.num_generations
        step = size * self.gradient_accumulation_steps * int(os.environ.get("WORLD_SIZE", 1))
        if size < group and step % group and not (self.generation_batch_size or self.steps_per_generation):
            note(f"per_device_train_batch_size is raised from {size} to {group}, so that a step has whole groups.")
            self.per_device_train_batch_size = group

    def to_dict(self) -> dict[str, Any]:
        """The config without its secrets, since trackers are sent this."""
        plain = json.loads(json.dumps(redacted(self.etude), default=lambda value: type(value).__name__))
        return dict(super().to_dict(), etude=plain)  # type: ignore[misc]


@dataclass
class OnlineConfig(Portable, TrainingArguments):  # type: ignore[misc]
    """What GRPO's and RLOO's settings have in common."""

    _VALID_DICT_FIELDS = (
        *TrainingArguments._VALID_DICT_FIELDS,
        *("model_init_kwargs", "generation_kwargs", "chat_template_kwargs", "transformers_continuous_batching_config"),
    )

    learning_rate: float = 1e-6
    logging_steps: float = 10
    bf16: bool | None = field(default=None, metadata=FLAG)
    remove_unused_columns: bool | None = False
    activation_checkpointing: bool | None = field(default=None, metadata=FLAG)
    gradient_checkpointing: bool | None = field(default=None, metadata=FLAG)

    model_init_kwargs: Options = None
    trust_remote_code: bool = False
    router_aux_loss_coef: float | None = None
    disable_dropout: bool = False
    num_generations: int = 8
    num_generations_eval: int | None = None
    max_completion_length: int | None = 512
    ds3_gather_for_generation: bool = True
    shuffle_dataset: bool | None = True
    pad_to_multiple_of: int | str | None = "auto"
    generation_batch_size: int | None = None
    steps_per_generation: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int | None = 0
    min_p: float | None = None
    generation_kwargs: Options = None
    chat_template_kwargs: Options = None
    repetition_penalty: float = 1.0
    cache_implementation: str | None = None
    use_vllm: bool = False
    vllm_mode: str = "colocate"
    vllm_model_impl: str = "vllm"
    vllm_enable_sleep_mode: bool = False
    vllm_structured_outputs_regex: str | None = None
    vllm_server_base_url: str | None = None
    vllm_server_host: str = "0.0.0.0"
    vllm_server_port: int = 8000
    vllm_server_timeout: float = 240.0
    vllm_group_port: int = 51216
    vllm_gpu_memory_utilization: float = 0.3
    vllm_max_model_length: int | None = None
    vllm_tensor_parallel_size: int = 1
    beta: float = 0.0
    num_iterations: int = 1
    epsilon: float = 0.2
    epsilon_high: float | None = None
    reward_weights: list[float] | None = None
    mask_truncated_completions: bool = False
    sync_ref_model: bool = False
    ref_model_mixup_alpha: float = 0.6
    ref_model_sync_steps: int = 512
    log_completions: bool = False
    log_multimodal: bool = True
    num_completions_to_print: int | None = None
    log_unique_prompts: bool = False
    use_transformers_continuous_batching: bool = False
    transformers_continuous_batching_config: Options = None
    use_transformers_paged: bool = False

    def __post_init__(self) -> None:
        check_fields(self, next(kind for kind in type(self).__mro__ if kind.__module__ == __name__))
        super().__post_init__()
        self._size_batches()

    def _size_batches(self) -> None:
        batch = self.per_device_train_batch_size * self.world_size
        if self.steps_per_generation and self.generation_batch_size not in (None, batch * self.steps_per_generation):
            raise BadConfig("generation_batch_size and steps_per_generation each decide the other. Set one of them.")
        if self.generation_batch_size is None:
            self.generation_batch_size = batch * (self.steps_per_generation or self.gradient_accumulation_steps)
        self.steps_per_generation = self.generation_batch_size // batch
        if self.num_generations < 2:
            raise BadConfig(f"num_generations is {self.num_generations}, and a group needs at least 2.")
        for name, size in (("num_generations", self.num_generations), ("the batch of all devices", batch)):
            if self.generation_batch_size % size:
                raise BadConfig(
                    f"generation_batch_size ({self.generation_batch_size}) must be divisible by {name} ({size}). "
                    "Unless you set it, it is per_device_train_batch_size × gradient_accumulation_steps × the devices."
                )


@dataclass
class GRPOConfig(OnlineConfig):
    cast_lm_head_to_fp32: bool = False
    delta: float | None = None
    sapo_temperature_neg: float = 1.05
    sapo_temperature_pos: float = 1.0
    vespo_k_pos: float = 2.0
    vespo_lambda_pos: float = 3.0
    vespo_k_neg: float = 3.0
    vespo_lambda_neg: float = 2.0
    importance_sampling_level: str = "token"
    multi_objective_aggregation: str = "sum_then_normalize"
    scale_rewards: str = "group"
    loss_type: str = "dapo"
    top_entropy_quantile: float = 1.0
    entropy_coef: float = 0.0
    use_adaptive_entropy: bool = False
    entropy_coef_min: float = 0.0
    entropy_coef_max: float = 1.0
    entropy_coef_delta: float = 0.005
    entropy_target: float = 0.2
    max_tool_calling_iterations: int | None = None
    vllm_importance_sampling_correction: bool = True
    vllm_importance_sampling_mode: str = "sequence_mask"
    vllm_importance_sampling_clip_max: float | None = 3.0
    vllm_importance_sampling_clip_min: float | None = None
    vllm_importance_sampling_cap: float | None = None
    off_policy_mask_threshold: float | None = None
    use_bias_correction_kl: bool = True
    log_completions_hub_repo: str | None = None


@dataclass
class RLOOConfig(OnlineConfig):
    num_generations: int = 2
    beta: float = 0.05
    normalize_advantages: bool = False
    reward_clip_range: list[float] | None = None
