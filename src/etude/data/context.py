"""Columns that hold part of a problem, such as its passage. The model is shown them, or the data is refused."""

import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from etude.config.data import Data
from etude.config.section import AUTO
from etude.data.cells import refuse_cell_errors
from etude.data.multiple_choice import choices_of
from etude.data.problems import completion_of, lowered_columns, prompt_column
from etude.errors import EtudeError, suggestion
from etude.types import Problem, Row
from etude.utils.console import note

NUMBERED = r"s?([_ ]?\d+|[_ ][a-j]|_text)?"
# A column with one of these names is what a question is about, whatever else the row has.
CONTEXT = re.compile(rf"((.*[_ ])?context|passage|ctx){NUMBERED}")
# A column with one of these names is too, unless it is what the model must write, as in a row with no answer.
MATERIAL = re.compile(
    r"(article|background|body|constraint|dialogue|document|hypothesis|input|instruction|paragraph|premise|scenario"
    rf"|schema|story|table){NUMBERED}"
)
# A column with one of these names may also give the answer away, so only the user can say whether to show it.
PART_OF_A_PROBLEM = re.compile(
    r"(.*[_ ])?(abstract|article|background|body|choice|constraint|content|context|description|dialogue|document"
    r"|ending|evidence|fact|hint|hypothesis|input|instruction|option|paragraph|passage|premise|problem|question"
    r"|scenario|schema|sentence|starter_code|statement|story|support"
    r"|table|text|tool)s?([_ ]?\d+|[_ ][a-j])?|ctxs?|op[a-d]|sol\d"
)
ABOUT_THE_ANSWER = re.compile(
    r"answer|solution|gold|correct|response|output|label|target|test|reference|expected|completion|chosen|rejected"
    r"|^(raw|original|num)_"
)
CHOICES = re.compile(r"(choice|option)(s|_[a-j])")
FOLLOWS_THE_QUESTION = re.compile(r"input|hypothesis|constraint|hint|choice|option")
# These columns hold a finished prompt. Any other holds a bare question.
FINISHED = ("prompt", "messages")
# A text counts as being in the prompt if this many characters of its start and of its end are.
SAMPLE_CHARS = 40


def with_context(problems: list[Problem], settings: Data, used: Callable[[], Collection[str]]) -> list[Problem]:
    """The problems with their context columns in the prompt. `used` lazily gives the columns that a reward reads."""
    listed = [name.lower() for name in settings.context if name != AUTO]
    used, shown, found, result = cache(used), dict[str, None](), set[str](), []
    own = {name.lower() for name in (*settings.ignore, settings.prompt, settings.answer) if name}

    @cache
    def is_suspect(column: str) -> bool:
        name = column.rpartition(".")[2]
        is_part = any(pattern.fullmatch(name) for pattern in (CONTEXT, MATERIAL, PART_OF_A_PROBLEM))
        is_own = {column, name, column.partition(".")[0]} & own
        return AUTO in settings.context and is_part and not is_own and not ABOUT_THE_ANSWER.search(name)

    for problem in problems:
        parts = {}
        for column, value in _columns(problem.row, listed) if settings.context else ():
            if column in listed:
                found.add(column)
                is_shown = value not in (None, "", [], {})
            else:
                is_shown = is_suspect(column) and _must_be_shown(problem, column, value, settings, used)
            if is_shown:
                parts[column], shown[column] = value, None
        result.append(_showing(problem, parts) if parts else problem)
        refuse_cell_errors(problem, result[-1].text, settings)
    if missing := [name for name in listed if name not in found]:
        hint = suggestion(missing[0], list(map(str, problems[0].row)))
        raise EtudeError(f"data.context names '{missing[0]}', but {problems[0].place} has no such column.{hint}")
    if unasked := [name for name in shown if name not in listed]:
        note(f"The model is shown {', '.join(map(repr, unasked))} with each question. data.ignore hides a column.")
    return result


def _columns(row: Row, listed: Collection[str]) -> Iterator[tuple[str, Any]]:
    """The row's columns by lower-case name. Entries of `metadata`, and listed entries, come too, as 'column.entry'."""
    for key, value in row.items():
        yield (column := str(key).strip().lower()), value
        if isinstance(value, Mapping):
            inner = ((f"{column}.{str(name).lower()}", entry) for name, entry in value.items())
            yield from ((name, entry) for name, entry in inner if column in ("meta", "metadata") or name in listed)


