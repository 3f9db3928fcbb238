"""What agents and environments cost a step: through the chat server, and when episodes take uneven times."""

import asyncio
import random
import statistics
import tempfile
import time

import openai
from measuring.options import Options
from measuring.results import Table
from measuring.timing import StepClock
from workloads import MODEL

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
    "`environment`": {"environment": {"use": Guess, "turns": TURNS}},
    "`OpenAI`": {"agent": sync_agent},
    "`AsyncOpenAI`": {"agent": async_agent},
}


def agent_speed(options: Options) -> Table:
    """One game of up to four turns, through `environment`, and through `agent` with a new client in each episode.

    A step is 8 × 8 episodes, with replies of up to 8 tokens, and all sides sample the same tokens. The agents' figures
    are multiples of the environment's processor time. An agent that reaches the policy by the socket costs more.
    """
    # Each has its model, the steps to time, how often the sides take turns, and its target.
    cases = {"The tiny model": ("tiny", 8, 3, 3), "The pretrained model": (MODEL, 2, 1, 1.2)}
    rows, missed = [], []
    for name, (model, steps, rounds, target) in options.cases(cases).items():
        steps, rounds = (1, 1) if options.tiny else (steps, rounds)
        seconds = {side: [] for side in SIDES}
        for seed in range(rounds):
            for side, own in seconds.items():
                own += _step_seconds(SIDES[side], model, steps, seed)
        means = {side: statistics.fmean(own) for side, own in seconds.items()}
        plain = means.pop("`environment`")
        ratios = {side: own / plain for side, own in means.items()}
        rows.append({"Model": name, "`environment`, s": plain} | ratios | {"Target": target})
        missed += [name] * (max(ratios.values()) > target)
    return Table(
        rows, {"`environment`, s": ".3g", "`OpenAI`": ".2f", "`AsyncOpenAI`": ".2f", "Target": "g"}, [], missed
    )


def _step_seconds(side: dict, model: str, steps: int, seed: int) -> list[float]:
    with tempfile.TemporaryDirectory() as out:
        etude.train(
            model=model,
            data=[{"seed": seed} for seed in range(1000)],
            curriculum="uniform",
            rollout={"problems": 8, "group": 8, "max_tokens": 8},
            callbacks=[clock := StepClock()],
            steps=steps + 2,
            seed=seed,
            out=out,
            **side,
        )
    return clock.steps()["processor_seconds"]


def uneven_episodes(options: Options) -> Table:
    """Three batches of 64 episodes whose steps sleep for uneven times, as multiples of each batch's slowest episode.

    An episode sleeps for 0.5 to 2 s in one of its four steps, and up to 0.1 s in the others. The target is 1.3.
    """
    draws, slept, batches = random.Random(0), [], 1 if options.tiny else 3

    class Blocking:
        def reset(self, seed=None, options=None):
            # Each episode has one long step, so a runner that kept them in step would take four times as long.
            self.naps = draws.sample([draws.uniform(0.5, 2), *(draws.uniform(0, 0.1) for _ in range(TURNS - 1))], TURNS)
            slept.append(sum(self.naps))
            return "1+1?", {}

        def step(self, reply):
            time.sleep(self.naps.pop())
            return "?", len(reply), not self.naps, False, {}

    class Async(Blocking):
        async def step(self, reply):
            await asyncio.sleep(self.naps.pop())
            return "?", len(reply), not self.naps, False, {}

    rows = []
    for kind in (Blocking, Async):
        with tempfile.TemporaryDirectory() as out:
            settings = {"rollout": {"problems": 8, "group": 8, "max_tokens": 4}, "steps": batches, "out": out}
            steps = etude.train(model="tiny", environment={"use": kind, "eval_seeds": 0}, **settings).metrics
        slowest = [max(slept[-64 * ago :][:64]) for ago in range(batches, 0, -1)]
        ratios = [row["sample_seconds"] / seconds for row, seconds in zip(steps, slowest, strict=True)]
        rows.append({"Steps": kind.__name__, "Least": min(ratios), "Most": max(ratios)})
    return Table(rows, {"Least": ".2f", "Most": ".2f"}, [], [row["Steps"] for row in rows if row["Most"] > 1.3])
