"""A sequence-classification model as a reward."""

import math
from collections.abc import Sequence
from functools import cached_property

from transformers import AutoModelForSequenceClassification

from etude.errors import EtudeError, brief
from etude.images import readable
from etude.models.hardware import choose_device, choose_dtype
from etude.models.loading import load_model_config, load_tokenizer
from etude.rewards.classifier import Classifier
from etude.rewards.types import REWARD_MODEL_CUT, Attempt, Context, Reward, Score


class RewardModel(Reward):
    def __init__(self, name: str, device: str, trust_remote_code: bool) -> None:
        self.name = name.rstrip("/").rpartition("/")[2]
        self._source = name
        self._device = choose_device(device)
        self._trust = trust_remote_code
        config = load_model_config(name, trust_remote_code, "reward model")
        kinds = config.architectures or []
        if not any(kind.endswith("SequenceClassification") for kind in kinds) or config.num_labels != 1:
            raise EtudeError(f"'{name}' is not a reward model: it must be a sequence classifier with one output.")
        self._tokenizer = load_tokenizer(name, trust_remote_code)

    @cached_property
    def _classifier(self) -> Classifier:
        try:
            model = AutoModelForSequenceClassification.from_pretrained(
                self._source, dtype=choose_dtype("auto", self._device), trust_remote_code=self._trust
            )
        except Exception as error:
            raise EtudeError(f"Cannot load the reward model '{self._source}' ({brief(error)})") from error
        return Classifier(self.name, model.to(self._device).eval(), self._tokenizer)

    def _text(self, attempt: Attempt) -> str:
        prompt = attempt.problem.prompt
        if self._tokenizer.chat_template:
            reply = {"role": "assistant", "content": attempt.text}
            return str(self._tokenizer.apply_chat_template([*attempt.problem.messages, reply], tokenize=False))
        return (prompt if isinstance(prompt, str) else "".join(f"{m['content']}\n\n" for m in prompt)) + attempt.text

    def __call__(self, attempts: Sequence[Attempt], context: Context) -> list[Score]:
        texts = [readable(self._text(attempt)) for attempt in attempts]
        scores, cut = self._classifier(texts, not self._tokenizer.chat_template)
        context.count(REWARD_MODEL_CUT, cut)
        for attempt, score in zip(attempts, scores, strict=True):
            if not math.isfinite(score):
                raise EtudeError(f"The reward model '{self.name}' returned NaN on {attempt.problem.place}.")
        return list(map(Score, scores))
