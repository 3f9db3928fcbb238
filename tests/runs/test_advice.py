"""Each hint is given where it holds, and not where it does not."""

import re

import pytest
from small_runs import lay_out

import etude
from etude.config import Config
from etude.config.sources import KEYS, SHORTHANDS
from etude.models.policy import Policy


def tidy(completion):
    return 1.0


def right(completion):
    return 0.0


def also_right(completion):
    return 1.0


def short(completion):
    return -len(completion) / 100


def sometimes(completion):
    return float(len(completion) % 2)


ALL_RIGHT, TOO_HARD, NONE_RIGHT = "harder", "easier|within reach", "no answer was right"
CONSTANT = "all get the same score"


@pytest.mark.parametrize(
    ("rewards", "judge", "holds"),
    [
        ([tidy], None, ALL_RIGHT),
        ([tidy, also_right], "tidy", ALL_RIGHT),
        ([tidy, right], None, CONSTANT),
        ([tidy, right, short], None, None),
        ([right], None, TOO_HARD),
        ([tidy, right], "right", TOO_HARD),
        ([right, short], "right", NONE_RIGHT),
        ([lambda completion: 0.9], None, CONSTANT),
        ([sometimes, short], "sometimes", None),
    ],
)
def test_advice_fits_the_rewards(rewards, judge, holds, capsys):
    run = etude.train(lay_out(), reward=rewards, steps=10, eval={"every": 0, "reward": judge}, checkpoint={"every": 0})
    said = capsys.readouterr().err
    for text in (said, (run.path / "report.html").read_text().replace("&#39;", "'")):
        hints = [ALL_RIGHT, TOO_HARD, NONE_RIGHT, CONSTANT]
        assert [hint for hint in hints if re.search(hint, text)] == [holds] * bool(holds)
    for line in said.splitlines():
        named = {SHORTHANDS.get(word, word) for word in re.findall(r"\w+\.\w+|\w+(?==)", line)} & KEYS.keys()
        if line.startswith(("In steps", "No signal")) and not all(map(Config.may_change, named)):
            assert "new `out`" in line


def test_a_checkpoint_is_spoken_of_only_if_there_is_one(monkeypatch, capsys):
    monkeypatch.setattr(Policy, "combine_gradients", lambda self: float("nan"))
    with pytest.raises(etude.EtudeError, match="not finite") as raised:
        etude.train(lay_out(), optim={"epochs": 3})
    assert not re.search("checkpoint|Saved", str(raised.value) + capsys.readouterr().err)
    with pytest.raises(etude.EtudeError, match="not finite"):
        etude.train("job.toml", checkpoint={"every": 0})
    assert "Saved step 2" in capsys.readouterr().err


def test_a_step_in_which_nothing_was_scored_says_so(capsys):
    def late(completions, trainer_state):
        return [len(text) if trainer_state.global_step else None for text in completions]

    rows = etude.train(lay_out(), reward=late, steps=2).metrics
    for name in ("reward", "accuracy", "informative", "all_wrong", "all_right"):
        assert rows[1][name] is None
    assert (rows[0]["eval_accuracy"], rows[0]["eval_reward"], rows[0]["eval_unscored"]) == (None, None, 1)
    assert "Step 1 has no signal: no reply was scored." in capsys.readouterr().err
