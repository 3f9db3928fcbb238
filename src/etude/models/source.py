"""The model that the settings name. Its tokenizer and limits are known before its weights load."""

import copy
import os
from pathlib import Path
from typing import Any

import torch

from etude.config import Config
from etude.config.sources import TINY_MODEL
from etude.errors import EtudeError
from etude.models import loading, tiny
from etude.models.hardware import choose_device, choose_dtype
from etude.models.policy import Policy
from etude.models.prompts import Prompter
from etude.seeds import derive_seed


class ModelSource:
    def __init__(self, model: Any, tokenizer: Any, config: Config) -> None:
        """`model` and `tokenizer` are names or loaded objects."""
        if model is None:
            raise EtudeError("No model is set. Add model=NAME, with a hub name or a folder.")
        self._model = model
        self.is_callers = not isinstance(model, str)
        self.name = config.model if self.is_callers else model
        self._config = config
        self._device = choose_device(config.device)
        trust = config.trust_remote_code
        self._base = None
        if self.is_callers:
            if not hasattr(model, "generate"):
                raise EtudeError(f"model must be a name or a causal language model, not a {type(model).__name__}.")
            model_config, home = model.config, model.name_or_path
            if tokenizer is None and not home:
                raise EtudeError("This model was not loaded by name, so pass its tokenizer too: tokenizer=...")
        elif model == TINY_MODEL:
            model_config, home = tiny.tiny_config(), model
        else:
            self._base = loading.adapter_base(model)
            model_config = loading.load_model_config(self._base or model, trust)
            home = model if self._base and Path(model, "tokenizer_config.json").is_file() else self._base or model
        if model_config.is_encoder_decoder:
            raise EtudeError(f"'{home}' is an encoder-decoder model. Etude trains causal language models.")
        tokenizer = home if tokenizer is None else tokenizer
        if isinstance(tokenizer, str):
            tokenizer = tiny.tiny_tokenizer() if tokenizer == TINY_MODEL else loading.load_tokenizer(tokenizer, trust)
        known = getattr(model_config.get_text_config(), "vocab_size", None)
        if known and tokenizer.vocab_size > known:
            raise EtudeError(f"The tokenizer has {tokenizer.vocab_size} tokens, but the model reads only {known}.")
        self.prompter = Prompter(tokenizer, config.data.system, config.data.chat, config.data.chat_args)
        self.context = loading.context_length(model_config)

    def load(self, trainable: bool = True) -> Policy:
        return self.load_copies(1, trainable)[0]

    def load_copies(self, count: int, trainable: bool) -> list[Policy]:
        """Policies that start alike. Each has its own trained weights, and all share the frozen ones."""
        config, optim = self._config, self._config.optim
        dtype = choose_dtype(optim.dtype, self._device)
        if self.is_callers:
            model = self._model.to(self._device)
        elif self._model == TINY_MODEL:
            model = tiny.tiny_model(config.warm_start.seed).to(self._device)
        else:
            # Weights that will be trained load in fp32, for their masters.
            frozen = self._base or optim.lora_rank or not trainable
            name = self._base or self._model
            model = loading.load_model(name, dtype if frozen else torch.float32, self._device, config.trust_remote_code)
            if self._base:
                model = loading.load_adapter(model, self._model)
        if hasattr(model, "active_peft_config"):
            rank = getattr(model.active_peft_config, "r", None)
            if optim.lora_rank not in (0, rank):
                raise EtudeError(f"optim.lora_rank is {optim.lora_rank}, but the model's own adapter has rank {rank}.")
            if trainable:
                model.set_adapter(model.active_adapter)  # One that was loaded for inference is frozen.
        elif optim.lora_rank and trainable:
            seed = derive_seed(config.seed, "lora")
            model = loading.add_lora(model, optim.lora_rank, optim.lora_alpha, optim.lora_targets, seed)
        if trainable and not any(weight.requires_grad for weight in model.parameters()):
            raise EtudeError("Every weight of the model is frozen. Unfreeze some, or set optim.lora_rank.")
        frozen_weights = {id(w): w for w in model.parameters() if not (trainable and w.requires_grad)}
        models = [model, *(copy.deepcopy(model, dict(frozen_weights)) for _ in range(count - 1))]
        stop_ids = loading.stop_ids(model, self.prompter.tokenizer)
        return [Policy(own, dtype, stop_ids, self.context, trainable) for own in models]

    def export(self, policy: Policy, folder: Path) -> None:
        """Save the fp32 masters, in a form that plain `transformers` or `peft` loads."""
        with policy.wearing(policy.masters):
            model = policy.model
            if model is not policy.network and not model.active_peft_config.base_model_name_or_path:
                model = copy.deepcopy(model).float().merge_and_unload()  # An adapter would have no base to name.
            # transformers refuses to save sampling defaults that it happily loads.
            defaults = getattr(policy.network, "generation_config", None)
            if defaults and not defaults.do_sample and any((defaults.temperature, defaults.top_p, defaults.top_k)):
                defaults.temperature = defaults.top_p = defaults.top_k = None
            model.save_pretrained(os.fspath(folder))
        self.prompter.tokenizer.save_pretrained(os.fspath(folder))
