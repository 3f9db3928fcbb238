"""Instructions, tools and earlier tool calls, in forms that a chat template will write and not drop."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import groupby, takewhile
from typing import Any

from etude.types import Messages, Row

INSTRUCTING = ("system", "developer")
TOOL_INSTRUCTIONS = """You can call these tools:
{}
To call one, write <tool_call>{{"name": NAME, "arguments": {{...}}}}</tool_call> and end your reply. \
The result comes back in <tool_response> tags."""


def developer_as_system(messages: Messages) -> Messages:
    """Templates either treat the two roles alike, or drop a developer's turn. Many read only one such turn."""
    if all(message["role"] != "developer" for message in messages):
        return messages
    leading = [message["content"] for message in takewhile(lambda m: m["role"] in INSTRUCTING, messages)]
    rest = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages[len(leading) :]]
    return [{"role": "system", "content": "\n\n".join(leading)}] * bool(leading) + rest


def with_instructions(messages: Messages, instructions: str) -> Messages:
    system = [message["content"] for message in messages[:1] if message["role"] == "system"]
    return [{"role": "system", "content": "\n\n".join([*system, instructions])}, *messages[len(system) :]]


def system_in_first_turn(messages: Messages) -> Messages:
    """For a template that refuses a system turn, or drops it."""
    system, *rest = messages
    first = [message["content"] for message in rest[:1] if message["role"] == "user"]
    return [{"role": "user", "content": "\n\n".join([system["content"], *first])}, *rest[len(first) :]]


def tool_instructions(schemas: Sequence[Row]) -> str:
    return TOOL_INSTRUCTIONS.format("\n".join(json.dumps(schema["function"], ensure_ascii=False) for schema in schemas))


def schemas_in(column: Any) -> list[Row]:
    """The tools that a row's column describes, as a list or as JSON. It has none if it holds anything else."""
    tools = _parsed(column)
    if not (isinstance(tools, list) and all(isinstance(tool, Mapping) for tool in tools)):
        return []
    functions = [_without_nulls(tool.get("function") or tool) for tool in tools]
    if not all(isinstance(function, dict) and "name" in function for function in functions):
        return []
    return [{"type": "function", "function": function} for function in functions]


def with_parsed_arguments(messages: Messages) -> Messages:
    """OpenAI's format holds a call's arguments as JSON text, and templates take them as an object."""

    def parsed(call: Row) -> Row:
        function = call.get("function") or call
        return call | {"function": function | {"arguments": _parsed(function.get("arguments") or {})}}

    return [m | {"tool_calls": list(map(parsed, m["tool_calls"]))} if m.get("tool_calls") else m for m in messages]


def in_plain_turns(messages: Messages) -> Messages:
    """Earlier calls and results as tags, for a template that does not write them."""
    turns = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            turns.append(results_turn([message["content"] for message in run]))
        else:
            turns += [{"role": message["role"], "content": _with_calls(message)} for message in run]
    return turns


def results_turn(texts: Sequence[str]) -> Row:
    return {"role": "user", "content": "\n".join(f"<tool_response>{text}</tool_response>" for text in texts)}


def _with_calls(message: Row) -> str:
    calls = (json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls") or [])
    return str(message["content"]) + "".join(f"<tool_call>{call}</tool_call>" for call in calls)


def _parsed(value: Any) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(value) if isinstance(value, str) else value
    return value


def _without_nulls(value: Any) -> Any:
    """Arrow gives every schema every key that any has."""
    if not isinstance(value, Mapping):
        return value
    return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
