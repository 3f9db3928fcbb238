"""`etude train FILE.yaml`: what `trl grpo --config FILE.yaml` does."""

import os
import re
from contextlib import suppress
from dataclasses import fields
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import yaml

from etude.config.sources import MAX_FILE_BYTES, parse_overrides
from etude.errors import EtudeError, brief, suggestion
from etude.trl.config import GRPOConfig
from etude.trl.older import OLDER
from etude.trl.trainer import GRPOTrainer
from etude.utils import plugins
from etude.utils.files import read_text
from etude.utils.secrets import redacted

# The keys that TRL's script reads itself, with its defaults.
SCRIPT: dict[str, Any] = {
    "env": {},
    "model_name_or_path": None,
    "model_revision": None,
    "dtype": "float32",
    "torch_dtype": None,
    "attn_implementation": None,
    "reward_model_name_or_path": None,
    "reward_funcs": [],
    "dataset_name": None,
    "dataset_config": None,
    "dataset_train_split": "train",
    "dataset_test_split": "test",
    "dataset_streaming": False,
    "datasets": [],
    "streaming": False,
    "test_split_size": None,
    "use_peft": False,
    "lora_r": 16,
    "lora_alpha": 32,
    "lora_dropout": 0.05,
    "lora_target_modules": None,
    "lora_target_parameters": None,
    "lora_modules_to_save": None,
    "lora_task_type": "CAUSAL_LM",
    "use_rslora": False,
    "use_dora": False,
    "load_in_8bit": False,
    "load_in_4bit": False,
    "bnb_4bit_quant_type": "nf4",
    "use_bnb_nested_quant": False,
    "bnb_4bit_quant_storage": None,
    "ignore_bias_buffers": False,
}
CONFIG_TYPES = {field.name: field.type for field in fields(GRPOConfig) if field.init}
WANTED: dict[Any, str] = {bool: "true or false", int: "a whole number", float: "a number"}
TRLS_REWARDS = ("accuracy_reward", "reasoning_accuracy_reward", "think_format_reward", "get_soft_overlong_punishment")


def train_from_yaml(words: list[str]) -> None:
    """Train from a YAML file and changes to it, as `--name value` or `name=value`. A dotted name is Etude's."""
    if not words:
        raise EtudeError("--config needs a YAML file.")
    given = _read(Path(words[0])) | _changes(words[1:])
    redacted(given)  # From here on, no message shows a secret such as `hub_token`.
    ours = {key: given.pop(key) for key in list(given) if "." in key}
    if unknown := [key for key in given if key not in {*SCRIPT, *CONFIG_TYPES, *OLDER}]:
        raise EtudeError(
            f"Unknown setting '{unknown[0]}' for {words[0]}.{suggestion(unknown[0], SCRIPT | CONFIG_TYPES)}"
        )
    script = SCRIPT | {key: given.pop(key) for key in SCRIPT if given.get(key) is not None}
    if not script["model_name_or_path"]:
        raise EtudeError(f"{words[0]} needs model_name_or_path.")
    os.environ.update({str(name): str(value) for name, value in script["env"].items()})
    script["dtype"] = script["torch_dtype"] or script["dtype"]
    loading = {"revision": script["model_revision"]} | {key: script[key] for key in ("dtype", "attn_implementation")}
    loading |= given.get("model_init_kwargs") or {}
    given = {key: _typed(key, value) for key, value in given.items() if key not in SCRIPT}
    given |= {"model_init_kwargs": loading, "etude": (given.get("etude") or {}) | ours}
    try:
        args = GRPOConfig(**given)
    except (ValueError, TypeError) as error:
        raise EtudeError(f"In {words[0]}: {error}") from None
    rewards, data = [] if "reward.use" in ours else _rewards(script), _data(script)
    splits = [script["dataset_train_split"], script["dataset_test_split"]][: 1 + (args.eval_strategy != "no")]
    if missing := [split for split in splits if split not in data]:
        raise EtudeError(f"The data has no split '{missing[0]}'. It has: {', '.join(data)}.")
    adapting = {"peft_config": _lora(script), "quantization_config": _quantization(script)}
    trainer = GRPOTrainer(script["model_name_or_path"], rewards, args, *(data[split] for split in splits), **adapting)
    trainer.train(args.resume_from_checkpoint)
    trainer.save_model()


