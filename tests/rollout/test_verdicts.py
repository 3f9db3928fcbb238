"""An environment's accuracy is true, or absent."""

import pytest
from played import play

import etude
from etude import Step

USUAL = {"model": "tiny", "rollout": {"problems": 2, "group": 2, "max_tokens": 1}, "out": "run"}


def scripted(outcomes):
    """`outcomes` maps a problem's name to its reward and `info`."""

    class Scripted:
        def reset(self, seed=None, options=None):
            self.name = options["name"]
            return "?", {}

        def step(self, reply):
            reward, info = outcomes[self.name]
            return "", reward, True, False, info

    return Scripted


@pytest.mark.parametrize(
    ("outcomes", "verdicts"),
    [
        ([(1, {}), (0, {})], [True, False]),
        ([(1, {}), (0.5, {})], [None, None]),
        ([(1, {}), (0, {"success": True})], [False, True]),
        ([(3, {"is_success": 0.5}), (0, {})], [False, False]),
        ([(1, {"success": True}), None], [True, None]),
    ],
)
def test_only_success_or_a_reward_of_0_or_1_says_what_is_right(outcomes, verdicts):
    groups = play(scripted(dict(zip("ab", outcomes, strict=True))), "ab")
    assert [group.rollouts[0].correct for group in groups] == verdicts


def test_an_env_need_not_mention_success():
    class Silent:
        def step(self, reply):
            return Step(2.0, done=True)

        def total_reward(self, steps):
            return steps[-1].success + steps[-1].reward

    [rollout] = play(Silent)[0].rollouts
    assert (rollout.reward, rollout.correct) == (2, None)


WINS_ONLY = scripted({"win": (0.9, {"success": True}), "loss": (-0.1, {}), "draw": (1, {})})


@pytest.mark.parametrize("order", [1, -1])
def test_losses_count_wherever_the_win_comes(order, monkeypatch):
    monkeypatch.setattr("etude.training.policies.CPU_CHUNK", 1)
    rows = [{"name": name} for name in ("draw", "loss", "loss", "win")][::order]
    assert etude.evaluate(model="tiny", environment=WINS_ONLY, eval=rows, rollout={"max_tokens": 1})["accuracy"] == 0.25


def test_a_resumed_run_remembers_that_wins_are_reported():
    outcomes = {"a": (0.9, {"success": True})}
    settings = USUAL | {"environment": scripted(outcomes), "data": [{"name": "a"}] * 2}
    etude.train(**settings, steps=1, callbacks=[lambda _: outcomes.update(a=(0.3, {}))])
    assert [row["accuracy"] for row in etude.train(**settings, steps=2).metrics] == [1, 0]


@pytest.mark.parametrize(("reward", "accuracy"), [(lambda completion: 1.0, None), ("exact", 0)])
def test_a_reward_beside_a_silent_environment_judges_only_if_it_verifies(reward, accuracy):
    rows = [{"name": "a", "prompt": "?", "answer": "never"}]
    figures = etude.evaluate(**USUAL, environment=scripted({"a": (0, {})}), eval=rows, reward=reward)
    assert figures["accuracy"] == accuracy
