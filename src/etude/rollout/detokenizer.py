"""Turning a reply's tokens into text as they come."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from etude.models.prompts import Prompter

# A mark around a thought may begin with a special token and end up to so many later, as in `<|channel>thought\n`.
MARK_TOKENS = 10


class Detokenizer:
    """Gives a growing reply's text in pieces that later tokens will not change. It decodes only the latest tokens."""

    def __init__(self, prompter: "Prompter", mark_tokens: int = MARK_TOKENS) -> None:
        self._prompter, self._mark_tokens = prompter, mark_tokens
        self._start = 0
        self.done = 0
        """How many tokens' text has been given."""

    def piece(self, tokens: list[int], is_whole: bool = False) -> str:
        """The text that the reply's tokens add. It is empty while a character or a mark may be unfinished."""
        if not is_whole and any(map(self._prompter.is_special, tokens[-self._mark_tokens :])):
            return ""
        # With the piece before, since a tokenizer may drop its first token's space.
        before, after = self._prompter.transcribe([tokens[self._start : self.done], tokens[self._start :]])
        if not is_whole and (after.endswith("\ufffd") or len(after) <= len(before)):
            return ""
        self._start, self.done = self.done, len(tokens)
        return after[len(before) :]


def token_texts(tokens: list[int], prompter: "Prompter") -> list[str]:
    """The text that each token adds. A character of several tokens goes to the last of them."""
    detokenizer = Detokenizer(prompter, mark_tokens=1)
    return [detokenizer.piece(tokens[:end], end == len(tokens)) for end in range(1, len(tokens) + 1)]
