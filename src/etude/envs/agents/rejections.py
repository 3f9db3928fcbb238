"""Whether an agent raised because of what the model wrote, so that the reply should be trained against."""

import json
from collections.abc import Iterator, Sequence

from etude.envs.agents.chat import Answer, Body, Function
from etude.envs.tool_calls import Call

# By name, since none of these packages need be installed.
REJECTIONS = {
    ("openai", "LengthFinishReasonError"),
    ("pydantic_core", "ValidationError"),
    ("agents", "ModelBehaviorError"),
    ("agents", "MaxTurnsExceeded"),
    ("agents", "OutputGuardrailTripwireTriggered"),
    ("agents", "ToolInputGuardrailTripwireTriggered"),
}


def rejects_a_reply(error: BaseException, answers: Sequence[Answer]) -> bool:
    """`answers` are the replies that the agent has been given."""
    return bool(answers) and any(_is_about(cause, answers) for cause in _causes(error))


def disobeys(body: Body, answer: Answer) -> bool:
    """Whether a reply lacks the JSON or the call that was asked for, or has a call that fits no tool."""
    if not all(any(_fits(call, tool.function) for tool in body.tools or []) for call in answer.calls):
        return True
    if isinstance(body.tool_choice, dict) and isinstance(named := body.tool_choice.get("function"), dict):
        return [call.name for call in answer.calls] != [named.get("name")]
    if answer.calls or body.tool_choice == "required":
        return not answer.calls
    try:
        return body.wants_json and not isinstance(json.loads(answer.content), dict)
    except (ValueError, RecursionError):
        return True


def _fits(call: Call, function: Function) -> bool:
    if call.name != function.name or not isinstance(call.arguments, dict):
        return False
    schema, given = function.parameters or {}, call.arguments.keys()
    required, known = schema.get("required"), schema.get("properties")
    has_required = not isinstance(required, list) or set(map(str, required)) <= given
    return has_required and (not isinstance(known, dict) or given <= known.keys())


def _causes(error: BaseException) -> Iterator[BaseException]:
    waiting, seen = [error], set()
    while waiting:
        if id(error := waiting.pop()) not in seen:
            seen.add(id(error))
            yield error
            waiting += filter(None, [error.__cause__])
            waiting += error.exceptions if isinstance(error, BaseExceptionGroup) else []


def _is_about(error: BaseException, answers: Sequence[Answer]) -> bool:
    if isinstance(error, json.JSONDecodeError):  # It may as well have come from a service that the agent calls.
        text = error.doc.strip()
        return any(text in answer.content if text else not answer.content.strip() for answer in answers)
    return any((kind.__module__.partition(".")[0], kind.__name__) in REJECTIONS for kind in type(error).__mro__)
