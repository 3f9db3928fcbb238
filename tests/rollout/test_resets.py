"""A group's episodes play one problem, or the run stops."""

import asyncio
import json
import random
import tempfile
import time
import uuid
from datetime import datetime
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import Digits
from played import play

import etude
from etude import Step

USUAL = {"model": "tiny", "steps": 2, "rollout": {"problems": 3, "group": 4, "max_tokens": 2}, "out": "run"}


def gym(prompt, secret=float):
    class Gym:
        def reset(self, seed=None, options=None):
            self.secret = secret()
            return prompt(), {}

        def step(self, reply):
            return "", self.secret, True, False, {}

    return Gym


class Waiting:
    async def reset(self, problem):
        await asyncio.sleep(0)
        return [{"role": "user", "content": str(random.random())}]

    def step(self, reply):
        return Step(done=True)


class Early(Waiting):
    def __init__(self):
        self.number = random.random()

    def reset(self, problem):
        return str(self.number)


def openings(groups):
    return [{str(rollout.opening) for rollout in group.rollouts} for group in groups]


@pytest.mark.parametrize(
    "env", [gym(lambda: f"{np.random.randint(256):08b}"), gym(lambda: str(torch.rand(3))), Waiting, Early]
)
def test_a_global_generator_gives_each_group_one_problem_even_of_equal_rows(env):
    first, second = openings(play(env, ("same", "same"), 4))
    assert len(first) == len(second) == 1
    assert first != second


def test_a_hidden_secret_is_shared_too():
    first, second = ({*group.rewards} for group in play(gym(lambda: "Guess", random.random), "ab", 4))
    assert len(first) == len(second) == 1
    assert first != second


@pytest.mark.parametrize(
    "name",
    [
        uuid.uuid4,
        lambda: uuid.uuid4().hex[:8],
        lambda: f"Session {random.getrandbits(30)}",
        lambda: json.dumps({"user_id": "".join(random.choices("wxyz", k=20))}),
        map("episode #{}".format, count()).__next__,
        lambda: datetime.now().isoformat(),
        time.time,
        lambda: tempfile.mkdtemp(dir="."),
    ],
)
def test_first_prompts_may_hold_a_name_of_their_own(name):
    [prompts] = openings(play(gym(lambda: f"[{name()}] What is 2+2?"), size=4))
    assert len(prompts) == 4


def test_an_id_does_not_hide_another_problem():
    numbers = count()
    with pytest.raises(etude.EtudeError, match=r"Gym \(at .*test_resets.py.* on Hi: .*What is \d.*Random\(seed\)"):
        play(gym(lambda: f"Session {uuid.uuid4()}. What is {next(numbers)}+2?"), size=2)


class Counter:
    def reset(self, **row):
        return f" {random.randrange(10**6)}"

    def add(self, amount: int) -> int:
        """Add.

        Args:
            amount: How much.
        """

    def get_reward(self):
        return 0.5


class Dealing(Digits):
    def start(self, problem):
        return [str(random.randrange(10**6))]


def test_trls_environments_and_teams_share_their_problem_and_resume_alike():
    from chat_models import TAGS, byte_tokenizer
    from tiny_models import make_model

    def prompts(out, **settings):
        etude.train(**USUAL | {"data": [{"prompt": "1?"}] * 3, "out": out, "checkpoint.samples": 99} | settings)
        rows = map(json.loads, Path(out, "samples.jsonl").read_text().splitlines())
        return [str(row["prompt"]) for row in rows]

    (tokenizer := byte_tokenizer(TAGS)).save_pretrained("small")
    make_model(vocab_size=len(tokenizer), max_position_embeddings=2048).save_pretrained("small")
    team = {"use": Dealing, "method": "grpo", "turns": 1}
    prompts("resumed", team=team, steps=1)
    dealt = prompts("team", team=team)
    assert prompts("resumed", team=team) == dealt
    for shown in (dealt, prompts("tools", model="small", environment=Counter)):
        assert shown == [prompt for prompt in dict.fromkeys(shown) for _ in range(4)]
        assert len(shown) == 24


def test_an_environment_that_is_random_only_later_stops_before_that_update():
    numbers, logged = count(), []
    env = gym(lambda: str(next(numbers)) if any(row["step"] for row in logged) else "?")
    with pytest.raises(etude.EtudeError, match="gave different first prompts on seed"):
        etude.train(**USUAL, environment={"use": env, "eval_seeds": 0}, callbacks=[logged.append])
    assert len(Path("run/metrics.jsonl").read_text().splitlines()) == 1
