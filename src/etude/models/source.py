"""The model that the settings name. Its tokenizer and limits are known before its weights load."""

import copy
import json
import os
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import torch
import xxhash
from transformers import PretrainedConfig

from etude.config import Config
from etude.config.sources import TINY_MODEL
from etude.errors import EtudeError
from etude.models import adapters, image_text, loading, quantization, saving, tiny
from etude.models.footprint import ImageSizes
from etude.models.hardware import capacity, choose_device, choose_dtype
from etude.models.image_encoder import ImageCache
from etude.models.policy import Policy
from etude.models.processor import ImageProcessor, copy_processor, has_processor
from etude.models.prompts import Prompter
from etude.models.saving import Form
from etude.utils.console import note
from etude.utils.distributed import ProcessGroup
from etude.utils.files import link_tree, replacing
from etude.utils.fingerprints.weights import ADAPTER_FILES, files_digest, object_digest
from etude.utils.seeds import derive_seed

# These families' activations pass fp16's largest number.
OVERFLOW_IN_FP16 = ("gemma", "glm")
# The longest prompt is taken to be this long until the data is read, and for an environment's prompts.
ASSUMED_PROMPT_TOKENS = 512

Kind = TypeVar("Kind", bound=Policy)


class ModelSource:
    """Checks a model against the settings, loads policies from it, and saves them."""

    def __init__(
        self, model: Any, tokenizer: Any, config: Config, processes: ProcessGroup | None = None, policies: int = 1
    ) -> None:
        """`model` and `tokenizer` are names or loaded objects. `policies` is how many are made from the model."""
        if model is None:
            raise EtudeError("No model is set. Add model=NAME, with a hub name or a folder.")
        self._model = model
        self.is_callers = not isinstance(model, str)
        self.name = config.model if self.is_callers else model
        self._config = config
        self.processes = processes or ProcessGroup()
        self._shards = self.processes.size > 1 and config.optim.shards
        self.device = choose_device(config.device)
        trust = config.trust_remote_code
        self._base, self._adapter = None, {}
        if self.is_callers:
            if not hasattr(model, "generate"):
                raise EtudeError(f"model must be a name or a causal language model, not a {type(model).__name__}.")
            model_config, origin = model.config, model.name_or_path
            if tokenizer is None and not origin:
                raise EtudeError("This model was not loaded by name, so pass its tokenizer too: tokenizer=...")
        elif model == TINY_MODEL:
            model_config, origin = tiny.tiny_config(), model
        else:
            self._adapter = adapters.adapter_config(model)
            self._base = self._adapter.get("base_model_name_or_path")
            model_config = loading.load_model_config(self._base or model, trust)
            origin = model if self._base and Path(model, "tokenizer_config.json").is_file() else self._base or model
        if model_config.is_encoder_decoder:
            raise EtudeError(f"'{origin}' is an encoder-decoder model. Etude trains causal language models.")
        homes = [name for name in (tokenizer, origin) if name and isinstance(name, str)]
        processor = next(filter(has_processor, homes), self._base or origin or next(iter(homes), None))
        if hasattr(tokenizer, "image_processor"):
            processor, tokenizer = tokenizer, tokenizer.tokenizer
        tokenizer = origin if tokenizer is None else tokenizer
        if isinstance(tokenizer, str):
            tokenizer = tiny.tiny_tokenizer() if tokenizer == TINY_MODEL else loading.load_tokenizer(tokenizer, trust)
        known = getattr(model_config.get_text_config(), "vocab_size", None)
        if known and tokenizer.vocab_size > known:
            raise EtudeError(f"The tokenizer has {tokenizer.vocab_size} tokens, but the model reads only {known}.")
        data = config.data
        self.processor = None
        if (
            config.vision
            and processor is not None
            and image_text.is_image_text(model_config)
            and not self._adapts_text_alone
        ):
            self.processor = ImageProcessor(origin, processor, model_config, tokenizer, data.processor_args, trust)
        self._image_cache = ImageCache(int(config.optim.image_cache_gib * 2**30))
        name = origin or type(model).__name__
        self.prompter = Prompter(tokenizer, data.system, data.chat, data.chat_args, data.ignore, self.processor, name)
        self._model_config, self.quantized_by = model_config, quantization.stored_method(model_config)
        self.fp16_is_safe = not model_config.model_type.startswith(OVERFLOW_IN_FP16)
        # FSDP, vLLM and 4-bit weights have products and rounding of their own.
        is_plain = not (self._shards or config.engine.is_vllm or config.optim.quantize or self.quantized_by)
        width = getattr(model_config.get_text_config(), "hidden_size", 0) if is_plain else 0
        self.dtype = choose_dtype(config.optim.dtype, self.device, self.fp16_is_safe, width)
        self.capacity = int(config.optim.memory_gib * 2**30) if config.optim.memory_gib else capacity(self.device)
        self.prompt_tokens = ASSUMED_PROMPT_TOKENS
        """The length of the longest prompt."""
        self.image_sizes = ImageSizes()
        self.policies = policies
        self.context = loading.context_length(model_config)
        self.home: str | None = model.name_or_path if self.is_callers else self._base or model
        """The name or folder of the weights that are not an adapter's."""
        self.home = None if self.home == TINY_MODEL else self.home
        self.will_have_adapter = bool(self._base or config.optim.lora_rank or hasattr(model, "active_peft_config"))
        self.origin: Path | None = None
        """Where to keep what the model's name does not load. A job that will save the model sets it."""
        self._form = Form.PLAIN
        self._check_options()

    @cached_property
    def _adapts_text_alone(self) -> bool:
        """Whether the model is an adapter that was made on an image-text model's language model, without the tower."""
        return bool(self._base) and not adapters.fits_whole_checkpoint(self._model)

    def keep_dtype(self, name: str) -> None:
        """On a CPU, make `auto` the type that a run began with. If that is 'auto' too, ignore the model's width."""
        if self._config.optim.dtype == "auto" and self.device.type == "cpu" and name != "float16":
            self.dtype = choose_dtype(name, self.device, self.fp16_is_safe)

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def fingerprints(self) -> dict[str, str]:
        tokenizer = self.prompter.tokenizer
        text = json.dumps([tokenizer.chat_template, len(tokenizer)]).encode()
        found = {"tokenizer or chat template": xxhash.xxh3_64_hexdigest(text)}
        if not self.is_callers:
            adapter = files_digest(self._model, ADAPTER_FILES) if self._base else ""
            if self.home:
                # The file's own entries count, since each version of transformers fills in other defaults.
                entries = saving.computation(PretrainedConfig.get_config_dict(self.home)[0])
                found["config.json"] = xxhash.xxh3_64_hexdigest(json.dumps(entries, sort_keys=True).encode())
            return found | {"weights": f"files:{self.base_digest()}{adapter}"}
        return found | {"weights": object_digest(self._model, tokenizer)}

    def base_digest(self) -> str:
        return files_digest(self.home) if self.home else ""

    def _check_options(self) -> None:
        quantization.check_method(str(self.name), self._model_config, bool(self._config.optim.quantize))
        if self._config.optim.quantize:
            if self.is_callers or not self.home:
                raise EtudeError("optim.quantize works as a model loads, so it needs a hub name or a folder in model.")
            if not self.will_have_adapter:
                raise EtudeError("optim.quantize freezes the weights, so it needs an adapter. Set optim.lora_rank=16.")
            if self._shards:
                raise EtudeError("4-bit weights cannot be sharded. Use optim.parallel=ddp, or drop optim.quantize.")
            quantization.four_bit(torch.float32)
        if self._shards and self.is_callers:
            raise EtudeError("FSDP shards a model as it loads, so it needs a hub name or a folder in model.")
        if self.will_have_adapter and not self.home and (self._shards or self._config.engine.is_vllm):
            raise EtudeError("With FSDP or vLLM, an adapter needs a hub name or a folder in model.")

    def check_trainable(self) -> None:
        if not quantization.stored_bytes(self._model_config):
            return
        if not self.will_have_adapter:
            raise EtudeError(
                f"'{self.name}' is quantised with {self.quantized_by}, and such weights cannot be trained. Train an "
                "adapter on them with optim.lora_rank=16, or name the checkpoint that it was made from."
            )
        if self._shards:
            raise EtudeError(f"'{self.name}' is quantised, so it cannot be sharded. Use optim.parallel=ddp.")

    @property
    def pending_rank(self) -> int:
        """The rank of the adapter that the skeleton is yet to be given."""
        if hasattr(self._model, "active_peft_config"):
            return 0
        return int(self._adapter.get("r") or self._config.optim.lora_rank)

    def skeleton(self) -> Any:
        """The model with no memory behind its weights, the caller's own, or None if its code cannot be built so."""
        if self.is_callers:
            return adapters.network_of(self._model)
        config, trust = copy.deepcopy(self._model_config), self._config.trust_remote_code
        try:
            with torch.device("meta"):
                return image_text.model_class(config).from_config(config, trust_remote_code=trust)
        except Exception:  # An architecture's own code may raise anything.
            return None

    def load_dequantized(self) -> Policy:
        """Load the model for export, unquantised, since an adapter merged into 4-bit weights would be rounded away."""
        model = self._load_model(
            self.dtype, True, dequantize=self.quantized_by == "bitsandbytes" or bool(self._config.optim.quantize)
        )
        return self._policy(Policy, model, runs=False)

    def load(self, trainable: bool = True) -> Policy:
        return self.load_copies(1, trainable)[0]

    def load_copies(self, count: int, trainable: bool) -> list[Policy]:
        """Load policies that start alike. Each has its own trained weights, and all share the frozen ones."""
        if self._shards and trainable:
            return [self._load_sharded() for _ in range(count)]
        # Weights that will be trained load in fp32, for their masters. So does a saved model on a CPU, where the
        # policy rounds it as its run did.
        was_trained = self.device.type == "cpu" and self._model_config.dtype == torch.float32
        is_exact = not self.will_have_adapter and (trainable or was_trained)
        model = self._load_model(torch.float32 if is_exact else self.dtype, trainable)
        self._keep_origin(model)
        frozen_weights = {id(w): w for w in model.parameters() if not (trainable and w.requires_grad)}
        models = [model, *(copy.deepcopy(model, dict(frozen_weights)) for _ in range(count - 1))]
        return [self._policy(Policy, replica, trainable=trainable, processes=self.processes) for replica in models]

    def load_sampler(self) -> Policy:
        """Load a whole copy of a sharded policy, to sample from."""
        return self._policy(Policy, self._load_model(self.dtype, trainable=True), trainable=False)

    def _policy(self, kind: type[Kind], model: Any, **options: Any) -> Kind:
        stop_ids = loading.stop_ids(model, self.prompter.turn_ends)
        images = (self.processor, self._image_cache) if self.processor else None
        return kind(model, self.dtype, stop_ids, self.context, decode=self.prompter.verbatim, images=images, **options)

    def _load_sharded(self) -> Policy:
        from etude.models.sharding import ShardedPolicy

        # In the files' own type, a machine's processes can share the pages that the weights are read from.
        model = self._load_model("auto", True, torch.device("cpu"))
        self._keep_origin(model)
        policy = self._policy(ShardedPolicy, model, processes=self.processes)
        policy.shard(self.device)
        return policy

    def _load_pretrained(self, dtype: Any, device: torch.device, dequantize: bool) -> Any:
        config, stored = self._config, self._model_config
        whole = config.vision or config.optim.freeze_vision
        if self._base and image_text.is_image_text(stored):
            whole = not self._adapts_text_alone
        if self.quantized_by in quantization.DEQUANTIZED:
            note(f"{self.name} is stored in {self.quantized_by}, which cannot be trained, so it is dequantised.")
        options = quantization.loading_options(stored, bool(config.optim.quantize), dtype)
        kind, name = image_text.model_class(stored, whole), self._base or self._model
        model = loading.load_model(kind, name, dtype, device, config.trust_remote_code, **options)
        if config.optim.quantize and any(w.ndim == 3 and "experts" in key for key, w in model.named_parameters()):
            note(
                "optim.quantize leaves the experts whole, which are most of this model: bitsandbytes cannot hold them."
            )
        model = model.dequantize(dtype) if dequantize else model
        for module in model.modules():
            if hasattr(module, "compute_dtype"):  # A 4-bit checkpoint names its maker's, which this card may lack.
                module.compute_dtype = self.dtype
        return adapters.load_adapter(model, self._model) if self._base else model

    def _load_model(
        self, dtype: Any, trainable: bool, device: torch.device | None = None, dequantize: bool = False
    ) -> Any:
        config, optim, device = self._config, self._config.optim, device or self.device
        if trainable:
            self.check_trainable()
        if self.is_callers:
            model = self._model.to(device)
        elif self._model == TINY_MODEL:
            model = tiny.tiny_model(config.warm_start.seed).to(device)
        else:
            model = self._load_pretrained(dtype, device, dequantize)
        quantization.check_loaded(str(self.name), model, trainable)
        quantization.keep_differentiable(model)
        network = adapters.network_of(model)
        if hasattr(model, "active_peft_config"):
            rank = getattr(model.active_peft_config, "r", None)
            if optim.lora_rank not in (0, rank):
                raise EtudeError(f"optim.lora_rank is {optim.lora_rank}, but the model's own adapter has rank {rank}.")
            if trainable:
                model.set_adapter(model.active_adapter)  # One that was loaded for inference is frozen.
        elif optim.lora_rank and trainable:
            seed = derive_seed(config.seed, "lora")
            excluded = image_text.vision_pattern(model) if optim.freeze_vision else None
            model = adapters.add_lora(model, optim.lora_rank, optim.lora_alpha, optim.lora_targets, seed, excluded)
        if optim.freeze_vision:
            image_text.freeze_vision(network)
        if trainable and not any(weight.requires_grad for weight in model.parameters()):
            raise EtudeError("Every weight of the model is frozen. Unfreeze some, or set optim.lora_rank.")
        return model

    def _keep_origin(self, model: Any) -> None:
        """Decide how the model will be saved, and keep what its checkpoints need that its name does not load."""
        if not self.origin:
            return
        config, base, has_adapter = self._config, self.origin / "base", hasattr(model, "active_peft_config")
        is_named = bool(self.home) and not (self.is_callers or self._base or config.optim.quantize)
        self._form = saving.form_of(model, config.trust_remote_code, is_named)
        if self._form is Form.MERGED and (self._shards or config.engine.is_vllm):
            raise EtudeError(
                f"FSDP and vLLM load the base by its name, and '{self.home}' with this adapter is not this model. Save "
                "the model with its adapter merged, and name that folder in model."
            )
        # Extending a run replaces its models.
        in_a_run = self._form is Form.PLAIN and has_adapter and Path(self.home or "", "etude.json").is_file()
        self._form = Form.LINKED_BASE if in_a_run else self._form
        needs_base = self._form is not Form.PLAIN
        if not (has_adapter and (needs_base or self.is_callers)) or (base if needs_base else self.origin).exists():
            return
        self.origin.parent.mkdir(exist_ok=True)
        with replacing(self.origin) as partial, loading.no_bars():
            model.save_pretrained(partial, save_embedding_layers=False)
            self._save_tokenizer(model, partial)
            if in_a_run:
                link_tree(Path(str(self.home)), partial / base.name, with_folders=False)
            elif needs_base:
                saving.save_base(model, partial / base.name)
                self._save_tokenizer(model, partial / base.name)
            if needs_base and (partial / "adapter_config.json").exists():
                saving.name_base(partial, base, not in_a_run)

    def export(self, policy: Policy, folder: Path) -> None:
        """Save the fp32 masters, with the tokenizer."""
        if self._form is Form.MERGED:
            with policy.using_exact_weights():
                merged = saving.merged_copy(policy.model)
            policy = Policy(
                merged, torch.float32, policy.stop_ids, trainable=False, processes=policy.processes, runs=False
            )
        policy.save(os.fspath(folder))
        if policy.processes.is_main:
            self._save_tokenizer(policy.network, folder)
            if self._form in (Form.OWN_BASE, Form.LINKED_BASE) and self.origin:
                saving.name_base(folder, self.origin / "base", self._form is Form.OWN_BASE)

    def _save_tokenizer(self, model: Any, folder: Path) -> None:
        if self.processor:
            self.processor.save(folder)
        elif self.home and image_text.is_image_text(model.config):
            copy_processor(self.home, folder)
        self.prompter.tokenizer.save_pretrained(os.fspath(folder))
