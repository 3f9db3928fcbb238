"""A sequence-classification model as a reward."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification

from etude.errors import EtudeError, brief
from etude.models.hardware import choose_device, choose_dtype
from etude.models.loading import load_model_config, load_tokenizer
from etude.rewards.truncation import Truncating
from etude.rewards.types import REWARD_MODEL_CUT, Attempt, Context, Reward, Score

BATCH = 16


class RewardModel(Reward):
    def __init__(self, name: str, device: str, trust_remote_code: bool) -> None:
        self.name = name.rstrip("/").rpartition("/")[2]
        self._source = name
        self._device = choose_device(device)
        self._trust = trust_remote_code
        self._config = load_model_config(name, trust_remote_code, "reward model")
        kinds = self._config.architectures or []
        if not any(kind.endswith("SequenceClassification") for kind in kinds) or self._config.num_labels != 1:
            raise EtudeError(f"'{name}' is not a reward model: it must be a sequence classifier with one output.")
        self._tokenizer = load_tokenizer(name, trust_remote_code)
        self._encode = Truncating(self.name, self._tokenizer, self._config)

    @cached_property
    def _model(self) -> Any:
        try:
            model = AutoModelForSequenceClassification.from_pretrained(
                self._source, dtype=choose_dtype("auto", self._device), trust_remote_code=self._trust
            )
        except Exception as error:
            raise EtudeError(f"Cannot load the reward model '{self._source}' ({brief(error)})") from error
        return model.to(self._device).eval()

    def _text(self, attempt: Attempt) -> str:
        prompt = attempt.problem.prompt
        if self._tokenizer.chat_template:
            reply = {"role": "assistant", "content": attempt.text}
            return str(self._tokenizer.apply_chat_template([*attempt.problem.messages, reply], tokenize=False))
        return (prompt if isinstance(prompt, str) else "".join(f"{m['content']}\n\n" for m in prompt)) + attempt.text

    @torch.no_grad()
    def __call__(self, attempts: Sequence[Attempt], context: Context) -> list[Score]:
        tokenizer = self._tokenizer
        # The model finds a text's end by its pad token; if the two disagree on that, texts go one at a time.
        pads = tokenizer.pad_token_id is not None and tokenizer.pad_token_id == self._config.pad_token_id
        size = BATCH if pads else 1
        scores = []
        for start in range(0, len(attempts), size):
            texts = [self._text(attempt) for attempt in attempts[start : start + size]]
            inputs, cut = self._encode(texts, special_tokens=not tokenizer.chat_template, padding=pads)
            if cut:
                context.metrics[REWARD_MODEL_CUT].append(cut)
            logits = self._model(**inputs.to(self._device)).logits[:, 0]
            if not logits.isfinite().all():
                raise EtudeError(f"The reward model '{self.name}' returned NaN near {attempts[start].problem.place}.")
            scores += [Score(value) for value in logits.float().tolist()]
        return scores
