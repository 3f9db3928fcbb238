"""An engine and environment without a model, in which a prompt's number says how hard it is and how long it takes."""

import random

import numpy as np

from etude.types import Group, Problem, Rollout, Sampling

CHANCES = (0.0, 0.0, 0.5, 1.0)


class ToyWorld:
    sampling = Sampling(200)

    def __init__(self, reward=float, informative=True, length=40):
        self._reward, self._informative, self._length = reward, informative, length
        self._rng = random.Random(0)
        self.tokens = 0

    def draw(self, count):
        return [Problem("", None, {"kind": self._rng.randrange(len(CHANCES))}, "") for _ in range(count)]

    def open(self, problems, size):
        return [Group(p, [Rollout([p.row["kind"]], self._rng.getrandbits(48)) for _ in range(size)]) for p in problems]

    def length(self, rollout):
        return 1 + int(self._length * (1 + rollout.prompt[0]) * random.Random(rollout.seed).expovariate(2))

    def reward(self, rollout):
        return self._reward(random.Random(rollout.seed + 1).random() < CHANCES[rollout.prompt[0]])

    def generate(self, rollouts, sampling, pause_at=None):
        for rollout in rollouts:
            length = self.length(rollout)
            count = length if pause_at is None else min(length, pause_at)
            self.tokens += count - len(rollout.tokens)
            rollout.tokens, rollout.logprobs = [0] * count, [-0.5] * count
            rollout.finish = "stop" if count == length else None
            noise = np.random.default_rng(rollout.seed).normal(0, 0.1, len(CHANCES))
            rollout.hidden = noise + self._informative * np.eye(len(CHANCES))[rollout.prompt[0]]

    def score(self, groups):
        for rollout in (rollout for group in groups for rollout in group.rollouts if rollout.finish):
            rollout.reward = self.reward(rollout)

    def collect(self, allocator):
        return allocator.collect(self.draw, self, self)
