"""OpenAI's chat completions: what a request may hold, and its messages as chat templates take them."""

import json
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import groupby
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, ValidationError, model_validator

from etude.envs.agents.request_images import RequestImages
from etude.envs.tool_calls import Call
from etude.envs.tool_format import assistant_message, tool_message
from etude.types import Messages, Row

SCHEMA_INSTRUCTIONS = "Give your answer as JSON alone, following this schema: {}"
MAX_MESSAGES, MAX_CALLS_A_MESSAGE, MAX_IMAGES = 16_384, 256, 256


class Refusal(Exception):
    """An error that the client is sent, and raises. `param` is the request's field that is at fault."""

    def __init__(
        self, message: str, status: int = 400, code: str = "invalid_request", param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param


class Text(BaseModel):
    type: Literal["text"]
    text: str


class Url(BaseModel):
    url: str


class ImagePart(BaseModel):
    type: Literal["image_url"]
    image_url: Url | str

    @property
    def url(self) -> str:
        return self.image_url if isinstance(self.image_url, str) else self.image_url.url


class Called(BaseModel):
    name: str
    arguments: str = "{}"


class ToolCall(BaseModel):
    id: str = ""
    function: Called


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Annotated[Text | ImagePart, Field(discriminator="type")]] | None = None
    tool_calls: list[ToolCall] | None = Field(None, max_length=MAX_CALLS_A_MESSAGE)
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs a content")
        return self


class Function(BaseModel):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    returns: dict[str, Any] | None = Field(None, alias="return")
    """transformers' field, which its chat templates show."""


class Tool(BaseModel):
    type: Literal["function"]
    function: Function


class Format(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] | None = None


class Body(BaseModel):
    """A request's fields. An agent cannot set the sampling, since the learner must know each token's probability."""

    model: str = ""
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    tools: list[Tool] | None = None
    functions: None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    response_format: Format | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: str | list[str] | None = None
    n: Literal[1] | None = None
    continue_final_message: bool = False
    """vLLM's field, which has the reply go on from a last message of the assistant's."""
    chat_template_kwargs: dict[str, Any] | None = None
    """vLLM's field, as for Qwen3's `enable_thinking`."""
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None

    @property
    def wants_json(self) -> bool:
        return self.response_format is not None and self.response_format.type != "text"


@dataclass(frozen=True)
class Answer:
    """A reply as the client is given it."""

    content: str
    calls: Sequence[Call]
    truncated: bool
    prompt_tokens: int
    tokens: int
    logprobs: Sequence[tuple[str, float]] = ()
    """Each token's text and log-probability, if they were asked for."""


@dataclass(eq=False)
class Request:
    body: Body
    digest: int
    """A hash of the body, which a retry shares."""
    answer: Future[Answer] = field(default_factory=Future)

    @classmethod
    def parse(cls, raw: bytes, fields: type[Body] = Body) -> "Request":
        try:
            return cls(fields.model_validate_json(raw), hash(raw))
        except ValidationError as error:
            # Of a union's faults, the deepest is in the form that was meant.
            first = error.errors()[0]["loc"][:3]
            fault = max((fault for fault in error.errors() if fault["loc"][:3] == first), key=lambda f: len(f["loc"]))
            place = ".".join(map(str, first))
            field = f"{fault['loc'][-1]}: " if fault["type"] == "missing" and len(fault["loc"]) > 3 else ""
            raise Refusal(
                f"Bad {place or 'request'}: {field}{fault['msg']:.300}. Etude serves text, `image_url` parts, function "
                "`tools` and n=1.",
                param=place or None,
            ) from None

    def messages(self, images: RequestImages) -> Messages:
        """The messages as chat templates take them. Each image is a mark, which counts while `images` is held."""
        parts = (part for given in self.body.messages if isinstance(given.content, list) for part in given.content)
        if sum(isinstance(part, ImagePart) for part in parts) > MAX_IMAGES:
            raise Refusal(f"The request is over the limit of {MAX_IMAGES} images.", param="messages")
        marked = [_marked(given, images, f"messages.{number}") for number, given in enumerate(self.body.messages)]
        messages: Messages = []
        calls: list[ToolCall] = []
        for are_results, run in groupby(marked, lambda message: message.role == "tool"):
            if are_results:
                messages += _paired(calls, list(run))
                continue
            for given in run:
                if calls := given.tool_calls or []:
                    messages.append(assistant_message(_text(given), [_as_made(call.function) for call in calls]))
                else:
                    messages.append({"role": given.role.replace("developer", "system"), "content": _text(given)})
        return messages

    @property
    def tools(self) -> list[Row]:
        return [tool.model_dump(exclude_none=True, by_alias=True) for tool in self.body.tools or []]

    @property
    def instructions(self) -> str:
        """Text that shows the model the schema of `response_format`, since sampling is not held to it."""
        schema = self.body.response_format and (self.body.response_format.json_schema or {}).get("schema")
        return SCHEMA_INSTRUCTIONS.format(json.dumps(schema, ensure_ascii=False)) if schema else ""

    @property
    def stops(self) -> tuple[str, ...]:
        return tuple(filter(None, [self.body.stop] if isinstance(self.body.stop, str) else self.body.stop or []))

    @property
    def max_tokens(self) -> int | None:
        return self.body.max_completion_tokens or self.body.max_tokens


def _marked(message: Message, images: RequestImages, place: str) -> Message:
    """The message with its parts joined into one text."""
    if not isinstance(message.content, list):
        return message
    pieces = (part.text if isinstance(part, Text) else images.mark(part.url, place) for part in message.content)
    return message.model_copy(update={"content": "".join(pieces)})


def _text(message: Message) -> str:
    return str(message.content or "")


def _paired(calls: Sequence[ToolCall], results: list[Message]) -> Messages:
    """Results in the order of their calls, which is all that most chat templates go by. Strays come last."""
    paired = []
    for call in calls:
        if result := next((result for result in results if (result.tool_call_id or "") == call.id), None):
            results.remove(result)
            paired.append(tool_message(Call(call.function.name, {}), _text(result)))
    # Results that name no call stand for the calls in order.
    names = (call.function.name for call in calls if not paired)
    return paired + [tool_message(Call(next(names, "unknown"), {}), _text(result)) for result in results]


def _as_made(call: Called) -> Call:
    try:
        return Call(call.name, json.loads(call.arguments))
    except (ValueError, RecursionError):
        return Call(call.name, call.arguments)
