"""The game of train.py, played by an agent's own code through the `openai` client."""

import argparse
import sys
from typing import Any

import openai
from train import GUESSES, Game, settings

import etude


def play(problem: Any, base_url: str, api_key: str) -> dict[str, float]:
    """Given another server's address and key, the same function plays with that server's model."""
    game = Game()
    messages, _ = game.reset(problem.row["seed"])
    with openai.OpenAI(base_url=base_url, api_key=api_key) as client:
        for _ in range(GUESSES):
            reply = client.chat.completions.create(model="policy", messages=messages).choices[0].message.content or ""
            hint, reward, is_over, _, info = game.step(reply)
            if is_over:
                break
            messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": hint}]
    return {"reward": reward, "success": False} | info


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="0 by default")
    parser.add_argument("--steps", type=int, help="30 by default")
    parser.add_argument("--out", default="runs/guess_the_number-agent", help="the run's folder")
    options = parser.parse_args()
    task = {name: value for name, value in settings().items() if name != "environment"}
    task |= {"agent": play, "data": [{"seed": seed} for seed in range(10_000)]}
    task |= {"eval": [{"seed": 10**9 + seed} for seed in range(128)]}
    task |= {"curriculum": "uniform"}  # A seed gives a curriculum nothing to read.
    steps = {} if options.steps is None else {"steps": options.steps}
    try:
        etude.train(**task | steps, seed=options.seed, out=options.out)
    except (OSError, etude.EtudeError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
