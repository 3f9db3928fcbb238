"""TextArena's games for one player."""

from typing import Any

import textarena

from etude.envs.adapters.generators import OwnGenerators
from etude.models.thoughts import after_thought
from etude.types import Row

# Most games pay 1 for a win. These pay points instead, and Set has no win.
WINNING_POINTS = {"Klondike": 52, "Set": None}


class TextArena:
    """`game` is an id, such as 'GuessTheNumber-v0'. The other arguments, but for `turns`, go to the game."""

    def __init__(self, game: str, turns: int | None = None, **arguments: Any) -> None:
        self._turns, self._replies = turns, 0
        self._winning = WINNING_POINTS.get(game.partition("-")[0], 1)
        with OwnGenerators(0).in_force():
            self._game = textarena.make(game, **arguments)

    def reset(self, seed: int, options: Row | None = None) -> tuple[str, Row]:
        self._generators, self._replies = OwnGenerators(seed), 0
        with self._generators.in_force():
            self._game.reset(num_players=1, seed=seed)
            # FifteenPuzzle reports a win by a method that a game for one player lacks.
            self._game.state.set_winners = lambda player_ids, reason: self._game.state.set_outcome(1, reason)
            return self._news(), {}

    def step(self, reply: str) -> tuple[str, float, bool, bool, Row]:
        self._replies += 1
        with self._generators.in_force():
            done, _ = self._game.step(after_thought(reply))
            if done:
                reward, invalid = self._outcome()
                return "", reward, True, False, self._verdict(0 if invalid else reward) | {"invalid": invalid}
            if self._replies == self._turns:
                return "", self._progress(), False, True, self._verdict(0) | {"invalid": False}
            return self._news(), 0.0, False, False, self._verdict(0)

    def _verdict(self, reward: float) -> Row:
        return {} if self._winning is None else {"success": reward >= self._winning}

    def _outcome(self) -> tuple[float, bool]:
        """The reward, and whether an invalid move ended the game."""
        rewards, info = self._game.close()
        # Four games give an invalid move's reward and its reason the wrong way round.
        reward = info[0]["reason"].rpartition(" ")[2] if isinstance(rewards[0], str) else rewards[0]
        return float(reward), bool(info[0].get("invalid_move"))

    def _progress(self) -> float:
        """What giving up would pay. With less for a game that is cut off, the model would learn to give up."""
        self._game.state.error_allowance = 0
        done, _ = self._game.step("")
        return max(0.0, self._outcome()[0]) if done else 0.0

    def _news(self) -> str:
        """What has happened since the last move. The game's wrappers would repeat the whole conversation."""
        return "\n".join(
            text
            for sender, text, kind in self._game.state.get_current_player_observation()
            if textarena.ObservationType.PLAYER_ACTION not in (sender, kind)  # Two games mix up their arguments.
            or sender == textarena.GAME_ID
        )


Adapter = TextArena
