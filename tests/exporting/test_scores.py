"""When an export counts as having lost the run's gain."""

import statistics

import pytest

from etude.exporting.scores import Check, Outcome, Score


def score(values, reply):
    outcomes = [[Outcome((reply,), {"accuracy": value, "reward": value})] for value in values]
    return Score(dict.fromkeys(("accuracy", "reward"), statistics.fmean(values)), outcomes)


def right(count, reply, of=200):
    return score([1.0] * count + [0.0] * (of - count), reply)


@pytest.mark.parametrize(
    ("export", "base", "failure"),
    [
        (180, 40, None),
        (190, 40, None),
        (160, 40, None),
        (110, 40, "has lost 50% of the run's gain: its accuracy is 55.0%, against the run's 90.0%, and 20.0% untr"),
        (160, 170, "has lost all of the run's gain"),
        (179, 179, None),
        (175, 180, None),
        (160, None, "is worse than the run, beyond noise"),
    ],
)
def test_a_fall_fails_if_it_is_beyond_noise_and_much_of_the_gain(export, base, failure):
    found = Check(right(export, 1), right(180, 2), base and right(base, 3)).failure()
    assert failure in found if failure else found is None


def test_a_noisy_reward_does_not_fail_the_same_replies():
    assert Check(right(100, 1), right(180, 1)).fallen == []


def test_a_run_without_a_reward_is_judged_by_its_loss():
    export, run, base = (Score({"loss": loss}, right(0, 1).outcomes) for loss in (2.0, 1.0, 3.0))
    assert "lost 50% of the run's gain: its loss is 2" in Check(export, run, base).failure()
    assert Check(run, export, base).failure() is None
