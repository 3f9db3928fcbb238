"""OpenEnv's real server, on the loopback interface."""

import random

import pytest
from played import TOKENIZER, Engine, play
from serving import served

import etude
from etude.envs.opening import adapter

core = pytest.importorskip("openenv.core.env_server")


class Say(core.Action):
    message: str


class Pick(core.Action):
    number: int


class Heard(core.Observation):
    text: str


class Counting(core.Environment):
    SUPPORTS_CONCURRENT_SESSIONS, state = True, core.State()

    def reset(self, seed=None, **_):
        self.said = ""
        return Heard(text=f"seed {seed}", metadata={"solution": 7})

    def step(self, action, **_):
        self.said += str(action.number) if isinstance(action, Pick) else action.message
        return Heard(text=self.said, reward=len(self.said), done=len(self.said) > 4)


@pytest.mark.parametrize(("limit", "turns", "reward"), [(1, 3, 2 + 4 + 6), (2, 2, 2 + 4), (6, 3, 2 + 4 + 6)])
def test_episodes_take_turns_at_the_sessions_that_a_server_allows(limit, turns, reward):
    with served(core.create_fastapi_app(Counting, Say, Heard, limit)) as url:
        groups = play(adapter("openenv"), "ab", size=3, turns=turns, arguments={"url": url})
    assert [group.rewards for group in groups] == [[reward] * 3] * 2
    assert len({rollout.opening for group in groups for rollout in group.rollouts}) == 2
    assert "solution" not in groups[0].rollouts[0].opening


def test_a_reset_that_cannot_be_repeated_is_not_played_as_if_it_were():
    class Unseeded(Counting):
        def reset(self, seed=None, **_):
            self.said = ""
            return Heard(text=f"session: {random.SystemRandom().getrandbits(60)}")

    with (
        served(core.create_fastapi_app(Unseeded, Say, Heard, 1)) as url,
        pytest.raises(etude.EtudeError, match="two different first observations"),
    ):
        play(adapter("openenv"), size=3, arguments={"url": url})


def test_an_invalid_action_is_answered_and_trained_on():
    engine = Engine(lambda r: "<think>Hm</think> 3</s>" if "not a valid" in TOKENIZER.decode(r.prompt) else "three</s>")
    with served(core.create_fastapi_app(Counting, Pick, Heard, 1)) as url:
        [group] = play(adapter("openenv"), engine=engine, arguments={"url": url})
        with pytest.raises(etude.EtudeError, match="action must be one of these fields: number"):
            play(adapter("openenv"), arguments={"url": url, "action": "message"})
    assert group.rewards == [0 + 1 + 2]


def test_invalid_actions_are_no_way_to_escape_a_loss():
    class Losing(Counting):
        def step(self, action, **_):
            return Heard(text="", reward=-action.number, done=True)

    replies = iter(["1</s>", "2</s>"])
    with served(core.create_fastapi_app(Losing, Pick, Heard, 3)) as url:
        engine = Engine(lambda _: next(replies, "pass</s>"))
        [group] = play(adapter("openenv"), size=3, engine=engine, arguments={"url": url})
    assert sorted(group.rewards) == [-2, -2, -1]
