"""What the two interfaces of `verifiers` have in common: problems to divide, episodes to play, and their scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from etude.envs.images import marked_content
from etude.images import ImageLoader
from etude.protocols import Step
from etude.types import Messages, Problem, Row

# Of an environment with no evaluation set, at most this share is held out.
HELD_OUT_SHARE = 0.1


@dataclass(frozen=True)
class Sets:
    train: list[Problem]
    held_out: list[Problem]


class Library(Protocol):
    model_sees: bool
    """Whether the model reads images, once that is known."""

    def sets(self) -> Sets: ...

    async def play(self, problem: Problem, base_url: str, api_key: str) -> Row:
        """Play an episode as an agent does. What `score` needs of it is under 'played'."""

    def score(self, groups: Sequence[Sequence[Any]]) -> list[list[Step]]: ...

    def close(self) -> None: ...


def divided(train: list[Problem], evaluation: list[Problem] | None, most: int) -> Sets:
    """Held-out problems are taken at even intervals, since a data set may be sorted by its kind of problem."""
    pool = train if evaluation is None else evaluation
    count = min(most, int(len(pool) * HELD_OUT_SHARE) if evaluation is None else len(pool))
    held_out = [pool[len(pool) * index // count] for index in range(count)]
    places = {problem.place for problem in held_out}
    return Sets([problem for problem in train if problem.place not in places], held_out)


def problem_of(prompt: Messages | str | None, row: Row, place: str, loader: ImageLoader) -> Problem:
    """A row as a problem. Its prompt is for curricula and reports, as the environment says what is shown."""
    if not prompt:
        return Problem(place, None, row, place, has_prompt=False)
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt

    def text_of(turn: Row) -> str:
        content = marked_content(turn.get("content") or "", loader, place)
        return content if isinstance(content, str) else str(content)

    return Problem([{"role": turn["role"], "content": text_of(turn)} for turn in messages], None, row, place)
