"""TextArena's games for one player."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import textarena

from etude.types import Row

_GLOBAL_GENERATOR = threading.Lock()


class TextArena:
    """`game` is an id, such as 'GuessTheNumber-v0'. The other arguments go to the game."""

    def __init__(self, game: str, **arguments: Any) -> None:
        # Without its wrappers a game tells only what is new, which suits a conversation.
        self._game = textarena.make(game if game.endswith("-raw") else f"{game}-raw", **arguments)
        self._randomness = random.Random(0).getstate()

    def reset(self, seed: int, options: Row | None = None) -> tuple[str, Row]:
        with self._drawing():
            self._game.reset(num_players=1, seed=seed)
            return self._news(), {}

    def step(self, reply: str) -> tuple[str, float, bool, bool, Row]:
        with self._drawing():
            done, _ = self._game.step(reply)
            if not done:
                return self._news(), 0.0, False, False, {"success": False}
            rewards, info = self._game.close()
        invalid = bool(info[0].get("invalid_move"))
        return "", rewards[0], True, False, {"success": rewards[0] >= 1 and not invalid, "invalid": invalid}

    def _news(self) -> str:
        return "\n".join(text for sender, text, _ in self._game.get_observation()[1] if sender == textarena.GAME_ID)

    @contextmanager
    def _drawing(self) -> Iterator[None]:
        """Its games draw from Python's global generator, so each is lent that with a state of its own."""
        with _GLOBAL_GENERATOR:
            usual = random.getstate()
            random.setstate(self._randomness)
            try:
                yield
            finally:
                self._randomness = random.getstate()
                random.setstate(usual)


Adapter = TextArena
