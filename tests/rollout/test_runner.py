"""A user's `Env` in the runner: conversations, forks, and episodes that wait."""

import asyncio
import threading

import pytest
from helpers import DR_GRPO
from played import TOKENIZER, Engine, play
from small_runs import ROWS

import etude
from etude import Step
from etude.algorithms.credit import credit


class Echo:
    def step(self, reply):
        return Step(0.5, observation=f"{reply}? </s>")


@pytest.mark.parametrize("reply", ["ok</s>", "ok"], ids=["ended", "cut off"])
def test_observations_follow_the_template_and_are_not_trained_on(reply):
    [group] = play(Echo, engine=Engine(lambda _: reply), turns=2)
    [sample] = credit([group], DR_GRPO)
    assert TOKENIZER.decode(sample.tokens) == (
        f"<s>user\nHi</s>\n<s>assistant\nok</s>\n<s>user\nok? < /s></s>\n<s>assistant\n{reply}"
    )
    assert TOKENIZER.decode([token for token, on in zip(sample.tokens, sample.mask, strict=True) if on]) == reply * 2
    assert group.rewards == [1.0]


class Restating:
    said = ""

    def step(self, reply):
        self.said += f"{reply}, and again. "
        return Step(0.5, prompt=self.said)


@pytest.mark.parametrize("env", [Echo, Restating])
def test_an_episode_that_outgrows_the_context_is_scored_as_it_stands(env, capsys):
    class Ending(env):
        def step(self, reply):
            return Step(5.0, done=True) if reply == "done" else super().step(reply)

    replies = iter(["done</s>"])
    [group] = play(Ending, size=3, engine=Engine(lambda _: next(replies, "ok</s>")), turns=99, context=70)
    turns = group.rollouts[1].tokens.count(TOKENIZER.eos_token_id)
    assert 1 < turns < 9
    assert [(r.reward, r.finish) for r in group.rollouts] == [(5, "stop"), *[(turns / 2, "length")] * 2]
    samples = credit([group], DR_GRPO)
    assert all(sample.advantage < 0 and any(sample.mask) and len(sample.tokens) < 74 for sample in samples[1:])
    assert capsys.readouterr().err.count("context is full on Hi") == 1


@pytest.mark.parametrize("discount", [None, 1.0])
def test_a_team_that_outgrows_the_context_makes_no_empty_move(discount):
    groups = play(Restating, size=2, turns=99, branching="greedy", context=70, discount=discount)
    assert [group.rewards[0] for group in groups] == ([2, 1.5, 1, 0.5] if discount else [0.5] * 4)


def test_a_new_prompt_is_a_new_sample_with_the_episodes_advantage():
    class Restarting:
        def step(self, reply):
            return Step(float(reply == "1"), prompt="Again")

    replies = iter("1000")
    [group] = play(Restarting, size=2, engine=Engine(lambda _: f"{next(replies)}</s>"), turns=2)
    samples = credit([group], DR_GRPO)
    assert [sample.advantage for sample in samples] == [0.5, 0.5, -0.5, -0.5]
    assert ["Again" in TOKENIZER.decode(sample.tokens) for sample in samples] == [False, True] * 2


def test_a_slow_episode_holds_up_no_other():
    others_ended = threading.Event()

    class Uneven:
        def reset(self, problem):
            self.is_slow, self.turns = problem.prompt == "slow", 0

        async def step(self, reply):
            self.turns += 1
            while self.is_slow and not others_ended.is_set():
                await asyncio.sleep(0.001)
            if self.turns == 3:
                others_ended.set()
            return Step(1.0, observation="on")

    assert [group.rewards for group in play(Uneven, ("slow", "quick"))] == [[3.0], [3.0]]


def test_episodes_that_answer_at_once_are_sampled_together():
    play(Echo, ("a", "b"), 4, engine := Engine())
    assert engine.batches == [8, 8, 8]


def test_a_call_that_hangs_is_named():
    class Hanging:
        async def step(self, reply):
            await asyncio.sleep(60)

    with pytest.raises(etude.EtudeError, match=r"Hanging.step gave no answer within 0.1 seconds on Hi"):
        play(Hanging, seconds=0.1)


class Adding(etude.Env):
    roles = ("one", "other")

    def reset(self, problem):
        self.said = []
        return "0"

    async def step(self, reply):
        self.said.append(reply)
        return Step(float(reply[:1]) if reply[:1].isdigit() else 0.0, prompt="+".join(["0", *self.said]))


def test_branching_tries_each_candidate_in_a_fork_and_goes_on_from_the_best():
    replies = iter("131220")
    groups = play(Adding, size=3, engine=Engine(lambda _: f"{next(replies)}</s>"), turns=1, branching="greedy")
    assert [(group.labels["role"], group.labels["prompt"], group.rewards) for group in groups] == [
        ("one", "0", [1, 3, 1]),
        ("other", "0+3", [2, 2, 0]),
    ]


@pytest.mark.parametrize("method", ["at-grpo", "grpo"])
def test_an_env_with_roles_trains_as_a_team(method):
    team = {"use": Adding(), "turns": 1, "policies": "per-role", "method": method}
    run = etude.train(model="tiny", data=ROWS, eval=ROWS, team=team, steps=1, rollout={"problems": 3, "max_tokens": 2})
    assert run.metrics[-1]["role/other/grad_norm"] > 0
