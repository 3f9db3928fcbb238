"""The game of train.py, played by an agent's own code through the `openai` client."""

from typing import Any

import openai
from train import GUESSES, Game, main, settings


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
    task = {name: value for name, value in settings().items() if name != "environment"}
    task |= {"agent": play, "data": [{"seed": seed} for seed in range(10_000)]}
    task |= {"eval": [{"seed": 10**9 + seed} for seed in range(128)]}
    task |= {"curriculum": "uniform"}  # A seed gives a curriculum nothing to read.
    main(task, "runs/guess_the_number-agent", __doc__)
