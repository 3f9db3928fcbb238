"""How tools are offered, called and answered in one model's conversation."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from etude.envs.tool_calls import MAX_CALLS, Call, json_call, read_calls
from etude.errors import EtudeError
from etude.models import thoughts
from etude.models.turns import results_turn, tool_instructions
from etude.types import MARK, Messages, Row

if TYPE_CHECKING:
    from etude.models.prompts import Prompter


class CallFormat:
    """The chat template's own format, if a call that it writes can be read back. Otherwise tags in plain turns."""

    def __init__(self, prompter: "Prompter", schemas: list[Row]) -> None:
        if not prompter.has_template:
            raise EtudeError("Tools need a tokenizer with a chat template, and data.chat=true.")
        self._prompter = prompter
        self._schemas = schemas
        self.native = self._round_trips()
        if self.native:
            prompter.offer(arguments={"tools": self._schemas})
        else:
            prompter.offer(instructions=tool_instructions(self._schemas))

    def _round_trips(self) -> bool:
        call, question = Call(self._schemas[0]["function"]["name"], {"x": MARK}), {"role": "user", "content": "?"}
        template = self._prompter.template
        try:
            prompt = template([question], tools=self._schemas)
            turns = [question, assistant_message("", [call]), tool_message(call, "ZresultZ")]
            whole = template(turns, tools=self._schemas)
        except Exception:  # A template may raise anything.
            return False
        reply = whole.rpartition("ZresultZ")[0]
        start = len(prompt) if reply.startswith(prompt) else 0
        ids = self._prompter.encode_text(reply[start:])
        end = self._prompter.end_of_marked_turn(ids)
        offered = prompt != template([question], tools=None)
        return offered and end is not None and call in self.read(self._prompter.encode_text(prompt), ids[: end + 1])[1]

    def read(self, prompt: list[int], reply: list[int]) -> tuple[str, list[Call]]:
        """What a reply says, and the calls that it makes. `reply` holds its stop token."""
        tokenizer = self._prompter.tokenizer
        if getattr(tokenizer, "response_template", None):
            try:
                message = tokenizer.parse_response(
                    reply, prefix=self._prompter.latest_turn(prompt), tools=self._schemas
                )
            except Exception:  # On a malformed call, which the tags below may still explain.
                message = {}
            if made := [call["function"] for call in message.get("tool_calls") or []][:MAX_CALLS]:
                return message.get("content") or "", [Call(str(f.get("name")), f.get("arguments") or {}) for f in made]
        text = thoughts.tagged(tokenizer.decode(reply[:-1])).rpartition(thoughts.CLOSE)[2]
        said, calls = read_calls(text, self._schemas)
        if calls:
            return said, calls
        # Llama 3 writes a call as its whole reply.
        bare = json_call(self._prompter.decode([reply[:-1]], self._prompter.latest_turn(prompt))[0])
        return ("", [bare]) if any(bare.name == schema["function"]["name"] for schema in self._schemas) else (text, [])

    def after(self, calls: Sequence[Call], results: Sequence[str], stop: int | None) -> list[int]:
        """The tokens between a reply's stop token and the start of the next reply."""
        texts = [self._prompter.defused(result) for result in results]
        turns: Messages = [{"role": "user", "content": "?"}]
        if self.native:
            turns += [assistant_message("", [Call(call.name, {"x": MARK}) for call in calls[:1]])]
            turns += map(tool_message, calls, texts)
        else:
            turns += [{"role": "assistant", "content": MARK}, results_turn(texts)]
        return self._prompter.after_mark(turns, stop)


def assistant_message(text: str, calls: Sequence[Call]) -> dict[str, Any]:
    made = [{"type": "function", "function": {"name": call.name, "arguments": call.arguments}} for call in calls]
    return {"role": "assistant", "content": text, "tool_calls": made}


def tool_message(call: Call, text: str) -> dict[str, Any]:
    return {"role": "tool", "name": shown_name(call.name), "content": text}


def shown_name(name: str) -> str:
    """A tool's name as a template may write it. The model chose it, so it must hold no marker."""
    return name if re.fullmatch(r"[\w./-]+", name) else "unknown"
