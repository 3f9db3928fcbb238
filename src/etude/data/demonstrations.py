"""The replies that a row holds: in a column, or as the assistant's turns of a conversation."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from etude.config.data import Data
from etude.data.problems import (
    COMPLETION_COLUMNS,
    MARKED_ANSWER,
    completion_of,
    conversation_of,
    has_answer_column,
    prompt_column,
)
from etude.errors import EtudeError
from etude.types import Problem, Row

ANSWER = "the answer"
"""Stands for a column: the problem's answer as Etude reads it, without any working before it."""
NEVER_REPLIES = ("system", "tools", "chat_template_kwargs")
# Only so many of the columns that are not known by name are tried.
OTHER_COLUMNS = 8


def reply_in(problem: Problem, column: str) -> str | None:
    """The column's value as a reply, or None if the row has none there."""
    if column == ANSWER:
        return problem.answer
    with suppress(EtudeError):  # A list may hold something other than messages.
        if column == "messages":
            last = (conversation_of(problem, [column]) or [{}])[-1]
            return last["content"] if last.get("role") == "assistant" and not last.get("tool_calls") else None
        return completion_of(problem, [column]) or None
    return None


def reply_columns(problems: Sequence[Problem], settings: Data, known_only: bool = False) -> list[str]:
    """The columns that may hold these rows' replies. Those that may hold working come before the bare answer.

    `known_only` leaves out columns of other names, which may be private and so must not be sent to a judge.
    """
    first = problems[0]
    named = [*COMPLETION_COLUMNS, "messages", *filter(None, [settings.answer]), ANSWER]
    excluded = {name.lower() for name in (*settings.ignore, *NEVER_REPLIES)}
    known = {*excluded, *(name.lower() for name in (*named, prompt_column(first, settings), *first.column_images))}
    others = [str(name) for name in first.row if str(name).lower() not in known]
    columns = [name for name in named if name.lower() not in excluded] + others[: 0 if known_only else OTHER_COLUMNS]
    distinct: dict[tuple[str | None, ...], str] = {}
    for name in columns:
        distinct.setdefault(tuple(reply_in(problem, name) for problem in problems), name)
    return [name for replies, name in distinct.items() if any(replies)]


def only_demonstrates(problems: Sequence[Problem], settings: Data) -> bool:
    """Whether the rows have replies, and no answers that the default reward could check."""
    if any(problem.checker or has_answer_column(problem, settings) for problem in problems):
        return False
    replied = [problem.answer or "" for problem in problems if any(assistant_turns(problem, None))]
    checkable = [answer for answer in replied if MARKED_ANSWER.fullmatch(answer) or "\\boxed" in answer]
    return bool(replied) and 2 * len(checkable) <= len(replied)


def assistant_turns(problem: Problem, column: str | None) -> Iterator[tuple[Problem, Row]]:
    """Each of the row's replies as a message, with the conversation up to it as a problem.

    A prompt with a completion has only the completion's turns. A conversation has all of the assistant's.
    """
    names, first = [column] if column else COMPLETION_COLUMNS, len(problem.messages)
    if completion := conversation_of(problem, names):
        messages = problem.messages + completion
    elif text := completion_of(problem, names):
        yield problem, {"role": "assistant", "content": text}
        return
    else:
        messages, first = conversation_of(problem, [] if column else ["messages"]) or [], 1
    for place in range(first, len(messages)):
        if messages[place]["role"] == "assistant":
            yield replace(problem, prompt=messages[:place]), messages[place]
