"""reasoning-gym's generated questions, with its own instructions and scoring."""

import copy
import json
from functools import lru_cache
from typing import Any

import reasoning_gym
from reasoning_gym.composite import DatasetSpec
from reasoning_gym.utils import SYSTEM_PROMPTS, extract_answer

from etude.envs.adapters.generators import OwnGenerators
from etude.envs.adapters.inert import is_formula, is_literal
from etude.types import Row

# Seeds that share a data set. Some tasks are slow to make one, and some make all its questions at once.
PAGE, SMALL_PAGES = 10_000, {"acre": 10}
# These tasks' scorers give the answer to `eval`, or to SymPy's parser, which calls it.
GUARDS = dict.fromkeys(("binary_matrix", "n_queens", "spiral_matrix", "string_insertion"), is_literal) | dict.fromkeys(
    ("countdown", "intermediate_integration", "polynomial_multiplication", "puzzle24", "simple_integration"), is_formula
)


class ReasoningGym:
    """`task` is a data set's name, such as 'leg_counting'. Arguments that are not named here go to its config."""

    def __init__(self, task: str, prompt: str = "simple", instructions: bool = True, **arguments: Any) -> None:
        """`prompt` is the name of one of the library's system prompts, or a text of its own."""
        self._task, self._arguments = task, json.dumps(arguments, sort_keys=True)
        self._instructions = SYSTEM_PROMPTS.get(prompt, prompt).strip() if instructions else ""

    def reset(self, seed: int, options: Row | None = None) -> tuple[str, Row]:
        with OwnGenerators(seed).in_force():
            self._dataset, entry = _question(self._task, self._arguments, seed)
        self._entry = copy.deepcopy(entry)
        return "\n\n".join(filter(None, (self._instructions, entry["question"]))), {}

    def step(self, reply: str) -> tuple[str, float, bool, bool, Row]:
        # Scorers pay less for each extra word, so a bare reply counts only where no tags were asked for.
        score = self._score(extract_answer(reply) or (None if self._instructions else reply.strip()))
        return "", score or 0.0, True, False, {"success": (score or 0.0) >= 1, "unreadable": score is None}

    def _score(self, answer: str | None) -> float | None:
        """None if the reply has no answer that the scorer can read."""
        guard = GUARDS.get(self._entry["metadata"].get("source_dataset", self._task))
        if answer is None or (guard and not guard(answer)):
            return None
        try:
            return float(self._dataset.score_answer(answer, self._entry))
        except Exception:  # Many scorers take it for granted that an answer has the form that was asked for.
            return None


@lru_cache(maxsize=256)
def _question(task: str, arguments: str, seed: int) -> tuple[Any, Row]:
    page = SMALL_PAGES.get(task, PAGE)
    # A copy, since word_ladder shrinks the data set when it cannot make one question.
    dataset = copy.copy(_dataset(task, arguments, seed - seed % page, page))
    return dataset, dataset[seed % page]


@lru_cache(maxsize=4)
def _dataset(task: str, arguments: str, seed: int, size: int) -> Any:
    config = json.loads(arguments)
    if task == "composite":
        config["datasets"] = [DatasetSpec(**{"weight": 1, "config": {}} | part) for part in config.get("datasets", [])]
    return reasoning_gym.create_dataset(task, seed=seed, size=size, **config)


Adapter = ReasoningGym
