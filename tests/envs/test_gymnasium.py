"""Environments in Gymnasium's style: seeds, instances, failures and closing."""

import json
import random
import re
import sqlite3
import threading
import time
from pathlib import Path

import pytest
from played import Engine, play

import etude

USUAL = {"model": "tiny", "steps": 1, "rollout": {"problems": 2, "group": 3, "max_tokens": 2}, "out": "run"}


def ledger():
    """A class whose instances hold a connection that only their own thread may use."""
    resets, closed = [], []

    class Ledger:
        def __init__(self, turns=2):
            self.database, self.turns = sqlite3.connect(":memory:"), turns

        def reset(self, *, seed=None, options=None):
            resets.append((seed, options))
            return f"{seed % 10}?", {}

        def step(self, reply):
            self.turns -= self.database.execute("select 1").fetchone()[0]
            return "+", 0.25 * len(reply), not self.turns, False, {"left": self.turns}

        def close(self):
            self.database.close()
            closed.append(self)

    return Ledger, resets, closed


def test_seeds_are_the_problems_and_every_instance_is_closed():
    Ledger, resets, closed = ledger()
    run = etude.train(environment={"use": Ledger, "seeds": 5, "eval_seeds": 4}, **USUAL)
    seeds = [seed for seed, _ in resets]
    assert {options for _, options in resets} == {None}
    assert len(set(closed)) == len(closed) == len(resets)
    first, second = sorted(set(trained := seeds[-10:-4]))
    assert sorted(trained) == [first] * 3 + [second] * 3
    assert max(trained) < 5 < min(seeds[-4:])
    samples = [json.loads(line) for line in Path("run/samples.jsonl").read_text().splitlines()]
    assert all(s["reward"] == 0.25 * len(s["messages"][0]["content"] + s["completion"]) for s in samples)
    assert run.metrics[-1]["replies"] == 2
    assert "user: +" in Path("run/report.html").read_text()


def test_a_row_needs_no_prompt_and_comes_in_options():
    Ledger, resets, _ = ledger()
    Path("rows.csv").write_text("city,seed\nOslo,7\n")
    etude.evaluate(model="tiny", environment=lambda: Ledger(1), eval="rows.csv", rollout={"max_tokens": 1})
    assert resets[-1] == (7, {"city": "Oslo", "seed": 7})


def test_steps_that_block_run_side_by_side():
    everyone = threading.Barrier(8, timeout=10)

    class Meeting:
        def reset(self, seed=None, options=None):
            return "Hi", {}

        def step(self, reply):
            return "", 1, everyone.wait() >= 0, False, {}

    assert [group.rewards for group in play(Meeting, ("a", "b"), 4)] == [[1.0] * 4] * 2


def test_a_group_shares_its_problem_even_if_reset_seeds_the_global_generator():
    class Careless:
        def reset(self, seed=None, options=None):
            random.seed(seed)
            time.sleep(0.002)
            return str(random.random()), {}

        def step(self, reply):
            return "", 0, True, False, {}

    assert [len({rollout.opening for rollout in group.rollouts}) for group in play(Careless, "ab", 4)] == [1, 1]


@pytest.mark.parametrize(
    ("fault", "message"),
    [("reset", "reset failed"), ("raise", "ZeroDivisionError"), ("hang", "no answer")],
)
def test_an_episode_that_fails_is_left_out_and_closed(fault, message, monkeypatch):
    monkeypatch.setattr("etude.envs.adapters.gymnasium.GRACE_SECONDS", 0.05)
    numbers, closed = iter(range(9)), []

    class Flaky:
        def reset(self, seed=None, options=None):
            self.number, self.freed = next(numbers), threading.Event()
            assert self.number or fault != "reset"
            return "Hi", {}

        def step(self, reply):
            if not self.number:
                assert fault != "raise" or 1 / 0
                assert fault != "hang" or self.freed.wait(30)
            return "", self.number, True, False, {}

        def close(self):
            self.freed.set()
            closed.append(self.number)

    [group] = play(Flaky, size=3, seconds=1 if fault == "hang" else 20)
    [failed] = (rollout for rollout in group.rollouts if rollout.reward is None)
    assert message in failed.details["failure"]
    assert (sorted(group.rewards), sorted(closed)) == ([1, 2], [0, 1, 2])


def test_many_failures_save_the_run_and_name_the_line():
    Ledger, resets, closed = ledger()

    class Breaking(Ledger):
        def step(self, reply):
            return {}[0] if Path("run/metrics.jsonl").read_text() else super().step(reply)

    with pytest.raises(etude.EtudeError, match=r"12 of the last 18 .* KeyError: 0 \(at .*test_gymnasium\.py, line \d+"):
        etude.train(environment={"use": Breaking, "eval_seeds": 0}, **USUAL | {"steps": 5})
    assert Path("run/checkpoints/step-000002").is_dir()
    assert len(closed) == len(resets)


def test_ctrl_c_closes_every_instance():
    Ledger, _, closed = ledger()

    def interrupt(rollout):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        play(Ledger, size=3, engine=Engine(interrupt))
    assert len(closed) == 3


def test_the_old_form_of_step_and_an_instance_are_refused():
    class Old:
        async def reset(self, seed=None, options=None):
            return "Hi", {}

        async def step(self, reply):
            return "", 1, True, {}

    with pytest.raises(etude.EtudeError, match=r"must return \(text, reward, terminated, truncated, info\)"):
        play(Old)
    with pytest.raises(etude.EtudeError, match="give the class"):
        play(Old())


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("allocation", ["auto", "pair", "two-level", "vip", "dynamic"])
def test_allocators_take_episodes_of_which_some_failed(allocation):
    Ledger, resets, closed = ledger()

    class Unlucky(Ledger):
        def reset(self, *, seed=None, options=None):
            opening = super().reset(seed=seed, options=options)
            return opening if seed % 4 else 1 / 0

        def step(self, reply):
            text, _, *rest = super().step(reply)
            return text, sum(map(ord, reply)) % 3, *rest

    settings = USUAL | {"steps": 4, "rollout": {"problems": 4, "group": 4, "max_tokens": 4}, "allocation": allocation}
    rows = etude.train(
        environment={"use": Unlucky, "seeds": 8, "eval_seeds": 4, "max_failures": 0.9}, **settings
    ).metrics
    assert sum(row.get("failed/raised", 0) for row in rows) > 0
    assert (rows[-1]["eval_failed"], len(closed)) == (0.25, len(resets))


def test_a_run_that_never_succeeds_shows_its_reward_and_figures_and_may_allow_more_failures(capsys):
    class Hopeless:
        def reset(self, seed=None):
            return "?", {}

        def step(self, reply):
            return "", 1 + sum(map(ord, reply)) % 3, True, False, {"success": False, "patience": 7}

    environment = {"use": Hopeless, "eval_seeds": 2}
    etude.train(**USUAL, environment=environment)
    last = etude.train(**USUAL | {"steps": 5}, environment=environment | {"max_failures": 0.9}).metrics[-1]
    said, page = capsys.readouterr().err, Path("run/report.html").read_text()
    assert f"; reward {last['eval_reward']:.3g}" in said
    assert "no episode succeeded" in said
    assert "eval.threshold" not in said
    assert "No episode succeeded, so read the reward" in page
    assert re.search(r'"name": ?"patience"', page)


def test_a_reset_that_takes_nothing_is_told_gymnasiums_form():
    class Bare(ledger()[0]):
        def reset(self):
            return "?", {}

    with pytest.raises(etude.EtudeError, match=r"Bare\.reset.*must take \(self, seed=None, options=None\)"):
        etude.train(**USUAL, environment=Bare)
