"""Finding stop strings in a reply without decoding it after every token."""

from collections.abc import Callable, Sequence
from functools import lru_cache

Decode = Callable[[list[int]], str]


class StopTexts:
    """Finds stop strings. Only a token that holds one's last character can complete it, so others are not decoded."""

    def __init__(self, texts: Sequence[str], decode: Decode) -> None:
        self._texts, self._decode = texts, decode
        # A token may hold part of a character, which decodes as the replacement character.
        self._endings = {"\ufffd", *(text[-1:] for text in texts)}
        # A token holds at least a byte. One more is read, since a tokenizer may drop its first token's space.
        self._tail = 1 + max(len(text.encode()) for text in texts)
        self._seen: set[int] = set()
        self._closers: set[int] = set()

    def may_end_in(self, tokens: Sequence[int]) -> bool:
        for token in set(tokens) - self._seen:
            self._seen.add(token)
            if not self._endings.isdisjoint(self._decode([token, token])):
                self._closers.add(token)
        return not self._closers.isdisjoint(tokens)

    def ends(self, reply: list[int]) -> bool:
        """Whether the reply's last token completes a stop string."""
        return self.may_end_in(reply[-1:]) and any(map(self._decode(reply[-self._tail :]).__contains__, self._texts))


@lru_cache(maxsize=16)
def stop_texts_of(texts: tuple[str, ...], decode: Decode) -> StopTexts:
    """One finder for each set of stop strings, so that rollouts share what it has learned of the tokens."""
    return StopTexts(texts, decode)