def _read(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise EtudeError(f"There is no file {path}.")
    try:
        given = yaml.safe_load(read_text(path, MAX_FILE_BYTES))
    except yaml.MarkedYAMLError as error:  # Its own text quotes the line, which may hold a key.
        place = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise EtudeError(f"{path}{place} is not valid YAML ({error.problem}).") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise EtudeError(f"{path} is not valid YAML ({brief(error)})") from None
    if not isinstance(given, dict):
        raise EtudeError(f"{path} must hold `name: value` lines.")
    return {str(key): value for key, value in given.items()}


def _changes(words: list[str]) -> dict[str, Any]:
    flags: dict[str, list[str]] = {}
    for word in words:
        if word.startswith("--") or "=" in word or not flags:
            name, equals, value = word.removeprefix("--").partition("=")
            flags[name] = [value] if equals else []
        else:
            flags[next(reversed(flags))].append(word)
    changes = {}
    for name, texts in flags.items():
        values = [next(iter(parse_overrides([f"value={text}"]).values())) for text in texts]
        changes[name] = True if not values else values if len(values) > 1 else values[0]
    return changes


def _typed(name: str, value: Any) -> Any:
    """The value in its field's type. YAML reads 1e-6 as text, and `no` as false."""
    kind = next((kind for kind in WANTED if CONFIG_TYPES.get(name) in (kind, kind | None)), None)
    if name.endswith("_strategy") and name in CONFIG_TYPES and value is False:
        return "no"
    if not (kind and isinstance(value, str)):
        return value
    if kind is float:
        with suppress(ValueError):
            return float(value)
    raise EtudeError(f"{name} is '{value}', and must be {WANTED[kind]}.")


def _rewards(script: dict[str, Any]) -> list[Any]:
    rewards = [script["reward_model_name_or_path"]] if script["reward_model_name_or_path"] else []
    for name in [script["reward_funcs"]] if isinstance(script["reward_funcs"], str) else script["reward_funcs"]:
        if name in TRLS_REWARDS and not find_spec("trl"):
            raise EtudeError(
                f"The reward '{name}' is TRL's own code, so install TRL for it. Or name a function of yours as "
                "module.function, or add reward.use=math to the command."
            )
        module, _, function = f"trl.rewards.{name}".rpartition(".") if name in TRLS_REWARDS else name.rpartition(".")
        if not module:
            raise EtudeError(f"Unknown reward '{name}'. Use module.function, or one of: {', '.join(TRLS_REWARDS)}.")
        found = plugins.load(f"{module}:{function}", "reward", {})
        rewards.append(found(1280, 256) if name == "get_soft_overlong_punishment" else found)
    return rewards


def _data(script: dict[str, Any]) -> Any:
    import datasets

    if not (script["datasets"] or script["dataset_name"]):
        raise EtudeError("No data is set. Add dataset_name, or a list in `datasets`.")
    shares: list[Any] = [entry.get("fraction") if isinstance(entry, dict) else None for entry in script["datasets"]]
    if any(shares) and (None in shares or script["streaming"]):
        raise EtudeError("`fraction` must be set for every entry of `datasets`, and does not work with streaming.")
    try:
        if not script["datasets"]:
            name, subset = script["dataset_name"], script["dataset_config"]
            return datasets.load_dataset(name, name=subset, streaming=script["dataset_streaming"])
        parts = []
        for entry in script["datasets"]:
            options = {key: value for key, value in entry.items() if key not in ("columns", "fraction")}
            part = datasets.load_dataset(**{"split": "train"} | options, streaming=script["streaming"])
            parts.append(part.select_columns(entry["columns"]) if entry.get("columns") else part)
        if any(shares):  # The largest mixture with these shares that repeats no row.
            unit = min(len(part) / share for part, share in zip(parts, shares, strict=True) if share)
            parts = [part.take(round(unit * share)) for part, share in zip(parts, shares, strict=True)]
        whole = datasets.concatenate_datasets(parts)
        return (
            whole.train_test_split(script["test_split_size"], seed=0) if script["test_split_size"] else {"train": whole}
        )
    except Exception as error:  # The library and the hub's client raise many kinds.
        raise EtudeError(f"Cannot load the data ({brief(error)})") from error


def _lora(script: dict[str, Any]) -> Any:
    from peft import LoraConfig

    shortened = ("r", "target_modules", "target_parameters", "modules_to_save", "task_type")
    options = {name: script[f"lora_{name}"] for name in shortened}
    options |= {name: script[name] for name in ("lora_alpha", "lora_dropout", "use_rslora", "use_dora")}
    targets = [options["target_modules"]] if isinstance(options["target_modules"], str) else options["target_modules"]
    # peft takes a list as names, and a text as a pattern or as "all-linear".
    is_pattern = len(targets or ()) == 1 and not re.fullmatch(r"[\w.]+", targets[0])
    options["target_modules"] = targets[0] if is_pattern else targets
    return LoraConfig(**options) if script["use_peft"] else None


def _quantization(script: dict[str, Any]) -> Any:
    from transformers import BitsAndBytesConfig

    if script["load_in_8bit"]:
        return BitsAndBytesConfig(load_in_8bit=True)
    if not script["load_in_4bit"]:
        return None
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_compute_dtype=script["dtype"] if script["dtype"] != "auto" else None,
        bnb_4bit_quant_type=script["bnb_4bit_quant_type"],
        bnb_4bit_use_double_quant=script["use_bnb_nested_quant"],
    )
