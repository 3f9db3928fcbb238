"""What `etude eval` takes from its run, and what it says."""

import pytest

import etude

ROWS = [{"prompt": f"{number}?", "completion": "0"} for number in range(10)]
SMALL = {"model": "tiny", "rollout": {"problems": 2, "group": 2, "max_tokens": 2}}


def test_it_knows_what_the_run_saw_of_a_reward_and_says_first_that_all_replies_are_one(capsys):
    def score(completion, prompt):
        return 1.0 if len(prompt) == 3 else 0.5

    held_out = [{"prompt": f"1{number}?"} for number in range(10)]
    warm_start = {"data": ROWS, "lr": 5e-3, "steps": 30, "batch": 4}
    etude.train(data=ROWS, reward=score, warm_start=warm_start, steps=1, out="run", **SMALL)
    capsys.readouterr()
    result = etude.evaluate("run", eval=held_out, reward=score)
    assert (next(iter(result)), result["accuracy"], result["reward"]) == ("one_reply", None, 1)
    assert "the same reply to 100% of held-out problems" in capsys.readouterr().err
    assert etude.evaluate("run", reward=score, eval=held_out, **{"eval.reward": "score"})["accuracy"] == 1


def test_a_reward_that_always_gives_none_is_an_error():
    with pytest.raises(etude.EtudeError, match="returned None for every reply to the held-out problems"):
        etude.evaluate(eval=ROWS, reward=lambda completion: None, **SMALL)
