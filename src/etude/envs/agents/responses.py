"""A sampled reply as OpenAI's API gives it: a chat completion, or a stream of chunks."""

import json
import secrets
import time
from dataclasses import dataclass

from etude.envs.agents.chat import Answer, Body, Refusal
from etude.types import Row

EVENT_STREAM = "text/event-stream"


@dataclass(frozen=True)
class Response:
    text: str
    status: int = 200
    media_type: str = "application/json"


def refused(refusal: Refusal) -> Response:
    kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
    error = {"message": str(refusal), "type": kind, "param": refusal.param, "code": refusal.code}
    return Response(json.dumps({"error": error}), refusal.status)


def answered(body: Body, answer: Answer) -> Response:
    """The response for a reply that has been sampled whole. If a stream was asked for, it comes all at once."""
    if body.stream:
        events = Events(body)
        return Response(events.opening() + events.closing(answer), media_type=EVENT_STREAM)
    calls = _calls(answer)
    message = {"role": "assistant", "content": answer.content or (None if calls else "")}
    choice = {"index": 0, "message": message | ({"tool_calls": calls} if calls else {})}
    choice |= {"logprobs": _logprobs(body, answer), "finish_reason": _finish_reason(answer)}
    return Response(json.dumps(_heading(body, "chat.completion") | {"choices": [choice], "usage": _usage(answer)}))


class Events:
    """Writes the server-sent events of one streamed reply."""

    def __init__(self, body: Body) -> None:
        self._body, self._heading = body, _heading(body, "chat.completion.chunk")

    def opening(self) -> str:
        return self._delta({"role": "assistant"})

    def text(self, piece: str) -> str:
        return self._delta({"content": piece})

    def closing(self, answer: Answer) -> str:
        """The last events. The answer's `content` is the text that has not been sent yet."""
        calls = [{"index": index} | call for index, call in enumerate(_calls(answer))]
        said = {"content": answer.content or (None if calls else "")} | ({"tool_calls": calls} if calls else {})
        events = self._delta(said, logprobs=_logprobs(self._body, answer))
        events += self._delta({}, finish_reason=_finish_reason(answer))
        if (self._body.stream_options or {}).get("include_usage"):
            events += _event(json.dumps(self._heading | {"choices": [], "usage": _usage(answer)}))
        return events + _event("[DONE]")

    def failure(self, refusal: Refusal) -> str:
        """The event that makes a client raise an error, for a stream whose status has been sent."""
        return _event(refused(refusal).text)

    def _delta(self, delta: Row, **more: object) -> str:
        choice = {"index": 0, "delta": delta, "finish_reason": None} | more
        return _event(json.dumps(self._heading | {"choices": [choice], "usage": None}))


def _event(data: str) -> str:
    return f"data: {data}\n\n"


def _heading(body: Body, kind: str) -> Row:
    return {"id": f"chatcmpl-{secrets.token_hex(8)}", "object": kind, "created": int(time.time()), "model": body.model}


def _calls(answer: Answer) -> list[Row]:
    return [
        {
            "id": f"call_{secrets.token_hex(8)}",
            "type": "function",
            "function": {"name": call.name, "arguments": json.dumps(call.arguments)},
        }
        for call in answer.calls
    ]


def _logprobs(body: Body, answer: Answer) -> Row | None:
    tokens = [
        {"token": text, "logprob": logprob, "bytes": list(text.encode()), "top_logprobs": []}
        for text, logprob in answer.logprobs
    ]
    return {"content": tokens, "refusal": None} if body.logprobs else None


def _finish_reason(answer: Answer) -> str:
    return "tool_calls" if answer.calls else "length" if answer.truncated else "stop"


def _usage(answer: Answer) -> Row:
    usage = {"prompt_tokens": answer.prompt_tokens, "completion_tokens": answer.tokens}
    return usage | {"total_tokens": sum(usage.values())}
