"""A step of one game through `agent=`, against the same game through `environment=`.

The targets are at most 3 times on the tiny model, and 1.2 times on SmolLM2.

python benchmarks/agent_speed.py
python benchmarks/agent_speed.py --model HuggingFaceTB/SmolLM2-135M-Instruct --steps 3 --rounds 1
"""

import argparse
import random
import statistics
import tempfile
import time
from itertools import pairwise

import openai

import etude

TURNS = 4
RULES = "Guess my digit. + means higher, and - lower."


class Guess:
    def reset(self, seed=None, options=None):
        self.secret = random.Random(seed).randrange(10)
        return RULES, {}

    def step(self, reply):
        guess = next((int(c) for c in reply if c in "0123456789"), -1)
        won = guess == self.secret
        return "+" if guess < self.secret else "-", float(won), won, False, {}


def sync_agent(problem, base_url, api_key):
    client, game = openai.OpenAI(base_url=base_url, api_key=api_key), Guess()
    messages = [{"role": "user", "content": game.reset(problem.row["seed"])[0]}]
    for _ in range(TURNS):
        reply = client.chat.completions.create(model="policy", messages=messages).choices[0].message.content
        hint, reward, won, *_ = game.step(reply)
        if won:
            break
        messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": hint}]
    return reward


async def async_agent(problem, base_url, api_key):
    client, game = openai.AsyncOpenAI(base_url=base_url, api_key=api_key), Guess()
    messages = [{"role": "user", "content": game.reset(problem.row["seed"])[0]}]
    for _ in range(TURNS):
        reply = (await client.chat.completions.create(model="policy", messages=messages)).choices[0].message.content
        hint, reward, won, *_ = game.step(reply)
        if won:
            break
        messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": hint}]
    return reward


SIDES = {
    "environment": {"environment": {"use": Guess, "turns": TURNS}},
    "sync agent": {"agent": sync_agent},
    "async agent": {"agent": async_agent},
}


def timed_steps(side: dict, options: argparse.Namespace, seed: int) -> list[tuple[float, ...]]:
    """The processor seconds, seconds and tokens of each step but the first, which warms up."""
    marks = []

    class Clock(etude.Callback):
        def on_step(self, metrics):
            marks.append((time.process_time(), time.perf_counter(), metrics["tokens"]))

    with tempfile.TemporaryDirectory() as out:
        etude.train(
            model=options.model,
            data=[{"seed": seed} for seed in range(1000)],
            curriculum="uniform",
            rollout={"problems": options.problems, "group": 8, "max_tokens": options.max_tokens},
            callbacks=[Clock],
            steps=options.steps,
            seed=seed,
            out=out,
            **side,
        )
    return [tuple(end - start for start, end in zip(*pair, strict=True)) for pair in pairwise(marks)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="tiny")
    parser.add_argument("--steps", type=int, default=9)
    parser.add_argument("--rounds", type=int, default=3, help="how many times the sides take turns")
    parser.add_argument("--problems", type=int, default=8)
    parser.add_argument("--max-tokens", type=int, default=8)
    options = parser.parse_args()
    steps = {name: [] for name in SIDES}
    for seed in range(options.rounds):
        for name, side in SIDES.items():
            steps[name] += timed_steps(side, options, seed)
    means = {name: list(map(statistics.fmean, zip(*rows, strict=True))) for name, rows in steps.items()}
    base_cpu, base_seconds, _ = means["environment"]
    for name, (cpu, seconds, tokens) in means.items():
        print(
            f"{name:12} {tokens:5.0f} tokens a step, {cpu:.3f} s of processor time ({cpu / base_cpu:.2f}×), "
            f"{seconds:.3f} s by the clock ({seconds / base_seconds:.2f}×)"
        )


if __name__ == "__main__":
    main()
