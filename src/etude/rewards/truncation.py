"""Fitting texts into a reward model's context."""

from typing import Any

from etude.console import note
from etude.models.loading import context_length
from etude.rewards.types import REWARD_MODEL_CUT


class Truncating:
    """Tokenizes for a reward model. A text that is too long keeps its end, where the model gives its score."""

    def __init__(self, name: str, tokenizer: Any, config: Any) -> None:
        self._name, self._tokenizer = name, tokenizer
        self._limit = min(context_length(config) or 1 << 20, tokenizer.model_max_length)
        self._has_told = False

    def __call__(self, texts: list[str], special_tokens: bool, padding: bool) -> tuple[Any, int]:
        """The model's inputs, and how many of the texts were cut."""
        tokenizer = self._tokenizer
        lengths = list(map(len, tokenizer(texts, add_special_tokens=special_tokens, verbose=False)["input_ids"]))
        cut = sum(length > self._limit for length in lengths)
        if cut and not self._has_told:
            self._has_told = True
            note(
                f"The reward model '{self._name}' reads {self._limit} tokens, and a prompt with its reply has "
                f"{max(lengths)}. Such a text is scored by its last {self._limit}, and logged/{REWARD_MODEL_CUT} "
                "counts them."
            )
        # The tokenizer may be the policy's too.
        side, tokenizer.truncation_side = tokenizer.truncation_side, "left"
        try:
            options = {"padding": padding, "padding_side": "right", "truncation": True, "max_length": self._limit}
            return tokenizer(texts, add_special_tokens=special_tokens, return_tensors="pt", **options), cut
        finally:
            tokenizer.truncation_side = side
