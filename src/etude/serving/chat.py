"""A model to talk to from Python, in the caller's own thread."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from etude.envs.agents.chat import Answer, Refusal, Request
from etude.envs.toolbox import Toolbox
from etude.errors import EtudeError, explained, suggestion
from etude.images import ImageLoader
from etude.serving.model import ServedModel
from etude.serving.requests import SampledBody
from etude.types import Messages, Row

OnText = Callable[[str], object]


@dataclass(frozen=True)
class Tools:
    """The tools that a run was trained with, and the most rounds of calls that it allowed."""

    toolbox: Toolbox
    rounds: int


@dataclass(frozen=True)
class Turn:
    """What a model did in answer to a conversation."""

    messages: Messages
    """Any calls and their results, and then its reply."""
    truncated: bool

    @property
    def text(self) -> str:
        return str(self.messages[-1]["content"])


class Chat:
    """A trained model. Call it with a text or a list of messages, and it returns its reply. It keeps no history.

    `chat.base("...")` is the reply of the model that the run began with, which loads when it is first asked for.
    """

    def __init__(
        self, model: ServedModel, load_base: Callable[[], ServedModel] | None = None, tools: Tools | None = None
    ) -> None:
        self._model, self._load_base, self._tools = model, load_base, tools
        self._images = ImageLoader(Path(), model.defaults.fetches_images)
        if tools:
            tools.toolbox.model_sees = all(player.prompter.sees for player in model.players.values())

    def __call__(self, prompt: str | Messages, images: Any = (), on_text: OnText | None = None, **options: Any) -> str:
        """The model's reply. By default it is sampled as in the run's evaluation.

        `images` are paths, bytes, data URLs or PIL images to show before the last message's text. `on_text` is called
        with each piece of the reply as it comes. The options are fields of OpenAI's chat API, such as `temperature`,
        `max_tokens`, `stop` and `seed`, and `model` for a role that has its own policy.
        """
        return self.turn(self.as_messages(prompt, images), on_text, **options).text

    @property
    def roles(self) -> list[str]:
        """The values of the option `model`. There is only one, which need not be given, unless roles have their own."""
        return list(self._model.players)

    @cached_property
    def base(self) -> "Chat":
        """The model that the run began with, under the same prompt."""
        return Chat(self._load_base(), None, self._tools) if self._load_base else self

    def as_messages(self, prompt: str | Messages, images: Any = ()) -> Messages:
        """The prompt as messages whose texts hold their images."""
        given = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if not (isinstance(given, Sequence) and given and all(isinstance(message, Mapping) for message in given)):
            raise EtudeError(f"A prompt is a text, or a list of messages with a role and content, not {prompt!r:.60}.")
        messages = [dict(message) for message in given]
        for number, message in enumerate(messages, 1):
            content = message.get("content") or ""
            if number == len(messages):
                added = [{"type": "image", "image": image} for image in _listed(images)]
                content = [*added, *_listed(content)] if added else content
            message["content"] = self._images.text(content, f"Message {number}")
        return messages

    def turn(self, messages: Messages, on_text: OnText | None = None, **options: Any) -> Turn:
        """Answer messages that `as_messages` gave. The model's calls to the run's tools are made."""
        if unknown := sorted(options.keys() - SampledBody.model_fields.keys()):
            raise EtudeError(f"A reply has no option '{unknown[0]}'.{suggestion(unknown[0], SampledBody.model_fields)}")
        if "tools" in options:
            raise EtudeError("A chat offers the run's tools. To offer others, open it with tools=[...].")
        tools, added = self._tools, list[Row]()
        options |= {"tools": tools.toolbox.schemas()} if tools else {}
        for rounds_left in range(tools.rounds if tools else 0, -1, -1):
            answer = self._answer(options | {"messages": [*messages, *added]}, on_text)
            if not (tools and answer.calls and rounds_left):
                break
            added += _exchange(answer, tools.toolbox)
        return Turn([*added, {"role": "assistant", "content": answer.content}], answer.truncated)

    def _answer(self, fields: Row, on_text: OnText | None) -> Answer:
        try:
            generation = self._model.begin(Request.parse(json.dumps(fields, default=repr).encode(), SampledBody))
        except Refusal as refusal:
            raise EtudeError(str(refusal)) from None
        if on_text:
            generation.stream_to(on_text)
        with explained():
            generation.player.engine.generate([generation], generation.sampling)
        return generation.request.answer.result()

    def close(self) -> None:
        """Stop any MCP servers that the run's tools started."""
        if self._tools:
            self._tools.toolbox.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def _exchange(answer: Answer, toolbox: Toolbox) -> Messages:
    """Make the answer's calls. Returns them and their results, as messages of OpenAI's API."""
    results = toolbox.results(toolbox.start(answer.calls))
    if fatal := [result.text for result in results if result.is_fatal]:
        raise EtudeError(fatal[0])
    calls = [{"function": {"name": call.name, "arguments": json.dumps(call.arguments)}} for call in answer.calls]
    said = {"role": "assistant", "content": answer.content, "tool_calls": calls}
    return [said, *({"role": "tool", "content": result.text} for result in results)]
