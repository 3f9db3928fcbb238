"""An export's chat template, which supplies the run's prompt when the caller gives none."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from etude.types import MARK, Messages, Row

# Jinja's other escapes are not all known to llama.cpp, and no other character needs one.
ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r"})
PLAIN = "{% for message in messages %}{{ message['content'] }}{{ '' if loop.last else '\\n\\n' }}{% endfor %}"
SYSTEM_IN_FIRST_TURN = """\
{%- if messages | length > 1 and messages[0]['role'] == 'system' and messages[1]['role'] == 'user' %}
    {%- set instructions = messages[0]['content'] %}
    {%- set question = messages[1]['content'] %}
    {%- if question is string %}
        {%- set question = instructions + '\\n\\n' + question %}
    {%- else %}
        {%- set text = instructions if instructions is string else instructions[0]['text'] %}
        {%- set question = [{'type': 'text', 'text': text + '\\n\\n'}] + question %}
    {%- endif %}
    {%- set messages = [{'role': 'user', 'content': question}] + messages[2:] %}
{%- endif %}
"""
# llama.cpp sets this argument even when its caller does not.
SET_BY_LLAMA_CPP = "enable_thinking"


@dataclass(frozen=True)
class RunPrompt:
    """What a run put around every question."""

    opening: Messages = field(default_factory=list)
    """The system prompt and any worked turns with which all its conversations began."""
    arguments: Row = field(default_factory=dict)
    """The chat template's arguments."""
    is_plain: bool = False
    """Whether its prompts were plain text, which no chat template shaped."""

    @property
    def system(self) -> str | None:
        return next((message["content"] for message in self.opening if message["role"] == "system"), None)

    @property
    def worked_turns(self) -> Messages:
        return self.opening[self.system is not None :]


def standalone_template(tokenizer: Any, prompt: RunPrompt, for_llama_cpp: bool = False) -> str | dict[str, str]:
    """The tokenizer's chat template, or each of its named ones, after lines that supply the run's prompt."""
    own = tokenizer.chat_template
    if prompt.is_plain or not own:
        return _default_opening(prompt.opening) + "{{ bos_token }}" * adds_start_token(tokenizer) + PLAIN
    lines = "".join(
        _argument(name, value, is_fixed=for_llama_cpp and name == SET_BY_LLAMA_CPP)
        for name, value in prompt.arguments.items()
        if name.isascii() and name.isidentifier()
    )
    lines += _default_opening(as_taken(tokenizer, prompt.opening))
    lines += SYSTEM_IN_FIRST_TURN * (prompt.system is not None and not _writes_system(tokenizer, prompt))
    return lines + own if isinstance(own, str) else {name: lines + text for name, text in own.items()}


def adds_start_token(tokenizer: Any) -> bool:
    return bool(tokenizer.bos_token) and tokenizer.encode("1")[:1] == [tokenizer.bos_token_id]


def as_taken(tokenizer: Any, messages: Messages) -> Messages:
    """The messages in the form that the tokenizer's template takes. Some image-text models' take only parts."""
    from etude.models.parts import in_parts, needs_parts

    return in_parts(messages) if needs_parts(tokenizer) else messages


def _argument(name: str, value: Any, is_fixed: bool) -> str:
    line = f"{{%- set {name} = {_literal(value)} %}}"
    return f"{line}\n" if is_fixed else f"{{%- if {name} is not defined or {name} is none %}}{line}{{%- endif %}}\n"


def _default_opening(opening: Messages) -> str:
    if not opening:
        return ""
    lacks_it = "messages and messages[0]['role'] not in ['system', 'developer']"
    if opening[0]["role"] != "system":
        first = _literal(opening[0]["content"])
        lacks_it += f" and not (messages | length > {len(opening)} and messages[0]['content'] == {first})"
    return (
        f"{{%- if {lacks_it} %}}\n    {{%- set messages = {_literal(opening)} + messages | list %}}\n{{%- endif %}}\n"
    )


def _writes_system(tokenizer: Any, prompt: RunPrompt) -> bool:
    messages = as_taken(tokenizer, [{"role": "system", "content": MARK}, {"role": "user", "content": "?"}])
    try:
        return MARK in tokenizer.apply_chat_template(messages, tokenize=False, **prompt.arguments)
    except Exception:  # A template may raise anything.
        return False


def _literal(value: Any) -> str:
    """A value as a Jinja expression, in which text can only be text."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(inner)}" for key, inner in value.items()) + " }"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, int | float | None):
        return repr(value).lower()
    return f'"{str(value).translate(ESCAPES)}"'
