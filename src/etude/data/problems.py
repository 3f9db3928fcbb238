"""Finds the prompt, the answer and the completion in a row, whatever its layout."""

import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from etude.config.data import Data
from etude.data.cells import ClassIndex, refuse_cell_errors
from etude.data.media import RowImages, may_hold_images, part_text, refuse_empty_places, refuse_unshown, showing
from etude.data.multiple_choice import choices_of, with_choices
from etude.data.sources import folder_of, read_rows
from etude.data.tables import Layout
from etude.data.text_files import MAX_ROW_CHARS
from etude.errors import EtudeError, suggestion
from etude.images import Image
from etude.tasks import Split
from etude.tasks.layouts import completed
from etude.tasks.programs import code_prompt
from etude.types import Messages, Problem, Row
from etude.utils.rows import lowered

# The columns that are looked for, in order of preference. Their case does not matter.
PROMPT_COLUMNS = ("prompt", "question", "problem", "messages", "query", "instruction", "question_content")
ANSWER_COLUMNS = (
    "reward_model.ground_truth",
    "answer",
    "ground_truth",
    "final_answer",
    "solution",
    "target",
    "answerkey",
)
COMPLETION_COLUMNS = ("completion", "response", "output", "solution", "answer")
# These hold a bare question, which other columns complete. A `prompt` is taken to be finished.
QUESTION_COLUMNS = ("question", "problem", "query")
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "function_response": "tool"}
# After '####', these are an answer: a number or formula, a choice's letter, or a verdict. Words are a heading.
MARKED_ANSWER = re.compile(
    r"(?=.*\d)(?:\\[a-zA-Z]++|[^\W\d](?![^\W\d])|[\d\W](?<!\n))++|\(?[A-J]\)?|(?i:yes|no|true|false)"
)
MAX_NESTING = 64


def load_problems(source: Any, split: Split, settings: Data) -> list[Problem]:
    """Rows as problems, with their choices listed. What depends on the rewards is left to the job."""
    return showing_choices(read_problems(source, split, settings), settings)


def layout_of(settings: Data, completion: str | None = None) -> Layout:
    prompts = {name.lower() for name in _prompt_names(settings)}
    named = {name.lower() for name in (settings.answer, completion) if name}
    texts = {*prompts, *ANSWER_COLUMNS, *COMPLETION_COLUMNS, *named}
    return Layout(prompts, texts, settings.decimal, partial(may_hold_images, settings=settings, prompts=prompts))


def read_problems(
    source: Any, split: Split, settings: Data, completion: str | None = None, needs_prompt: bool = True
) -> list[Problem]:
    layout = layout_of(settings, completion)
    read, here = _problem if needs_prompt else _options, os.getcwd() + os.sep
    rows = ((place.removeprefix(here), row) for place, row in read_rows(source, split, layout))
    images = RowImages(settings, layout.prompts, folder_of(source))
    problems = [read(row, place, settings, shown) for place, row, shown in images.read(rows)]
    for index, problem in enumerate(problems):
        if images.has_missed(problem):
            row, shown = images.of_row(problem.place, problem.row)
            problems[index] = read(row, problem.place, settings, problem.column_images | shown)
    if not problems:
        raise EtudeError(f"{source if isinstance(source, str) else f'The {split} data'} has no rows.")
    if settings.answer and all(problem.answer is None for problem in problems):
        raise _missing(problems[0].row, problems[0].place, "answer", "data.answer", [settings.answer])
    return problems


def showing_choices(problems: list[Problem], settings: Data) -> list[Problem]:
    found = {
        index: choices
        for index, problem in enumerate(problems)
        if (choices := choices_of(lowered_columns(problem.row, settings)))
        and prompt_column(problem, settings) in QUESTION_COLUMNS
        and isinstance(problem.prompt, str)
    }
    asked = [problems[index] for index in found]
    golds = (_find_answer(problem.row, settings, problem.place) for problem in asked)
    shown = with_choices(asked, [*found.values()], all(isinstance(gold, int | None) for gold in golds)) if found else []
    replaced = dict(zip(found, shown, strict=True))
    return [replaced.get(index, problem) for index, problem in enumerate(problems)]


def prompt_column(problem: Problem, settings: Data) -> str:
    """The name of the column that the problem's prompt came from, in lower case."""
    return _find_prompt(problem.row, settings, problem.place)[0].lower()


def _prompt_names(settings: Data) -> Sequence[str]:
    return [settings.prompt] if settings.prompt else PROMPT_COLUMNS


def _find_answer(row: Row, settings: Data, place: str) -> Any:
    return _find(row, [settings.answer] if settings.answer else ANSWER_COLUMNS, place)


def _find_prompt(row: Row, settings: Data, place: str) -> tuple[str, Any]:
    """The prompt's column and value. A null is passed over, since Arrow gives each row every row's columns."""
    names = _prompt_names(settings)
    found = ((name, _find(row, [name], place)) for name in names)
    return next(((name, value) for name, value in found if value is not None), (names[0], None))


