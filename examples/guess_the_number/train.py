"""Teach SmolLM2-135M to play TextArena's Guess The Number. README.md describes the game."""

import argparse
import re
import sys
from typing import Any

import etude
from etude.envs.adapters.textarena import TextArena

LOWEST, HIGHEST, GUESSES = 1, 10, 4
# It shows the form of a move, on other numbers.
WORKED_GAME = [
    {"role": "system", "content": "Reply with one number in square brackets."},
    {"role": "user", "content": "Guess the number between 20 and 60."},
    {"role": "assistant", "content": "[40]"},
    {"role": "user", "content": "The target number is higher."},
    {"role": "assistant", "content": "[50]"},
    {"role": "user", "content": "The target number is lower."},
    {"role": "assistant", "content": "[45]"},
]


class Game(TextArena):
    """The game and its reward as they are, after a worked game, with two figures of how well it is played."""

    def __init__(self) -> None:
        # The game allows one guess more than its `max_turns`. In its raw form, a move needs its brackets.
        super().__init__("GuessTheNumber-v0-raw", min_number=LOWEST, max_number=HIGHEST, max_turns=GUESSES - 1)

    def reset(self, seed: int, options: dict | None = None) -> tuple[Any, dict]:
        rules, info = super().reset(seed)
        self.low, self.high = LOWEST, HIGHEST
        self.well_formed: list[bool] = []
        self.possible: list[bool] = []
        return [*WORKED_GAME, {"role": "user", "content": rules}], info

    def step(self, reply: str) -> tuple[str, float, bool, bool, dict]:
        hint, reward, terminated, truncated, info = super().step(reply)
        move = re.search(r"\[(\d+)\]", reply)
        self.well_formed.append(bool(move))
        if move:
            guess = int(move[1])
            if (self.low, self.high) != (LOWEST, HIGHEST):
                self.possible.append(self.low <= guess <= self.high)
            if "is higher" in hint:
                self.low = max(self.low, guess + 1)
            elif "is lower" in hint:
                self.high = min(self.high, guess - 1)
        shares = {"well_formed": self.well_formed, "follows_hints": self.possible}
        info |= {name: sum(moves) / len(moves) for name, moves in shares.items() if moves}
        return hint, reward, terminated, truncated, info


def settings() -> dict[str, Any]:
    return {
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "environment": {"use": Game, "turns": GUESSES},
        "eval.every": 0,
        "rollout": {"problems": 8, "group": 8, "max_tokens": 6},
        "optim": {"micro_batch_tokens": 2048},  # A whole step at once, so that the rules run once.
        "steps": 30,
    }


def main(task: dict[str, Any], out: str, description: str | None) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--seed", type=int, default=0, help="0 by default")
    parser.add_argument("--steps", type=int, help="30 by default")
    parser.add_argument("--out", default=out, help="the run's folder")
    options = parser.parse_args()
    steps = {} if options.steps is None else {"steps": options.steps}
    try:
        etude.train(**task | steps, seed=options.seed, out=options.out)
    except (OSError, etude.EtudeError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main(settings(), "runs/guess_the_number", __doc__)
