"""Finds the columns whose values, given as replies, earn the rewards' top score."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from etude.data.demonstrations import reply_in
from etude.errors import EtudeError
from etude.rewards.grader import Grade, Grader
from etude.rewards.types import Attempt
from etude.rewards.verdicts import RIGHT
from etude.types import Problem
from etude.utils.console import hushed

TOLERANCE = 1e-6
Replies = list[tuple[Problem, str]]


class ReplyGrader:
    """Grades texts as if the model had written them."""

    def __init__(self, grader: Grader, encode: Callable[[Problem, str], list[int]]) -> None:
        self._grader, self.encode, self.asks_a_server = grader, encode, grader.asks_a_server

    def __call__(self, replies: Replies) -> list[Grade]:
        grades = self._grader.score([Attempt(problem, text, self.encode(problem, text)) for problem, text in replies])
        self._grader.take_metrics()  # What rewards log here belongs to no step.
        return grades

    def best(self, replies: Replies, top: float) -> Replies:
        """The replies that earn the `top` score."""
        return [reply for reply, grade in zip(replies, self(replies), strict=True) if reaches(grade.reward, top)]

    def try_on(self, replies: Replies) -> list[Grade] | None:
        """The grades, or None if a reward fails. It may, on a text that no model would write."""
        self._grader.context.is_trial = True
        try:
            with hushed(True):
                return self(replies)
        except EtudeError:
            return None
        finally:
            self._grader.context.is_trial = False


@dataclass(frozen=True)
class RightReplies:
    """A column in which most rows hold a reply that earns the top score."""

    column: str
    top: float
    replies: Replies
    """The right ones, among the rows that were tried."""


def reaches(reward: float | None, top: float) -> bool:
    return reward is not None and reward >= top - TOLERANCE


def replies_in(problems: Sequence[Problem], column: str) -> Replies:
    return [(problem, reply) for problem in problems if (reply := reply_in(problem, column))]


def right_replies(grade: ReplyGrader, problems: Sequence[Problem], column: str) -> RightReplies | None:
    """The column's right replies, if most of these rows have one.

    A reward states no top score. The best score counts as that if every reward pays it as for a right reply, and if
    another row's reply earns less. So a bare answer is not right where a reward also pays for a format, and a reward
    for length or style alone makes nothing right.
    """
    replies = replies_in(problems, column)
    if not (replies and (grades := grade.try_on(replies))):
        return None
    best = max(grades, key=lambda own: (own.reward is not None, own.reward))
    if (top := best.reward) is None:
        return None
    right = [reply for reply, own in zip(replies, grades, strict=True) if reaches(own.reward, top)]
    texts = [text for _, text in right]
    swapped = [(p, other) for (p, text), other in zip(right, texts[1:] + texts[:1], strict=True) if other != text]
    if 2 * len(right) < len(problems) or not (swapped and (others := grade.try_on(swapped))):
        return None
    depends_on_row = 2 * sum(not reaches(other.reward, top) for other in others) > len(others)
    return RightReplies(column, top, right) if depends_on_row and _is_paid_in_full(best, others) else None


def _is_paid_in_full(right: Grade, wrong: Sequence[Grade]) -> bool:
    """A lone reward must pay 1 or more, and each of several must pay something. A penalty's best is 0."""
    scores = {name: score for name, score in right.details.items() if "/" not in name and score is not None}
    penalties = {name for name in scores if any((grade.details[name] or 0) < 0 for grade in wrong)}
    least = RIGHT if len(scores) == 1 else TOLERANCE
    return all(score >= least or (score == 0 and name in penalties) for name, score in scores.items())
