"""A sequence classifier's scores of texts."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import torch

from etude.models.attention import hidden_states
from etude.models.compatibility import can_pack_classifier
from etude.models.loading import context_length
from etude.models.packing import Packing, packed_batches
from etude.models.rotary import Rotary
from etude.rewards.types import REWARD_MODEL_CUT
from etude.utils.console import NoteOnce

BATCH_TOKENS = 4096
# A padded batch holds no text that is shorter than this share of its longest.
SHORTEST_SHARE = 0.8

Encoded = dict[str, list[int]]
"""One text's `input_ids`, with whatever else its tokenizer gives the model."""


class Classifier:
    """Scores texts in batches. A text that is too long keeps its end, and a decoder reads a shared prompt once."""

    def __init__(self, name: str, model: Any, tokenizer: Any) -> None:
        self._name, self._model, self._tokenizer = name, model, tokenizer
        self._limit = min(context_length(model.config) or 1 << 20, tokenizer.model_max_length)
        self._pad = model.config.get_text_config().pad_token_id
        self._note_once = NoteOnce()

    @torch.no_grad()
    def __call__(self, texts: Sequence[str], special_tokens: bool) -> tuple[list[float], int]:
        """Each text's score, and how many of the texts were cut."""
        if not (distinct := list(dict.fromkeys(texts))):
            return [], 0
        encoded, cut = self._encode(distinct, special_tokens)
        scores = {distinct[index]: score for index, score in (self._packed if self._packs else self._padded)(encoded)}
        return [scores[text] for text in texts], sum(text in cut for text in texts)

    def _encode(self, texts: list[str], special_tokens: bool) -> tuple[list[Encoded], set[str]]:
        """The model's inputs, and the texts that were cut."""
        tokenizer = self._tokenizer
        whole = tokenizer(texts, add_special_tokens=special_tokens, verbose=False)
        lengths = list(map(len, whole["input_ids"]))
        if cut := {text for text, length in zip(texts, lengths, strict=True) if length > self._limit}:
            self._note_once(
                f"The reward model '{self._name}' reads {self._limit} tokens, and a prompt with its reply has "
                f"{max(lengths)}. Such a text is scored by its last {self._limit}, and logged/{REWARD_MODEL_CUT} "
                "counts them."
            )
            # The tokenizer may be the policy's too.
            side, tokenizer.truncation_side = tokenizer.truncation_side, "left"
            try:
                whole = tokenizer(texts, add_special_tokens=special_tokens, truncation=True, max_length=self._limit)
            finally:
                tokenizer.truncation_side = side
        return [{name: rows[index] for name, rows in whole.items()} for index in range(len(texts))], cut

    @cached_property
    def _packs(self) -> bool:
        return can_pack_classifier(self._model) and not Rotary(self._model).depends_on_length

    def _packed(self, encoded: list[Encoded]) -> Iterator[tuple[int, float]]:
        sequences = [self._until_scored(one["input_ids"]) for one in encoded]
        for batch in packed_batches(range(len(sequences)), sequences.__getitem__, BATCH_TOKENS):
            packing = Packing([sequences[index] for index in batch], self._model.device)
            states = hidden_states(self._model, packing, fuse_norms=True)[[int(path[-1]) for path in packing.paths]]
            yield from zip(batch, self._model.score(states)[:, 0].tolist(), strict=True)

    def _until_scored(self, tokens: list[int]) -> list[int]:
        """The tokens up to the one that the model scores: the last that is not padding, which may also end a turn."""
        return tokens[: 1 + next((place for place in reversed(range(len(tokens))) if tokens[place] != self._pad), 0)]

    def _padded(self, encoded: list[Encoded]) -> Iterator[tuple[int, float]]:
        # The model finds a text's end by its pad token; if the two disagree on that, texts go one at a time.
        pads = self._pad is not None and self._tokenizer.pad_token_id == self._pad
        lengths = [len(one["input_ids"]) for one in encoded]
        waiting = sorted(range(len(encoded)), key=lambda index: -lengths[index])
        while waiting:
            longest = lengths[waiting[0]]
            rows = max(1, BATCH_TOKENS // max(1, longest)) if pads else 1
            batch = [index for index in waiting[:rows] if lengths[index] >= SHORTEST_SHARE * longest]
            inputs = self._tokenizer.pad(
                [encoded[index] for index in batch], padding=pads, padding_side="right", return_tensors="pt"
            )
            yield from zip(batch, self._model(**inputs.to(self._model.device)).logits[:, 0].tolist(), strict=True)
            del waiting[: len(batch)]
