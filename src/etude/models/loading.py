"""Models and tokenizers from the hub, a folder or the caller."""

import os
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModel, AutoTokenizer
from transformers.utils import logging

from etude.errors import EtudeError, brief, is_out_of_memory


@contextmanager
def no_bars() -> Iterator[None]:
    was_enabled = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_enabled:
            logging.enable_progress_bar()


def unreachable(what: str, name: str, error: Exception) -> EtudeError:
    if roles := sorted(str(file.parent) for file in Path(name).glob("*/tokenizer_config.json")):
        return EtudeError(
            f"The folder {name} holds models in folders of their own: {', '.join(roles)}. Name one, or for a team, "
            "list them in team.models in the roles' order, with team.policies=per-role."
        )
    if os.path.isdir(name):
        return EtudeError(f"The folder {name} does not hold a {what} that transformers can load ({brief(error)})")
    return EtudeError(
        f"Cannot find the {what} '{name}': it is not a folder, and the hub does not give it. "
        f"Check the name, the network, and `hf auth login` if it is private or gated. ({brief(error):.200})"
    )


def load_model_config(name: str, trust_remote_code: bool, what: str = "model") -> Any:
    try:
        return AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
    except Exception as error:  # transformers and the hub's client raise many kinds.
        if "trust_remote_code" in str(error):
            raise EtudeError(f"'{name}' comes with its own code. To run it, set trust_remote_code=true.") from error
        raise unreachable(what, name, error) from error


def load_tokenizer(name: str, trust_remote_code: bool) -> Any:
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
    except Exception as error:
        raise unreachable("tokenizer", name, error) from error
    # Without its files, transformers may make an empty tokenizer instead of failing.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise EtudeError(f"'{name}' has no tokenizer files. Name a tokenizer with tokenizer=NAME.")
    return tokenizer


def context_length(config: Any) -> int | None:
    config = config.get_text_config()
    lengths = (getattr(config, name, None) for name in ("max_position_embeddings", "max_seq_len"))
    return next((length for length in lengths if isinstance(length, int) and length > 0), None)


def stop_ids(model: Any, turn_ends: Collection[int]) -> frozenset[int]:
    """The tokens that end a reply: those that the model declares, and the template's, which a base model omits."""
    owners = (getattr(model, "generation_config", None), model.config.get_text_config())
    declared = [*(getattr(owner, "eos_token_id", None) for owner in owners), *turn_ends]
    return frozenset(
        i for ids in declared if ids is not None for i in (ids if isinstance(ids, list | tuple) else [ids])
    )


def _first_home(device: torch.device) -> torch.device:
    """The device to load onto. transformers converts weights in several threads, which crashes MPS (issue 48029)."""
    return torch.device("cpu") if device.type == "mps" else device


def load_model(kind: Any, name: str, dtype: Any, device: torch.device, trust_remote_code: bool, **options: Any) -> Any:
    try:
        with nullcontext() if sys.stderr.isatty() else no_bars():
            model, report = kind.from_pretrained(
                name,
                dtype=dtype,
                device_map=_first_home(device),
                trust_remote_code=trust_remote_code,
                output_loading_info=True,
                **options,
            )
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise EtudeError(f"Cannot load '{name}' as a causal language model ({brief(error)})") from error
    if missing := sorted(report["missing_keys"]):
        raise EtudeError(f"'{name}' is not a whole causal language model: it has no weights for {missing[0]}.")
    return model if _first_home(device) == device else model.to(device)


def load_body(name: str, device: torch.device, trust_remote_code: bool) -> Any:
    """Load an encoder or a decoder, without its output layer."""
    try:
        return AutoModel.from_pretrained(
            name, dtype=torch.float32, device_map=_first_home(device), trust_remote_code=trust_remote_code
        ).to(device)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise EtudeError(f"Cannot load '{name}' as a language model ({brief(error)})") from error
