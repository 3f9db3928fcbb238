"""Tool calls and their results, and how calls are read from a reply as each family of models writes them."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from etude.types import Row


@dataclass(frozen=True)
class Call:
    name: str
    arguments: Any
    """A dict, unless the model wrote something else."""


@dataclass(frozen=True)
class Result:
    text: str
    failed: bool = False
    is_fatal: bool = False
    """Whether no later call can work either. `text` is then the cause, for the user."""


MAX_CALLS = 16
UNREADABLE = Call("unknown", None)
TAGS = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)
XML_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
XML_PARAMETER = re.compile(r"<parameter=([^>\n]{1,200})>\n?(.*?)\n?(?:</parameter>|\Z)", re.DOTALL)
GLM_FUNCTION = re.compile(r"\s*([\w.-]{1,200})\s*(<arg_key>.*)?", re.DOTALL)
GLM_PARAMETER = re.compile(r"<arg_key>([^<]{1,200})</arg_key>\s*<arg_value>(.*?)(?:</arg_value>|\Z)", re.DOTALL)
GEMMA = re.compile(r"<\|tool_call>call:([^{]{1,200})(.*?)(?:<tool_call\|>|\Z)", re.DOTALL)
GEMMA_QUOTE = '<|"|>'
MISTRAL = re.compile(r"\[TOOL_CALLS\]([^\[]{1,200})(?:\[CALL_ID\]\w+)?\[ARGS\](.*?)(?=\[TOOL_CALLS\]|\Z)", re.DOTALL)
HARMONY = re.compile(r"to=functions\.([\w.-]{1,200}).{0,80}?<\|message\|>(.*)", re.DOTALL)
# Templates write these as Python does.
CONSTANTS = {"True": "true", "False": "false", "None": "null"}


def read_calls(text: str, schemas: Sequence[Row]) -> tuple[str, list[Call]]:
    """The text that a reply has beside its calls, and the calls. `text` keeps its special tokens."""
    if bodies := TAGS.findall(text)[:MAX_CALLS]:
        return TAGS.sub("", text).strip(), [_xml_call(body, schemas) or json_call(body) for body in bodies]
    for pattern, as_json in ((GEMMA, _gemma_json), (MISTRAL, str), (HARMONY, str)):
        if found := list(islice(pattern.finditer(text), MAX_CALLS)):
            said = "" if pattern is HARMONY else pattern.sub("", text).strip()
            return said, [Call(call[1].strip(), _loaded(as_json(call[2]), None)) for call in found]
    return text, []


def json_call(body: str) -> Call:
    given = _loaded(body, None)
    if not (isinstance(given, dict) and "name" in given):
        return UNREADABLE
    arguments = given.get("arguments", given.get("parameters", {}))
    return Call(str(given["name"]), _loaded(arguments, None) if isinstance(arguments, str) else arguments)


def _xml_call(body: str, schemas: Sequence[Row]) -> Call | None:
    """A call as Qwen3.5 or GLM writes it. Values have no quotes, so only the schema tells the text '7' from 7."""
    if not (function := XML_FUNCTION.fullmatch(body) or GLM_FUNCTION.fullmatch(body)):
        return None
    parameter = XML_PARAMETER if function.re is XML_FUNCTION else GLM_PARAMETER
    described: Row = next((s["function"] for s in schemas if s["function"]["name"] == function[1]), {})
    properties = (described.get("parameters") or {}).get("properties") or {}

    def value(name: str, text: str) -> Any:
        kinds = [
            kind.get("type", "") for kind in [properties.get(name, {}), *properties.get(name, {}).get("anyOf", [])]
        ]
        return text if any("string" in kind for kind in kinds) else _loaded(CONSTANTS.get(text, text), text)

    return Call(function[1], {name: value(name, text) for name, text in parameter.findall(function[2] or "")})


def _gemma_json(arguments: str) -> str:
    """Gemma's arguments as JSON. Its keys are bare, and its strings lie unescaped between two of a special token."""

    def outside_strings(part: str) -> str:
        part = re.sub(r"(?<=[{,])\s{0,9}([^\s:,{}\[\]]+):", lambda key: f"{json.dumps(key[1])}:", part)
        return re.sub(r'(?<!")\b(?:True|False|None)\b', lambda word: CONSTANTS[word[0]], part)

    parts = arguments.split(GEMMA_QUOTE)
    return "".join(json.dumps(part) if place % 2 else outside_strings(part) for place, part in enumerate(parts))


def _loaded(text: str, otherwise: Any) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return otherwise
