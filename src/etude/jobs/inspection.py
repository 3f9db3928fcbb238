"""Rows as the trainer reads them and as a curator rates them, without loading the policy."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from etude.config import Settings
from etude.data.problems import completion_of
from etude.errors import EtudeError
from etude.images import readable
from etude.jobs.inputs import read_inputs
from etude.rewards.types import Attempt
from etude.runs import checkpoints
from etude.runs.folder import RunFolder
from etude.runs.upgrade.states import upgraded_states
from etude.types import Problem, Row

if TYPE_CHECKING:
    from etude.models.prompts import Prompter

BATCH = 256


def inspect_rows(settings: Settings) -> Iterator[Row]:
    inputs = read_inputs(settings)
    problems = inputs.required("data.train")
    if inputs.config.has_environment:
        with closing(inputs.world) as world:
            world.toolbox(inputs.source("tools.use"))
            openings = world.openings(problems)
        for opening in openings:
            yield _shown(opening, None) | {"role": world.spec().roles[0]}
        return
    prompter = None
    if inputs.config.model:
        from etude.models.source import ModelSource

        prompter = ModelSource(inputs.config.model, inputs.config.tokenizer, inputs.config).prompter
        if prompter.sees:
            inputs.refuse_overlooked_images(problems)
    attempts = {
        index: _attempt(problem, text, prompter)
        for index, problem in enumerate(problems)
        if (text := completion_of(problem)) is not None
    }
    if not inputs.config.reward.use and all(problem.answer is None for problem in problems):
        attempts = {}  # Demonstrations, with nothing for the default reward to check them against.
    with closing(inputs.grader) as grader:
        if attempts:
            grader.check([attempt.problem for attempt in attempts.values()])
        for start in range(0, len(problems), BATCH):
            indices = range(start, min(start + BATCH, len(problems)))
            scored = [index for index in indices if index in attempts]
            grades = dict(zip(scored, grader.grade([attempts[index] for index in scored]), strict=True))
            for index in indices:
                problem = problems[index]
                row = _shown(problem, prompter)
                if index in grades:
                    row |= {"completion": attempts[index].text, "reward": grades[index].reward}
                    if len(names := grader.panel.covering(problem)) > 1:
                        row |= {f"reward/{name}": grades[index].details[name] for name in names}
                yield row


def _shown(problem: Problem, prompter: "Prompter | None") -> Row:
    """A problem with its images' sizes and, given a model's `prompter`, its text and what it costs in tokens."""
    prompt = problem.prompt
    if isinstance(prompt, str):
        prompt = readable(prompt)
    else:
        prompt = [message | {"content": readable(message["content"])} for message in prompt]
    row: Row = {"prompt": prompt, "answer": problem.answer}
    if prompter:
        row |= {"text": readable(prompter.render(problem)), "tokens": len(prompter.encode(problem))}
    for image in problem.images:
        cost = {"tokens": prompter.processor().tokens(image)} if prompter else {}
        row.setdefault("images", []).append({"width": image.size[0], "height": image.size[1]} | cost)
    return row


def _attempt(problem: Problem, text: str, prompter: "Prompter | None") -> Attempt:
    if not prompter:
        return Attempt(problem, text, [])
    in_thought = prompter.leaves_thought_open(prompter.encode(problem), text)
    return Attempt(problem, text, prompter.encode_text(text), in_thought=in_thought)


def score_rows(run: Path, changes: Settings) -> Iterator[Row]:
    folder = RunFolder(run)
    if fixed := [key for key in changes if key != "device" and not key.startswith("data.")]:
        raise EtudeError(f"{fixed[0]} cannot change here: only device and the data's settings can.")
    inputs = read_inputs(folder.settings() | {"data.answer": None} | changes)
    config = inputs.config
    if config.curriculum.use != "curator":
        raise EtudeError(f"{run} has no curator to score with: its curriculum.use is '{config.curriculum.use}'.")
    if any(source.get("weight") for source in folder.settings()["data.train"] if isinstance(source, dict)):
        raise EtudeError(f"{run} has a curator for each weighted source, and their scores cannot be compared.")
    problems = inputs.problems("data.train")
    states = checkpoints.load_latest(folder.checkpoints)
    if states is None or states["tally"]["step"] <= config.curriculum.dormant_steps:
        raise EtudeError(f"{run} has no checkpoint of a trained curator yet.")

    import torch

    from etude.algorithms.built_in import make_curator
    from etude.algorithms.curricula.curator import mixed

    curator = make_curator(config, problems)
    curator.restore(upgraded_states(folder.manifest(), states, {"curriculum": curator.state()})["curriculum"])
    logits: list[float] = []
    successes: list[float | None] = []
    soundness: list[float] = []
    for start in range(0, len(problems), BATCH):
        texts = [problem.text for problem in problems[start : start + BATCH]]
        logits += curator.logits(texts).tolist()
        soundness += curator.soundness(texts).tolist()
        successes += curator.success.chances(texts).tolist() if curator.success else [None] * len(texts)
    weights = mixed(torch.tensor(logits, dtype=torch.float64), config.curriculum.floor) * len(problems)
    for problem, logit, weight, success, sound in zip(
        problems, logits, weights.tolist(), successes, soundness, strict=True
    ):
        yield {
            "place": problem.place,
            "prompt": _shown(problem, None)["prompt"],
            "score": logit,
            "weight": weight,
            "success": success,
            "soundness": sound,
        }
