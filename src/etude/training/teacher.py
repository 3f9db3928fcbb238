"""A frozen model that scores the policy's tokens."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from etude.config import Config
from etude.errors import EtudeError
from etude.images.tokens import images_of
from etude.learner.scoring import Scorer
from etude.models.memory import plan
from etude.models.source import ModelSource
from etude.training.planning import workload_of
from etude.types import Sample


class Teacher:
    """A teacher's vocabulary is checked at once. Its weights load when needed, so only in the main process."""

    def __init__(self, model: Any, students: Sequence[ModelSource], config: Config) -> None:
        optim = config.optim.model_copy(update={"lora_rank": 0, "quantize": None})
        self._config = config.model_copy(update={"optim": optim, "engine": type(config.engine)()})
        self._name = model if isinstance(model, str) else type(model).__name__
        has_tokenizer = isinstance(model, str) or bool(getattr(model, "name_or_path", ""))
        self._source = ModelSource(model, None if has_tokenizer else students[0].prompter.tokenizer, self._config)
        self._source.keep_dtype(students[0].dtype_name)
        for student in students:
            self._check_vocabulary(student.prompter.tokenizer.get_vocab())

    def _check_vocabulary(self, students: dict[str, int]) -> None:
        teachers = self._source.prompter.tokenizer.get_vocab()
        if differing := sorted((index, token) for token, index in students.items() if teachers.get(token) != index):
            index, token = differing[0]
            theirs = f"has the id {teachers[token]}" if token in teachers else "does not exist"
            raise EtudeError(
                f"The teacher '{self._name}' has another vocabulary: {len(differing)} of the student's "
                f"{len(students)} tokens differ, such as {token!r}, whose id is {index} and which there {theirs}. "
                "A teacher scores the very ids that the student sampled, so choose one of the same family."
            )

    @cached_property
    def _scorer(self) -> Scorer:
        policy = self._source.load(trainable=False)
        workload = workload_of(self._config, self._source, policy.network, trains=False)
        return Scorer(policy, self._config.rollout.temperature, plan(workload).micro_batch_tokens)

    def __call__(self, samples: Sequence[Sample]) -> list[list[float]]:
        longest, context = max((len(sample.tokens) for sample in samples), default=0), self._source.context
        if context and longest > context:
            raise EtudeError(
                f"A rollout has {longest} tokens with its prompt, and the teacher '{self._name}' reads at most "
                f"{context}. Lower rollout.max_tokens or data.max_prompt_tokens."
            )
        if any(images_of(sample.tokens) for sample in samples):
            self._source.prompter.processor("a rollout that the teacher is to score")
        return [logprobs.tolist() for logprobs in self._scorer.on_host(samples)]
