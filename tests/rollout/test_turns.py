"""Across turns: later rewards reach earlier moves, and no history is run twice."""

import itertools
import math

import pytest
from played import TOKENIZER, Engine, play
from tiny_models import make_policy, watch_tokens

import etude
from etude.algorithms.credit import credit
from etude.algorithms.objectives import OBJECTIVES
from etude.engines import make_engine
from etude.types import Rollout, Sampling

PAYS = {"00": 0.0, "01": 3.0, "10": 1.0, "11": -2.0}
CHANCE_OF_ONE = {"s": 0.3, "s0": 0.6, "s1": 0.2}


class Late(etude.Env):
    """Two moves of 0 or 1, and only the second is paid."""

    roles = ("first", "second")
    said = ""

    def reset(self, problem):
        return "s"

    def step(self, reply):
        self.said += reply
        return etude.Step(PAYS.get(self.said, 0.0), prompt=f"s{self.said}", done=len(self.said) == 2)


def state_of(tokens):
    return TOKENIZER.decode(tokens).split("\n")[1].removesuffix("</s>")


def chance(state, move):
    return CHANCE_OF_ONE[state] if move == "1" else 1 - CHANCE_OF_ONE[state]


def expected_gradient(discount):
    """Over every way that the draws can fall, of the logit of each state."""
    total = dict.fromkeys(CHANCE_OF_ONE, 0.0)
    for draws in itertools.product("01", repeat=4 if discount is None else 6):
        moves, chances = iter(draws), []

        def reply(rollout, moves=moves, chances=chances):
            chances.append(chance(state_of(rollout.prompt), move := next(moves)))
            return f"{move}</s>"

        groups = play(Late, size=2, engine=Engine(reply), turns=1, branching="random", discount=discount)
        for sample in credit(groups, OBJECTIVES["rloo"]()):
            state = state_of(sample.rollout.prompt)
            score = int(sample.rollout.text) - CHANCE_OF_ONE[state]
            total[state] += math.prod(chances) * sample.advantage * score / 2
    return total


def test_returns_give_the_gradient_of_the_expected_total_and_immediate_rewards_do_not():
    exact = dict.fromkeys(CHANCE_OF_ONE, 0.0)
    for (first, second), pay in PAYS.items():
        weight = chance("s", first) * chance(f"s{first}", second) * pay
        exact["s"] += weight * (int(first) - CHANCE_OF_ONE["s"])
        exact[f"s{first}"] += weight * (int(second) - CHANCE_OF_ONE[f"s{first}"])
    assert expected_gradient(1.0) == pytest.approx(exact)
    assert expected_gradient(0.5) == pytest.approx(exact | {"s": exact["s"] / 2})
    assert expected_gradient(None) == pytest.approx(exact | {"s": 0.0})


def test_a_team_trains_on_returns_and_counts_their_tokens():
    usual = {"model": "tiny", "data": [{"prompt": "?"}], "steps": 1, "rollout": {"problems": 1, "max_tokens": 1}}

    class Endless(Late):
        def step(self, reply):
            return etude.Step(len(reply), prompt="1")

    team = {"use": Endless, "turns": 1, "credit": "return"}
    assert etude.train(team=team, **usual).metrics[-1]["tokens"] == 8 + 8 + 8


@pytest.mark.parametrize("name", ["llama", "gpt2"])
@pytest.mark.parametrize("forgets", ["never", "on sync", "without room"])
def test_a_later_turn_runs_only_its_new_tokens_and_samples_alike(forgets, name, monkeypatch):
    monkeypatch.setattr("etude.engines.paged.backend.PAGE", 1)
    policy, sampling = make_policy(name), Sampling(4)
    engine, ran = make_engine(policy, 10 if forgets == "without room" else 4096), []
    firsts = [Rollout([5, 6, 7, 8, 9, 10, 11, 12] + [9] * (seed // 2), seed, keeps_history=True) for seed in range(5)]
    engine.generate(firsts, sampling)
    if forgets == "on sync":
        engine.sync(1)
    turns = [[Rollout(r.prompt + r.tokens + [13] * (r.seed + 1), r.seed) for r in firsts] for _ in range(2)]
    for first, following in zip(firsts, turns[0], strict=True):
        following.history = first.history
    with monkeypatch.context() as patch:
        watch_tokens(patch, ran.append)
        engine.generate(turns[0], sampling, pause_at=1)
    engine.generate(turns[0], sampling)
    make_engine(policy, 4096).generate(turns[1], sampling)
    assert (sum(ran) <= sum(1 + seed + 1 for seed in range(5))) == (forgets == "never")
    for kept, fresh in zip(*turns, strict=True):
        assert (kept.tokens, kept.logprobs) == (fresh.tokens, pytest.approx(fresh.logprobs, abs=1e-4))
