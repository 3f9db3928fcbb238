"""An engine and a reward without a model. A prompt's number says how hard it is and how long it takes."""

import random

import numpy as np

from etude.config import load_config
from etude.envs.question import QUESTION
from etude.rewards.grader import Grade
from etude.rollout.batches import Collector
from etude.rollout.driver import Player, finish
from etude.rollout.episode import Rules
from etude.rollout.runner import Grading, Runner
from etude.types import ACTOR, Problem, Sampling

CHANCES = (0.0, 0.0, 0.5, 1.0)


class ToyWorld:
    def __init__(self, reward=float, informative=True, length=40):
        self._reward, self._informative, self._length = reward, informative, length
        self._rng = random.Random(0)
        self._rollouts, self._collector = {}, None
        self.tokens = 0

    def draw(self, count):
        return [Problem("", None, {"kind": self._rng.randrange(len(CHANCES))}, "") for _ in range(count)]

    def encode(self, problem):
        return [problem.row["kind"]]

    def transcribe(self, replies):
        return [""] * len(replies)

    def leaves_thought_open(self, prompt, text):
        return False

    def parsed(self, rollout):
        return None

    def length(self, rollout):
        return 1 + int(self._length * (1 + rollout.prompt[0]) * random.Random(rollout.seed).expovariate(2))

    def reward(self, rollout):
        return self._reward(random.Random(rollout.seed + 1).random() < CHANCES[rollout.prompt[0]])

    def generate(self, rollouts, sampling, pause_at=None):
        for rollout in rollouts:
            length = self.length(rollout)
            count = length if pause_at is None else min(length, pause_at)
            self.tokens += count - len(rollout.tokens)
            rollout.tokens, rollout.logprobs = [rollout.seed] * count, [-0.5] * count
            rollout.finish = "stop" if count == length else None
            if pause_at is not None:
                noise = np.random.default_rng(rollout.seed).normal(0, 0.1, len(CHANCES))
                rollout.hidden = noise + self._informative * np.eye(len(CHANCES))[rollout.prompt[0]]
            self._rollouts[id(rollout.tokens)] = rollout

    def grade(self, attempts):
        return [Grade(self.reward(self._rollouts[id(attempt.token_ids)]), False, {}) for attempt in attempts]

    def collect(self, allocator, problems=16, group=8, curriculum=None):
        """The next batch's groups. The first call's arguments hold for all."""
        if self._collector is None:
            config = load_config({"rollout.problems": problems, "rollout.group": group})
            rules = Rules(QUESTION, {ACTOR: Player(ACTOR, self, self)})
            runner = Runner(rules, Sampling(200), (0,), Grading(self.grade))
            self._collector = Collector(config, curriculum or self, runner, lambda role: allocator)
        self._rollouts.clear()
        return finish(self._collector.collect()).groups