def lowered_columns(row: Row, settings: Data) -> Row:
    """The row with its names in lower case, and without the columns in data.ignore."""
    columns = lowered(row)
    for name in settings.ignore:
        columns.pop(name.lower(), None)
    return columns


def load_demonstrations(source: Any, settings: Data, column: str | None) -> list[tuple[Problem, str]]:
    """Problems, each with a reply to imitate. Their columns need not be mapped as the training data's are."""
    try:
        problems = read_problems(source, "demonstrations", settings, column)
    except MissingColumn:
        settings = settings.model_copy(update={"prompt": None, "answer": None})
        problems = read_problems(source, "demonstrations", settings, column)
    pairs = []
    for problem in showing_choices(problems, settings):
        reply = None if column else _last_reply(problem.row, problem.place)
        names = [column] if column else COMPLETION_COLUMNS
        if (reply := reply or completion_of(problem, names)) is None:
            raise _missing(problem.row, problem.place, "completion", "warm_start.completion", names)
        refuse_cell_errors(problem, reply, settings)
        pairs.append((problem, reply))
    return pairs


def completion_of(problem: Problem, names: Sequence[str] = ("completion",)) -> str | None:
    value = _find(problem.row, names, problem.place)
    if isinstance(value, list):
        return "".join(message["content"] for message in _messages(value, problem.place))
    return None if value is None else _as_text(value)


def conversation_of(problem: Problem, names: Sequence[str]) -> Messages | None:
    """The messages in the first of these columns that the row has, or None if it holds no list."""
    value = _find(problem.row, names, problem.place)
    if not isinstance(value, list):
        return None
    messages = _messages(value, problem.place)
    return showing(messages, problem.column_images, problem.place) if "messages" in names else messages


def has_answer_column(problem: Problem, settings: Data) -> bool:
    return _find_answer(problem.row, settings, problem.place) is not None


class MissingColumn(EtudeError):
    pass


def _problem(row: Any, place: str, settings: Data, images: dict[str, list[Image]]) -> Problem:
    if not isinstance(row, Mapping):
        raise EtudeError(f"{place} is a {type(row).__name__}, not a row with named columns.")
    row = dict(row)
    if _too_deep(row, MAX_NESTING):
        raise EtudeError(f"{place} is nested more than {MAX_NESTING} deep, which is the limit.")
    columns = lowered_columns(row, settings)
    refuse_unshown(columns, images, place)
    column, prompt = _find_prompt(row, settings, place)
    if prompt is None and not settings.prompt and (puzzle := completed(row)):
        return replace(_problem(puzzle[0], place, settings, images), checker=puzzle[1])
    if prompt is None and not settings.prompt and (turns := _from_sharegpt(row, place)):
        return _problem(row | {"messages": turns}, place, settings, images)
    if prompt is None and not settings.prompt and images and settings.system:
        prompt = ""  # The system prompt says what to do with the image.
    if prompt is None:
        raise _missing(row, place, "prompt", "data.prompt", _prompt_names(settings))
    has_input = (given := columns.get("input")) or given == 0
    if column == "instruction" and not settings.prompt and isinstance(prompt, str) and has_input:
        prompt = f"{prompt}\n\n{given}"  # Alpaca's layout.
    if isinstance(prompt, list):
        if not images:
            refuse_empty_places(prompt, place)
        prompt = showing(_messages(prompt, place), images, place)
        # A conversation ends with its reply. A prompt that ends with one is to be continued.
        if column == "messages" and prompt and prompt[-1]["role"] == "assistant":
            prompt = prompt[:-1]
    elif not isinstance(prompt, str):
        raise EtudeError(f"{place}: '{column}' must be text or a list of messages, not {prompt!r:.60}.")
    if not (prompt.strip() or images if isinstance(prompt, str) else prompt):
        raise EtudeError(f"{place}: the prompt in '{column}' is empty.")
    if isinstance(prompt, str):
        body = columns.get("body")  # SVAMP's and ASDiv's layout.
        if column.lower() == "question" and isinstance(body, str) and body.strip() not in prompt:
            prompt = f"{body.strip()} {prompt}"
        prompt = code_prompt({name: row[name] for name in row if name not in settings.ignore}, prompt)
        prompt = showing([{"role": "user", "content": prompt}], images, place)[0]["content"]
    answer = _find_answer(row, settings, place)
    if answer is None and not settings.answer:
        answer = _last_reply(row, place)
    if isinstance(answer, ClassIndex) and not choices_of(columns):
        answer = answer.name
    problem = Problem(prompt, _final_answer(answer), row, place, column_images=images)
    if sum(len(message["content"]) for message in problem.messages) + len(problem.answer or "") > MAX_ROW_CHARS:
        raise EtudeError(f"{place} is over the limit of {MAX_ROW_CHARS:,} characters a row.")
    return problem


