"""The Modelfile with which Ollama runs a GGUF export."""

import re
from collections.abc import Sequence
from typing import Any

from etude.errors import EtudeError
from etude.exporting.chat_template import RunPrompt, adds_start_token, as_taken
from etude.types import MARK, Sampling
from etude.utils.console import note

# Ollama's templates are Go's. Each name in capitals stands for the text that the chat template writes at that place.
TEMPLATE = """\
{{- if .System }}BEFORE_SYSTEM{{ .System }}AFTER_SYSTEM
{{- else }}OPENING
{{- end }}
{{- range $i, $message := .Messages }}
{{- $last := eq (len (slice $.Messages $i)) 1 }}
{{- if eq .Role "user" }}{{ .Content }}{{ if $last }}BEFORE_NEW_REPLY{{ else }}BEFORE_REPLY{{ end }}
{{- else if eq .Role "assistant" }}{{ .Content }}{{ if not $last }}AFTER_REPLY{{ end }}
{{- end }}
{{- end }}"""


def modelfile(files: Sequence[str], tokenizer: Any, prompt: RunPrompt, sampling: Sampling, stops: Sequence[str]) -> str:
    """`tokenizer` has the export's chat template. `stops` are the texts of the stop tokens."""
    lines = [*(f"FROM ./{name}" for name in files), f'TEMPLATE """{_template(tokenizer)}"""']
    # The template has the system prompt in any case. With a SYSTEM line, it would leave out the worked turns.
    if prompt.system and not prompt.worked_turns and _can_quote(prompt.system):
        lines.append(f'SYSTEM """{prompt.system}"""')
    parameters = {"temperature": sampling.temperature, "top_p": sampling.top_p, "top_k": sampling.top_k}
    parameters |= {"min_p": sampling.min_p, "repeat_penalty": 1, "num_predict": sampling.max_tokens}
    lines += [f"PARAMETER {name} {value}" for name, value in parameters.items()]
    for text in (*stops, *sampling.stop):
        if _can_quote(text):
            lines.append(f'PARAMETER stop """{text}"""' if "\n" in text or '"' in text else f'PARAMETER stop "{text}"')
        else:
            note(f"A Modelfile cannot hold the stop string {text!r}, so give it to Ollama with each request.")
    return "\n".join(lines) + "\n"


def _template(tokenizer: Any) -> str:
    """Ollama's template, from what the chat template writes around made-up turns."""
    start = tokenizer.bos_token if adds_start_token(tokenizer) else ""  # Ollama adds it too.

    def around(*roles: str) -> list[str]:
        messages = as_taken(tokenizer, [{"role": role, "content": MARK} for role in roles])
        try:
            text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        except Exception:  # A template may raise anything.
            return []
        return list(text.removeprefix(start).split(MARK))

    if len(question := around("user")) < 2:
        raise EtudeError("The chat template does not write a user's message, so no Modelfile can be made from it.")
    opening, *_, before_new_reply = question
    exchange, with_system = around("user", "assistant", "user"), around("system", "user")
    before_reply, after_reply = exchange[1:3] if len(exchange) == 4 else (before_new_reply, opening)
    before_system, after_system = with_system[:2] if len(with_system) == 3 else (opening, "\n\n")
    texts = {"opening": opening, "before_system": before_system, "after_system": after_system}
    texts |= {"before_reply": before_reply, "after_reply": after_reply, "before_new_reply": before_new_reply}
    return re.sub(r"[A-Z_]{2,}", lambda name: _go_text(texts[name[0].lower()]), TEMPLATE)


def _go_text(text: str) -> str:
    """An action that writes the text. It holds no quote or line break that could end it, or end the TEMPLATE."""
    named = {"\n": "\\n", "\\": "\\\\", '"': "\\x22"}
    return '{{ "' + "".join(named.get(c) or (c if c.isprintable() else f"\\U{ord(c):08x}") for c in text) + '" }}'


def _can_quote(text: str) -> bool:
    """Whether a Modelfile, which has no escapes, keeps this text as it is between triple quotes."""
    return text.replace("\n", "").isprintable() and '"""' not in text and text == text.strip('"')
