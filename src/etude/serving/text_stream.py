"""The part of a growing reply that can be shown already."""

from collections.abc import Sequence

from etude.envs.agents.chat import Request
from etude.models import thoughts
from etude.rollout.detokenizer import Detokenizer
from etude.rollout.driver import Player

# How calls begin, where the tokenizer does not count that as a special token.
CALL_OPENINGS = ("<tool_call>", "<|tool_call", "[TOOL_CALLS]", "<function")


class TextStream:
    """Gives a reply's text as its tokens come. It holds back what may turn out to be a stop string or a tool call."""

    def __init__(self, request: Request, player: Player) -> None:
        self._prompter, self._detokenizer = player.prompter, Detokenizer(player.prompter)
        self._may_call = bool(player.tools) and request.body.tool_choice != "none"
        self._marks = (*request.stops, *CALL_OPENINGS * self._may_call)
        self._wants_json = request.body.wants_json
        self._shown = self._held = ""
        self._is_closed = False
        """Whether the rest must wait for the reply's end."""

    def advance(self, tokens: list[int]) -> str:
        """The text to show, now that the reply has these tokens."""
        start = self._detokenizer.done
        if self._is_closed or not (piece := self._detokenizer.piece(tokens)):
            return ""
        self._held += piece
        opening = "" if thoughts.after_thought(self._shown) else thoughts.after_thought(self._shown + self._held)
        if self._may_call and (opening.startswith("{") or self._has_special_token(tokens[start:])):
            self._is_closed = True  # Llama 3 writes a call as its whole reply, and others open one with a token.
        elif self._wants_json and not self._shown and self._held.strip():
            self._is_closed = not self._held.lstrip().startswith("{")  # A thought is left out of such an answer.
        if self._is_closed:
            return ""
        text = self._held[: _first_mark(self._held, self._marks)]
        if self._may_call or self._wants_json:  # The space around a call, or around JSON, is dropped.
            text = text.rstrip()
        self._held = self._held[len(text) :]
        text = text.lstrip() if self._wants_json and not self._shown else text
        self._shown += text
        return text

    def rest(self, content: str) -> str:
        """The part of the finished answer's content that has not been shown."""
        # The content beside a call lacks the thought, and the space that it began with.
        for shown in (self._shown, thoughts.after_thought(self._shown)):
            if (place := content.find(shown)) >= 0:
                return content[place + len(shown) :]
        return ""

    def _has_special_token(self, tokens: list[int]) -> bool:
        """Whether any of these tokens is special, other than those that mark a thought."""
        if not any(map(self._prompter.is_special, tokens)):
            return False
        text = thoughts.tagged(self._prompter.verbatim(tokens)).replace(thoughts.OPEN, "").replace(thoughts.CLOSE, "")
        return bool(self._prompter.defused(text) != text)


def _first_mark(text: str, marks: Sequence[str]) -> int:
    """Where the first of these marks begins, or may begin once the text has grown. Without one, the text's end."""
    starts = (
        place
        for place in range(len(text))
        if any(text.startswith(mark, place) or mark.startswith(text[place:]) for mark in marks)
    )
    return next(starts, len(text))