def _options(row: Any, place: str, settings: Data, images: dict[str, list[Image]]) -> Problem:
    """A row as a problem for an environment that writes its own prompts. A row with no prompt is shown as JSON."""
    try:
        return _problem(row, place, settings, images)
    except MissingColumn:
        if settings.prompt not in (None, "prompt"):  # As in TRL, that column may be left out.
            raise
        described = json.dumps(dict(row) | images, ensure_ascii=False, default=str)
        return Problem(described, None, dict(row), place, has_prompt=False, column_images=images)


def _from_sharegpt(row: Row, place: str) -> list[Row] | None:
    turns = _find(row, ["conversations"], place)
    if not (isinstance(turns, list) and all(isinstance(turn, Mapping) for turn in turns)):
        return None
    return [_with_role(turn, place) for turn in turns]


def _with_role(turn: Any, place: str) -> Any:
    """A turn in ShareGPT's form, with `from` and `value`, as one with a role and a content. Any other stays."""
    if not isinstance(turn, Mapping) or "from" not in turn or turn.get("role"):
        return turn
    speaker, value = turn["from"], turn.get("value")
    if speaker != "function_call":
        return {"role": SHAREGPT_ROLES.get(str(speaker), speaker), "content": value}
    try:
        calls = json.loads(value or "")
        calls = calls if isinstance(calls, list) else [calls]
        functions = [{"name": call["name"], "arguments": call.get("arguments", {})} for call in calls]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise EtudeError(f"{place}: a function_call must be JSON with a 'name', not {value!r:.60}.") from None
    return {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": f} for f in functions]}


def _find(row: Row, names: Sequence[str], place: str) -> Any:
    """The value in the first of these columns that the row has, or None. A dotted name reaches inside a column."""
    for name in names:
        value: Any = row
        for part in [name] if name in row else name.split("."):
            keys = _matching(value, part)
            if len(keys) > 1:
                raise EtudeError(f"{place} has both '{keys[0]}' and '{keys[1]}'. Rename one.")
            if not keys:
                break
            value = value[keys[0]]
        else:
            return value
    return None


def _matching(value: Any, name: str) -> list[str]:
    if not isinstance(value, Mapping):
        return []
    return [name] if name in value else [key for key in value if str(key).strip().lower() == name.lower()]


def _missing(row: Row, place: str, what: str, setting: str, names: Sequence[str]) -> MissingColumn:
    columns = [str(name) for name, value in row.items() if value is not None]
    return MissingColumn(
        f"{place} has no {what}: looked for {', '.join(map(repr, names))}, and found "
        f"{', '.join(map(repr, columns[:20])):.400}. Name the column with {setting}=NAME."
        f"{suggestion(names[0], columns)}"
    )


def _messages(given: list[Any], place: str) -> Messages:
    messages = []
    for number, message in enumerate((_with_role(turn, place) for turn in given), 1):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise EtudeError(f"{place}: message {number} needs a 'role' and a 'content'.")
        content = message.get("content") or ("" if message.get("tool_calls") else message.get("content"))
        with suppress(LookupError, TypeError):  # Any other part is refused below.
            content = "".join(map(part_text, content)) if isinstance(content, list) else content
        if not isinstance(content, str):
            raise EtudeError(f"{place}: the 'content' of message {number} must be text, or text and image parts.")
        # A chat template would take a key whose value is null for one that is set.
        messages.append({key: value for key, value in message.items() if value is not None} | {"content": content})
    return messages


def _last_reply(row: Row, place: str) -> str | None:
    messages = _find(row, ["messages"], place)
    last = _with_role(messages[-1], place) if isinstance(messages, list) and messages else None
    if isinstance(last, Mapping) and last.get("role") == "assistant" and isinstance(last.get("content"), str | list):
        return str(_messages([last], place)[0]["content"])
    return None


def _as_text(value: Any) -> str:
    if isinstance(value, list) and len(value) == 1:
        return _as_text(value[0])
    if isinstance(value, list | dict | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(getattr(value, "text", value))


def _final_answer(value: Any) -> str | None:
    """The answer as it was typed, less the working that GSM8K puts before its last line, '#### 18'."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    if isinstance(value, list) and len(value) > 1 and all(isinstance(entry, str) for entry in value):
        return None  # Alternatives, or one answer in parts? Only the user's own reward can tell.
    text = _as_text(value).strip()
    working, mark, final = text.rpartition("####")
    is_marked = mark and not working.endswith("#") and MARKED_ANSWER.fullmatch(final.strip())
    return (final.strip() if is_marked else text) or None


def _too_deep(value: Any, room: int) -> bool:
    inner = value.values() if isinstance(value, dict) else value
    return room == 0 or any(_too_deep(part, room - 1) for part in inner if isinstance(part, dict | list))