def _must_be_shown(
    problem: Problem, column: str, value: Any, settings: Data, used: Callable[[], Collection[str]]
) -> bool:
    """Whether to show a column: not if the prompt has it or a reward reads it. Raises if only the user can tell."""
    name, asked_in = column.rpartition(".")[2], prompt_column(problem, settings)
    texts = [] if column == asked_in else list(_texts(value, with_numbers=bool(MATERIAL.fullmatch(name))))
    if CHOICES.fullmatch(name) and (choices := choices_of(lowered_columns(problem.row, settings))):
        texts = choices.texts
    if not texts or value == problem.prompt:
        return False
    prompt = _squeezed(problem.text + str(problem.row.get("system") or ""))
    if all(_squeezed(end) in prompt for text in texts for end in (text[:SAMPLE_CHARS], text[-SAMPLE_CHARS:])):
        return False
    replies = {_squeezed(text) for text in (problem.answer, completion_of(problem)) if text}
    whole = _squeezed("".join(texts))
    # Some sets keep each prompt with its reply as one `text`, for supervised training.
    if whole in replies or (name == "text" and _is_transcript(whole, problem)):
        return False
    if CONTEXT.fullmatch(name) and asked_in not in FINISHED:
        return True
    if not {column, name, column.partition(".")[0]}.isdisjoint(used()):
        return False
    if CONTEXT.fullmatch(name) or (MATERIAL.fullmatch(name) and replies):
        return True
    raise EtudeError(
        f"{problem.place} has '{column}', which looks like part of the problem, but is not in the prompt, and no "
        f"reward reads it. To show it to the model, set data.context=[auto,{column}]. To keep it from the model, "
        f"set data.ignore={column}."
    )


def _is_transcript(text: str, problem: Problem) -> bool:
    return _squeezed(problem.messages[-1]["content"].strip().partition("\n")[0]) in text


def _showing(problem: Problem, parts: Row) -> Problem:
    """The problem with each part under its column's name, in its text or its first user turn."""
    before: list[str] = []
    after: list[str] = []
    for column, value in parts.items():
        name, text = column.rpartition(".")[2], _rendered(value, keeps_all=not CONTEXT.fullmatch(column))
        block = name.replace("_", " ").capitalize() + (":\n" if "\n" in text else ": ") + text
        (after if FOLLOWS_THE_QUESTION.match(name) else before).append(block)
    if isinstance(problem.prompt, str):
        return replace(problem, prompt="\n\n".join([*before, problem.prompt, *after]))
    at = next((index for index, turn in enumerate(problem.prompt) if turn["role"] == "user"), 0)
    turn = problem.prompt[at] | {"content": "\n\n".join([*before, problem.prompt[at]["content"], *after])}
    return replace(problem, prompt=[*problem.prompt[:at], turn, *problem.prompt[at + 1 :]])


def _rendered(value: Any, keeps_all: bool) -> str:
    """A cell as text for the prompt. Of passages only the texts are kept, since their marks tell the answer."""
    if isinstance(value, str) or not keeps_all:
        return "\n".join(text.strip() for text in _texts(value, with_numbers=False))
    return json.dumps(_without_answers(value), ensure_ascii=False, default=str)


def _without_answers(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _without_answers(inner) for key, inner in value.items() if not _tells(key)}
    return list(map(_without_answers, value)) if isinstance(value, list) else value


def _tells(key: Any) -> bool:
    return bool(
        re.search(r"answer|solution|gold|correct|^labels?$|^is_(supporting|selected|relevant)", str(key).lower())
    )


def _texts(value: Any, with_numbers: bool, is_inner: bool = False) -> Iterator[str]:
    """The texts in a cell, at any depth. A number that is a whole cell is an index or a count, and is left out."""
    if isinstance(value, Mapping):
        value = [inner for key, inner in value.items() if key not in ("role", "type") and not _tells(key)]
    if isinstance(value, list | tuple):
        for inner in value:
            yield from _texts(inner, with_numbers, is_inner=True)
    elif isinstance(value, str) and value.strip():
        yield value
    elif with_numbers and is_inner and isinstance(value, int | float):
        yield str(value)


def _squeezed(text: str) -> str:
    return "".join(text.split()).casefold()
