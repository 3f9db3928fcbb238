"""A sampled reply as OpenAI's API gives it: a chat completion, or a stream of chunks."""

import json
import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass

from etude.envs.agents.chat import Answer, Body, Refusal
from etude.types import Row


@dataclass(frozen=True)
class Response:
    text: str
    status: int = 200
    media_type: str = "application/json"


def refused(refusal: Refusal) -> Response:
    error = {"message": str(refusal), "type": "invalid_request_error", "param": None, "code": refusal.code}
    return Response(json.dumps({"error": error}), refusal.status)


def answered(body: Body, answer: Answer) -> Response:
    whole = _completion(body, answer)
    if body.stream:
        return Response("".join(_events(body, whole)), media_type="text/event-stream")
    return Response(json.dumps(whole))


def _completion(body: Body, answer: Answer) -> Row:
    calls = [
        {
            "id": f"call_{secrets.token_hex(8)}",
            "type": "function",
            "function": {"name": call.name, "arguments": json.dumps(call.arguments)},
        }
        for call in answer.calls
    ]
    message = {"role": "assistant", "content": answer.content or (None if calls else "")}
    logprobs = [
        {"token": text, "logprob": logprob, "bytes": list(text.encode()), "top_logprobs": []}
        for text, logprob in answer.logprobs
    ]
    choice = {
        "index": 0,
        "message": message | ({"tool_calls": calls} if calls else {}),
        "logprobs": {"content": logprobs, "refusal": None} if body.logprobs else None,
        "finish_reason": "tool_calls" if calls else "length" if answer.truncated else "stop",
    }
    usage = {"prompt_tokens": answer.prompt_tokens, "completion_tokens": answer.tokens}
    return {
        "id": f"chatcmpl-{secrets.token_hex(8)}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": body.model,
        "choices": [choice],
        "usage": usage | {"total_tokens": sum(usage.values())},
    }


def _events(body: Body, whole: Row) -> Iterator[str]:
    """A reply is sampled in a batch, so its stream comes all at once."""
    [choice] = whole["choices"]
    said = {key: value for key, value in choice["message"].items() if key != "role"}
    if "tool_calls" in said:
        said["tool_calls"] = [{"index": index} | call for index, call in enumerate(said["tool_calls"])]
    parts: list[Row] = [
        {"delta": {"role": "assistant"}},
        {"delta": said, "logprobs": choice["logprobs"]},
        {"delta": {}, "finish_reason": choice["finish_reason"]},
    ]
    chunks: list[Row] = [{"choices": [{"index": 0, "finish_reason": None} | part], "usage": None} for part in parts]
    if (body.stream_options or {}).get("include_usage"):
        chunks.append({"choices": []})
    for chunk in chunks:
        yield f"data: {json.dumps(whole | {'object': 'chat.completion.chunk'} | chunk)}\n\n"
    yield "data: [DONE]\n\n"
