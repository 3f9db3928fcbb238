"""TRL's reward models, as its reward functions."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification

from etude.rewards.classifier import Classifier
from etude.rewards.types import REWARD_MODEL_CUT
from etude.trl.loading import load_tokenizer, pretrained

# These options name a place in the policy's repository, so a reward model does not get them.
POLICYS_OWN = ("revision", "subfolder")


def as_function(
    reward: Any, tokenizer: Any, device: torch.device, options: dict[str, Any], chat_args: dict[str, Any]
) -> Callable[..., Any]:
    """A function, a sequence classifier or its name, as a reward function. `options` are the policy's for loading."""
    options = {key: value for key, value in options.items() if key not in POLICYS_OWN}
    if isinstance(reward, str):
        reward = pretrained(
            AutoModelForSequenceClassification, reward, options | {"num_labels": 1, "device_map": device}
        )
    if not isinstance(reward, torch.nn.Module):
        function: Callable[..., Any] = reward
        return function
    model: Any = reward.to(device).eval()
    tokenizer = tokenizer or load_tokenizer(model.config.name_or_path, options)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model.config.get_text_config().pad_token_id = tokenizer.pad_token_id  # It finds a text's end by this.
    name = model.config.name_or_path.rstrip("/").rpartition("/")[2] or type(model).__name__
    classifier = Classifier(name, model, tokenizer)

    def score(prompts: list[Any], completions: list[Any], log_metric: Any = None) -> list[float]:
        wholes = (prompt + completion for prompt, completion in zip(prompts, completions, strict=True))
        texts = [
            w if isinstance(w, str) else tokenizer.apply_chat_template(w, tokenize=False, **chat_args) for w in wholes
        ]
        scores, cut = classifier(texts, special_tokens=False)
        if cut and log_metric:
            log_metric(REWARD_MODEL_CUT, cut)
        return scores

    score.__name__ = name
    return score
