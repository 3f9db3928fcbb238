"""Episodes in the real runner, with scripted replies."""

from dataclasses import replace

from chat_models import PLAIN, byte_tokenizer

from etude.envs.factory import Factory
from etude.envs.opening import env_spec
from etude.envs.spec import EnvSpec
from etude.models.prompts import Prompter
from etude.rollout.driver import Player, finish
from etude.rollout.episode import Rules
from etude.rollout.runner import Runner
from etude.types import Problem, Sampling

TOKENIZER = byte_tokenizer(PLAIN)


class Engine:
    def __init__(self, reply=lambda rollout: "ok</s>"):
        self.reply, self.batches = reply, []

    def generate(self, rollouts, sampling, pause_at=None):
        self.batches.append(len(rollouts))
        for rollout in (rollout for rollout in rollouts if not rollout.finish):
            rollout.tokens = TOKENIZER.encode(text := self.reply(rollout))
            rollout.logprobs, rollout.finish = [-1.0] * len(rollout.tokens), "stop" if "</s>" in text else "length"


def play(
    env,
    prompts=("Hi",),
    size=1,
    engine=None,
    turns=3,
    branching=None,
    seconds=20,
    context=None,
    arguments=None,
    discount=None,
):
    spec = env if isinstance(env, EnvSpec) else env_spec(Factory(env, arguments or {}), turns, seconds)
    spec = replace(spec, kind="team") if branching else replace(spec, max_failures=0.5)
    player = Player("actor", Prompter(TOKENIZER), engine or Engine(), context)
    runner = Runner(Rules(spec, dict.fromkeys(spec.roles, player), branching, discount=discount), Sampling(9), (0,))
    return finish(runner.run([Problem(prompt, None, {"name": prompt}, prompt) for prompt in prompts], size)).groups
