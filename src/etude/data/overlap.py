"""Keeps held-out problems out of what is trained on."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

from etude.data.digests import encoded
from etude.data.problems import ANSWER_COLUMNS, COMPLETION_COLUMNS, PROMPT_COLUMNS
from etude.images import images_in
from etude.types import Problem

NOT_CONTENT = {*PROMPT_COLUMNS, *ANSWER_COLUMNS, *COMPLETION_COLUMNS, "reward_model", "extra_info", "system"}


@dataclass(frozen=True)
class Separated:
    kept: list[int]
    """The indices of the problems to train on."""
    sentences: list[str]
    """What to tell the user, in the terminal and the report."""


class HeldOut:
    def __init__(self, problems: Sequence[Problem], content: Callable[[], Collection[str]] | None) -> None:
        """`content` gives the columns that tell two problems with one prompt apart. With None, all of them do."""
        self._problems = problems
        self._content = cache(lambda: set(content()) - NOT_CONTENT) if content else None
        self._by_key: dict[str, list[int]] = defaultdict(list)
        for index, problem in enumerate(problems):
            self._by_key[self._key(problem)].append(index)

    def separate(self, trained: Sequence[Problem], name: str, required: Collection[str | None] = ()) -> Separated:
        """Leave out the rows that are held out, unless that would empty `trained` or a `required` source."""
        repeats = {index: same for index, problem in enumerate(trained) if (same := self._same_as(problem))}
        left = {problem.source for index, problem in enumerate(trained) if index not in repeats}
        stay = {i for i in repeats if not left or (trained[i].source in required and trained[i].source not in left)}
        gone, sentences = repeats.keys() - stay, []
        if gone:
            sentences.append(
                f"Leaving out {len(gone)} of the {len(trained)} rows of {name}, which are also held out. The first is "
                f"{trained[min(gone)].place}, which repeats {self._problems[repeats[min(gone)][0]].place}."
            )
        if stay:
            seen = {index for trained_index in stay for index in repeats[trained_index]}
            sentences.append(
                f"{len(seen)} of {len(self._problems)} held-out problems are also in {name}, which has no others to "
                "train on. So they are trained on, and their figures are of training problems, not held-out ones."
            )
        return Separated([index for index in range(len(trained)) if index not in gone], sentences)

    def _key(self, problem: Problem) -> str:
        """What two copies of a problem share. Case, spacing and the system prompt are left out of it."""
        if self._content is None:
            return encoded(problem.row_with_images)
        asked = (m["content"] for m in problem.messages if m["role"] != "system" or images_in(m["content"]))
        return _folded(" ".join(asked))

    def _same_as(self, problem: Problem) -> list[int]:
        candidates = self._by_key.get(self._key(problem), []) if self._problems else []
        return [index for index in candidates if self._agree(problem, self._problems[index])]

    def _agree(self, one: Problem, other: Problem) -> bool:
        """Whether two problems with one key are the same. A value that only one of them has is no difference."""
        if one.answer and other.answer and not _same_answer(one.answer, other.answer):
            return False
        if self._content is None or one.row is other.row:
            return True
        names = self._content()
        first, second = (
            {name: value for name, value in p.row_with_images.items() if str(name).lower() in names}
            for p in (one, other)
        )
        shared = (name for name in first.keys() & second.keys() if first[name] is not None and second[name] is not None)
        return all(encoded(first[name]) == encoded(second[name]) for name in shared)


def _same_answer(one: str, other: str) -> bool:
    if one != other:
        with suppress(ValueError):
            return float(one.replace(",", "")) == float(other.replace(",", ""))
    return _folded(one) == _folded(other)


def _folded(text: str) -> str:
    return " ".join(text.casefold().split())
