"""Rows as the trainer reads and scores them, without a model."""

from collections.abc import Iterator
from contextlib import closing

from etude.config import Settings
from etude.data.problems import completion_of
from etude.inputs import read_inputs
from etude.rewards.types import Attempt
from etude.types import Row

BATCH = 256


def inspect_rows(settings: Settings) -> Iterator[Row]:
    inputs = read_inputs(settings)
    problems = inputs.problems("data.train", "train")
    prompter = None
    if inputs.config.model:
        from etude.models.source import ModelSource

        prompter = ModelSource(inputs.config.model, inputs.config.tokenizer, inputs.config).prompter
    attempts = {
        index: Attempt(problem, text, prompter.encode_text(text) if prompter else [])
        for index, problem in enumerate(problems)
        if (text := completion_of(problem)) is not None
    }
    if not inputs.config.reward.use and all(problem.answer is None for problem in problems):
        attempts = {}  # Demonstrations, with nothing for the default reward to check them against.
    with closing(inputs.grader()) as grader:
        if attempts:
            grader.check([attempt.problem for attempt in attempts.values()])
        for start in range(0, len(problems), BATCH):
            indices = range(start, min(start + BATCH, len(problems)))
            scored = [index for index in indices if index in attempts]
            grades = dict(zip(scored, grader.grade([attempts[index] for index in scored]), strict=True))
            for index in indices:
                problem = problems[index]
                row: Row = {"prompt": problem.prompt, "answer": problem.answer}
                if prompter:
                    row |= {"text": prompter.render(problem), "tokens": len(prompter.encode(problem))}
                if index in grades:
                    row |= {"completion": attempts[index].text, "reward": grades[index].reward}
                yield row
