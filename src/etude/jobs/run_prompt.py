"""Finding the prompt that a stored run put around every question."""

import re
from collections.abc import Iterable, Sequence
from itertools import islice, takewhile
from typing import Any

from etude.config import Config, Settings
from etude.config.sources import override
from etude.data.digests import digest
from etude.errors import EtudeError
from etude.exporting.chat_template import RunPrompt
from etude.jobs.inputs import read_inputs
from etude.models.turns import developer_as_system
from etude.runs.folder import RunFolder
from etude.training.evaluation import COLUMN_CHARS
from etude.types import Messages, Row
from etude.utils.console import hushed, note
from etude.utils.secrets import HIDDEN, scrubbed

LOGGED_SAMPLES = 2000
# An image's mark, or what a log has in its place.
IMAGE = re.compile(r"<image:|\[image")

Prompt = tuple[str | Messages, Any]
"""A row's prompt, and the value of its `system` column."""


def run_prompt(folder: RunFolder, config: Config, tokenizer: Any, changes: Settings | None = None) -> RunPrompt:
    """The run's `data.system` and `data.chat_args`, or the system prompt and worked turns that all its rows share.

    `changes` may give the training data again.
    """
    data = config.data
    # The conversations of a team or of an agent's own code need not all begin as the logged ones do.
    prompts = [] if config.team.use or config.agent.use else _prompts(folder, config, changes or {})
    conversations = [
        _conversation(prompt, None if "system" in data.ignore else own, data.system) for prompt, own in prompts
    ]
    opening = _shared_opening(conversations) or [{"role": "system", "content": data.system}] * bool(data.system)
    if _has_secret(opening):
        note("The run's system prompt holds a secret, so the export leaves it out. Give it with each conversation.")
        opening = []
    arguments = {name: value for name, value in data.chat_args.items() if not _has_secret(value)}
    # With data.chat=false, a user may have applied the template to the rows, whose text then has its special tokens.
    special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    is_raw = all(isinstance(text, str) and not any(token in text for token in special) for text, _ in prompts)
    return RunPrompt(opening, arguments, not tokenizer.chat_template or (not data.chat and bool(prompts) and is_raw))


def _has_secret(value: Any) -> bool:
    return HIDDEN in scrubbed(repr(value))


def _prompts(folder: RunFolder, config: Config, changes: Settings) -> list[Prompt]:
    """Prompts that the run saw. Its logs serve where they can, since its data may be large, or gone."""
    held_out = [(row["prompt"], row.get("columns", {}).get("system")) for row in folder.held_out.rows()]
    has_column = any(own is not None for _, own in held_out)  # The logs have that column only in part.
    if (has_column or len(held_out) < 2) and not config.has_environment and (rows := _training_rows(folder, changes)):
        return rows
    samples = () if has_column else islice(folder.samples.rows(), LOGGED_SAMPLES)
    return [*((prompt, _logged_system(own)) for prompt, own in held_out), *((row["prompt"], None) for row in samples)]


def _logged_system(text: str | None) -> str | None:
    return text if text and text != "None" and len(text) < COLUMN_CHARS else None


def _training_rows(folder: RunFolder, changes: Settings) -> list[Prompt]:
    """The training data's prompts, or none if it cannot be read or is no longer what the run trained on."""
    try:
        with hushed(True):
            problems = read_inputs(override(folder.settings(), changes)).as_read("data.train")
    except EtudeError:
        return []
    is_same = "data.train" in changes or digest(problems) == folder.manifest()["data"].get("data.train")
    return [(problem.prompt, problem.row.get("system")) for problem in problems] if is_same else []


def _conversation(prompt: str | Messages, own_system: Any, system: str | None) -> Messages:
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else developer_as_system(prompt)
    system = own_system if isinstance(own_system, str) and own_system else system
    return [{"role": "system", "content": system}] * (bool(system) and messages[0]["role"] != "system") + messages


def _shared_opening(conversations: Sequence[Messages]) -> Messages:
    """The system prompt that all begin with, and any whole exchanges that they share before they differ."""
    places = zip(*conversations, strict=False)
    shared = [turns[0] for turns in takewhile(_are_one_text, places)]
    # If the conversations never differ, they are one problem, whose turns are data and not examples.
    differ = any(conversation != conversations[0] for conversation in conversations)
    ends = [end for end, turn in enumerate(shared, 1) if turn["role"] == "assistant" and differ]
    count = max(ends, default=sum(turn["role"] == "system" for turn in shared[:1]))
    return [{"role": turn["role"], "content": turn["content"]} for turn in shared[:count]]


def _are_one_text(turns: Iterable[Row]) -> bool:
    first, *others = turns
    is_text = isinstance(first["content"], str) and not IMAGE.search(first["content"]) and not first.get("tool_calls")
    return is_text and all(turn["role"] == first["role"] and turn["content"] == first["content"] for turn in others)
