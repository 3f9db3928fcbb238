"""Problems to token ids, and token ids to text."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from etude.errors import EtudeError, brief
from etude.images import images_in
from etude.images.tokens import token_ids
from etude.models import thoughts, turns
from etude.models.packing import shared_length
from etude.models.parts import in_parts, needs_parts, write_with_images, writes_images
from etude.models.processor import ImageProcessor
from etude.types import MARK, Messages, Problem, Rollout, Row

# The most that a tokenizer adds around a text.
ADDED_TOKENS = 4
# A tokenizer takes hundreds of bytes for each character, so a long text is counted in pieces. A cut adds a few tokens.
PIECE_CHARS, TOKENS_A_CUT = 1 << 15, 16
# Gemma 4 and GLM end a tool call with the token that opens its result, and gpt-oss with a token of its own.
RESULT_OPENINGS = ("<|tool_response>", "<|observation|>")
CALL_ENDS = ("<|call|>", *RESULT_OPENINGS)
# Stands for the message after a reply, as `MARK` does for the reply.
NEXT_MARK = "ZnextZ"
# Enough of a prompt's last tokens to hold the opening of a thought.
OPENING_TOKENS = 24


class Prompter:
    def __init__(
        self,
        tokenizer: Any,
        system: str | None = None,
        chat: bool = True,
        chat_args: dict[str, Any] | None = None,
        ignored: Collection[str] = (),
        processor: ImageProcessor | None = None,
        name: str = "",
    ) -> None:
        """A row's `system`, `tools` and `chat_template_kwargs` shape its prompt, unless they are `ignored`.

        A model that sees has a `processor`, and `name` is for the error if one that does not is shown an image.
        """
        self._processor, self._name = processor, name
        if processor and not writes_images(tokenizer) and (template := processor.chat_template()):
            tokenizer.chat_template = template
        self._ignored = ignored
        self.tokenizer = tokenizer
        self._system = system
        self._chat = chat
        self._chat_args = chat_args or {}
        self._instructions = ""

    @property
    def has_template(self) -> bool:
        return bool(self.tokenizer.chat_template) and self._chat

    @property
    def sees(self) -> bool:
        return self._processor is not None

    @property
    def processor_args(self) -> dict[str, Any]:
        return self._processor.args if self._processor else {}

    def processor(self, place: str = "the conversation") -> ImageProcessor:
        """The image processor, for an image in this `place`."""
        if self._processor is None:
            raise EtudeError(
                f"There is an image in {place}, and '{self._name}' cannot see. Name an image-text model, such as "
                "HuggingFaceTB/SmolVLM-256M-Instruct, with vision=true. data.ignore=COLUMN hides a column's images."
            )
        return self._processor

    def offer(self, arguments: dict[str, Any] | None = None, instructions: str = "") -> None:
        """Add to every prompt: arguments for the template, or instructions at the end of the system message."""
        self._chat_args = self._chat_args | (arguments or {})
        self._instructions = instructions

    def template(self, messages: Messages, /, **arguments: Any) -> str:
        """What the chat template writes, with each image's mark in its place."""
        arguments = {"add_generation_prompt": True} | self._chat_args | arguments
        write = partial(self.tokenizer.apply_chat_template, tokenize=False, **arguments)
        if images_in(messages):
            return write_with_images(write, messages, self.processor(), self._needs_parts)
        return str(write(in_parts(messages) if self._needs_parts else messages))

    @cached_property
    def _needs_parts(self) -> bool:
        return self.sees and needs_parts(self.tokenizer)

    def defused(self, prompt: Any) -> Any:
        """Text or messages in which no special token is spelled out, so that none can end a turn or forge one."""
        if not isinstance(prompt, str):
            return [message | {"content": self.defused(message["content"])} for message in prompt]
        text = prompt.encode(errors="replace").decode()
        return self._spelled.sub(lambda token: f"{token[0][0]} {token[0][1:]}", text)

    @cached_property
    def _special(self) -> dict[int, str]:
        return {index: token.content for index, token in self.tokenizer.added_tokens_decoder.items() if token.special}

    @cached_property
    def _spelled(self) -> re.Pattern[str]:
        return re.compile("|".join(re.escape(text) for text in self._special.values() if len(text) > 1) or "(?!)")

    @cached_property
    def turn_ends(self) -> set[int]:
        call_ends = [token for token, text in self._special.items() if text in CALL_ENDS]
        return {token for token in (self._turn_end, self.tokenizer.eos_token_id, *call_ends) if token is not None}

    def _templated(self, problem: Problem) -> bool:
        return bool(self.tokenizer.chat_template) and (self._chat or not isinstance(problem.prompt, str))

    def render(self, problem: Problem, is_whole: bool = False) -> str:
        """The text that the model sees. Without a template, messages are joined by blank lines.

        If the conversation `is_whole`, its last turn is closed and no other is opened.
        """
        if problem.images:
            self.processor(problem.place)
        messages = turns.developer_as_system(problem.messages)
        system = given if isinstance(given := self._column(problem, "system"), str) and given else self._system
        if system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": system}, *messages]
        tools, continues = self._tools_of(problem), messages[-1]["role"] == "assistant"
        try:
            is_templated, messages = self._templated(problem), turns.with_parsed_arguments(messages)
            if tools and not (is_templated and self._writes_tools):
                messages, tools = turns.with_instructions(messages, turns.tool_instructions(tools)), []
            if self._instructions:
                messages = turns.with_instructions(messages, self._instructions)
            if any(message.get("tool_calls") for message in messages) and not (is_templated and self._writes_calls):
                messages = turns.in_plain_turns(messages)
            if not is_templated:
                return "\n\n".join(message["content"] for message in messages)
            if messages[0]["role"] == "system" and not self._writes_system:
                messages = turns.system_in_first_turn(messages)
            row_args = self._column(problem, "chat_template_kwargs") or {}
            arguments: Row = {
                "add_generation_prompt": not continues,
                "continue_final_message": continues and not is_whole,
            }
            arguments |= {"tools": tools} if tools else {}
            arguments |= self._chat_args | {key: value for key, value in row_args.items() if value is not None}
            return self.template(messages, **arguments)
        except EtudeError as error:
            raise EtudeError(f"{problem.place}: {error}") from error
        except Exception as error:  # A template may raise anything.
            raise EtudeError(f"The chat template refuses {problem.place} ({brief(error)})") from error

    def _column(self, problem: Problem, name: str) -> Any:
        return None if name in self._ignored else problem.row.get(name)

    def _tools_of(self, problem: Problem) -> list[Row]:
        """Those of its `tools` column, unless the run offers its own, or the prompt already describes them."""
        is_finished = isinstance(problem.prompt, str) and not self._chat
        if is_finished or self._instructions or "tools" in self._chat_args:
            return []
        tools = turns.schemas_in(self._column(problem, "tools"))
        descriptions = [str(tool["function"].get("description") or MARK) for tool in tools]
        return [] if all(text in problem.text for text in descriptions) else tools

    @cached_property
    def _writes_system(self) -> bool:
        return MARK in self._tried([{"role": "system", "content": MARK}, {"role": "user", "content": "?"}])

    @cached_property
    def _writes_tools(self) -> bool:
        function = {"name": MARK, "description": "?", "parameters": {"type": "object", "properties": {}}}
        return MARK in self._tried([{"role": "user", "content": "?"}], tools=turns.schemas_in([function]))

    @cached_property
    def _writes_calls(self) -> bool:
        call = {"type": "function", "id": "a" * 9, "function": {"name": "f", "arguments": {"x": MARK}}}
        called = {"role": "assistant", "content": "", "tool_calls": [call]}
        result = {"role": "tool", "name": "f", "tool_call_id": call["id"], "content": MARK}
        return self._tried([{"role": "user", "content": "?"}, called, result]).count(MARK) > 1

    def _tried(self, messages: Messages, **arguments: Any) -> str:
        """What the template writes, or nothing if it refuses."""
        try:
            return self.template(messages, **arguments)
        except Exception:  # A template may raise anything.
            return ""

    def encode(self, problem: Problem) -> list[int]:
        text = self.render(problem)
        start = self.tokenizer.bos_token
        # A template writes its own start token, if the model wants one.
        adds = not self._templated(problem) and not (start and text.startswith(start))
        try:
            ids = self.encode_text(text, adds)
        except EtudeError as error:
            raise EtudeError(f"{problem.place}: {error}") from error
        except Exception as error:
            raise EtudeError(f"The tokenizer cannot read {problem.place} ({brief(error)})") from error
        if (
            adds
            and len(ids) > 1
            and ids[-1] == self.tokenizer.eos_token_id
            and not text.endswith(self.tokenizer.eos_token)
        ):
            ids.pop()  # Some tokenizers close every text, but a prompt is to be continued.
        if not ids:
            raise EtudeError(f"The prompt of {problem.place} has no tokens.")
        return ids

    def encode_text(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """A text's token ids, with an image's tokens for each of its marks."""
        encode = partial(self.tokenizer.encode, add_special_tokens=add_special_tokens, verbose=False)
        if images := images_in(text):
            return self.processor().keyed(encode(self.processor().expanded(text)), images)
        return list(encode(text))

    def encode_reply(self, problem: Problem, text: str) -> list[int]:
        """A reply with the token that ends it: the template's end of turn, or else the tokenizer's end of text."""
        end = self._turn_end if self._templated(problem) else None
        end = self.tokenizer.eos_token_id if end is None else end
        return self.encode_text(text) + ([] if end is None else [end])

    def encode_turn(self, problem: Problem, message: Row) -> tuple[list[int], list[int]]:
        """The tokens of a prompt, and of the assistant's next message as the template writes it, tool calls and all."""

        def followed_by(reply: Row) -> str:
            return self.render(replace(problem, prompt=[*problem.messages, reply]), is_whole=True)

        prompt, last = self.encode(problem), problem.messages[-1]
        if not self._templated(problem) or last["role"] == "assistant":
            [plain] = turns.in_plain_turns(turns.with_parsed_arguments([message]))
            return prompt, self.encode_reply(problem, plain["content"])
        tokens = self.encode_text(followed_by(message))
        start = shared_length(prompt, tokens)
        rewrites = last["content"].strip() in self.verbatim(prompt[start:])
        if self.leaves_thought_open(prompt, "") and not rewrites:
            prompt = prompt[:start]  # The template opens a thought when it asks for a reply, and this may have none.
        elif start < len(prompt):
            # The reply is learned after the prompt that sampling uses. Gemma 4's ends with an empty thought that a past
            # turn lacks, and Mistral's older ones move the system prompt to the last user's turn.
            start = shared_length(tokens, self.encode_text(followed_by({"role": "assistant", "content": MARK})))
        end = next((place for place in range(start, len(tokens)) if tokens[place] in self.turn_ends), None)
        return prompt, tokens[start:] + self.encode_reply(problem, "") if end is None else tokens[start : end + 1]

    @cached_property
    def _turn_end(self) -> int | None:
        """The token that closes a reply. A template that has none, as GLM's, ends it by opening the user's turn."""
        closing = self._special_after_reply()
        return self._special_after_reply({"role": "user", "content": NEXT_MARK}) if closing is None else closing

    @cached_property
    def _openings(self) -> set[int | None]:
        """The turn ends that belong to the next turn, which needs them however the reply ended."""
        of_results = {token for token, text in self._special.items() if text in RESULT_OPENINGS}
        return of_results | ({self._turn_end} - {self._special_after_reply()})

    def _special_after_reply(self, *following: Row) -> int | None:
        exchange = [{"role": "user", "content": "?"}, {"role": "assistant", "content": MARK}, *following]
        after = self._tried(exchange, add_generation_prompt=False).partition(MARK)[2].partition(NEXT_MARK)[0]
        return next((token for token in self.encode_text(after) if token in self._special), None)

    def is_special(self, token: int) -> bool:
        return token in self._special

    def latest_turn(self, prompt: list[int]) -> list[int]:
        """The prompt's token ids from the last end of a turn on."""
        ends = (place for place in reversed(range(len(prompt))) if prompt[place] in self.turn_ends)
        return token_ids(prompt[next(ends, 0) :])

    def between_replies(self, messages: Messages, stop: int | None) -> list[int]:
        """The tokens that show these messages after a reply, and open the next. `stop` is the reply's stop token."""
        if not self.has_template:
            return self.encode_text("".join(f"\n\n{message['content']}" for message in messages) + "\n\n")
        marked = [{"role": "user", "content": "?"}, {"role": "assistant", "content": MARK}, *messages]
        try:
            return self.after_mark(marked, stop)
        except EtudeError:
            raise
        except Exception as error:  # A template may raise anything.
            raise EtudeError(f"The chat template refuses the observation {messages!r:.80} ({brief(error)})") from error

    def after_mark(self, messages: Messages, stop: int | None) -> list[int]:
        """The tokens after the second turn, which holds `MARK`, less what its stop token has already written."""
        after = self.template(messages).partition(MARK)[2]
        ids = self.encode_text(MARK + after)[(start := len(self.encode_text(MARK))) :]
        blanked = [*messages[:2], *(message | {"content": NEXT_MARK} for message in messages[2:])]
        between = self.template(blanked).partition(MARK)[2].partition(NEXT_MARK)[0]
        marks = ids[: len(self.encode_text(MARK + between)) - start]  # Those before the next message's text.
        end = next((place for place, token in enumerate(marks) if token in self.turn_ends), None)
        # gpt-oss ends a reply with <|return|>, which its template writes as <|end|> in earlier turns.
        end = 0 if after.startswith("<|end|><|start|>") else end
        if stop in marks[end:]:
            return ids[marks.index(stop, end or 0) + 1 :]
        # Any other stop token stands in for the one that closes a turn, but not for one that opens the next.
        return ids if end is None else ids[end + (stop is not None and ids[end] not in self._openings) :]

    def end_of_marked_turn(self, ids: list[int]) -> int | None:
        """The place of the first token after `MARK` that may end a reply."""
        stops = (place for place, token in enumerate(ids) if token in self.turn_ends)
        return next((place for place in stops if MARK in self.verbatim(ids[:place])), None)

    def transcribe(self, replies: Sequence[list[int]]) -> list[str]:
        """All that each one wrote, without special tokens, except that those around a thought become `<think>` tags."""
        return list(map(self._decoded, replies))

    def verbatim(self, tokens: list[int]) -> str:
        """The tokens' text, special ones included."""
        return str(self.tokenizer.decode(token_ids(tokens), clean_up_tokenization_spaces=False))

    def _decoded(self, reply: list[int]) -> str:
        is_plain = self._thought_marks.isdisjoint(reply)
        text: str = self.tokenizer.decode(reply, skip_special_tokens=is_plain, clean_up_tokenization_spaces=False)
        if is_plain:
            return text
        kept = (thoughts.OPEN, thoughts.CLOSE)
        return self._spelled.sub(lambda token: token[0] * (token[0] in kept), thoughts.tagged(text))

    def decode(self, replies: Sequence[list[int]], prefix: Sequence[int] = ()) -> list[str]:
        """Each one's `content` as a message, which leaves out its thought if the tokenizer has a response template."""
        messages = [self._message(reply, prefix) for reply in replies]
        return [m["content"] if m else self._decoded(reply) for m, reply in zip(messages, replies, strict=True)]

    def parsed(self, rollout: Rollout) -> Row | None:
        """The last reply as a message with its thought set apart, if the tokenizer's response template can read it."""
        if not self._parses:
            return None
        start = max(rollout.inserted, default=0)
        return self._message(rollout.tokens[start:], rollout.inserted.get(start) or self.latest_turn(rollout.prompt))

    @property
    def _parses(self) -> bool:
        return bool(getattr(self.tokenizer, "response_template", None))

    def _message(self, reply: list[int], prefix: Sequence[int]) -> Row | None:
        """`prefix` is the end of the prompt, which may have opened a thought."""
        if not self._parses:
            return None
        try:
            message: Row = self.tokenizer.parse_response(
                reply, prefix=token_ids(prefix), tools=self._chat_args.get("tools")
            )
            return message | {"content": (message.get("content") or "").removesuffix(self.tokenizer.eos_token or "")}
        except Exception:  # On a malformed reply, the parser may raise anything.
            return None

    @cached_property
    def _thought_marks(self) -> set[int]:
        added = self.tokenizer.added_tokens_decoder
        return {index for index, token in added.items() if token.content in thoughts.TOKENS}

    def leaves_thought_open(self, prompt: list[int], reply: str) -> bool:
        return thoughts.is_left_open(self.tokenizer.decode(token_ids(prompt[-OPENING_TOKENS:])), reply)

    def far_over(self, text: str, limit: int) -> bool:
        """Whether the start of a long text has over `limit` tokens by itself."""
        count = 0
        for end in range(PIECE_CHARS, len(text), PIECE_CHARS):
            count += len(self.encode_text(text[end - PIECE_CHARS : end])) - TOKENS_A_CUT
            if count > limit:
                return True
        return False

    def overlong(self, problem: Problem, limit: int) -> str | None:
        """The prompt's length as a phrase for a message, if it has over `limit` tokens."""
        text = self.render(problem)
        try:
            size = len(text.encode())
        except UnicodeEncodeError:
            raise EtudeError(
                f"The prompt of {problem.place} holds half of a surrogate pair, which is not text."
            ) from None
        try:
            size += sum(self.processor().most_tokens(image) for image in images_in(text))
        except EtudeError as error:
            raise EtudeError(f"{problem.place}: {error}") from error
        # No token is shorter than a byte, so most prompts need no tokenising.
        if size + ADDED_TOKENS <= limit:
            return None
        if self.far_over(text, limit):
            return f"{len(text):,} characters"
        length = len(self.encode(problem))
        return f"{length} tokens" if length > limit else None
