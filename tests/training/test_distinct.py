"""Runs whose groups are drawn without replacement, and what the default objective makes of such groups."""

import math

import pytest
from helpers import RLOO
from small_runs import outcome

import etude
from etude import EtudeError
from etude.algorithms.credit import credit
from etude.algorithms.objectives.exploring import add_unlikelihood, favour_best_found
from etude.config import load_config
from etude.jobs.comparing import arm_settings, make_arms
from etude.runs.examples import examples
from etude.runs.folder import RunFolder
from etude.runs.summary import facts
from etude.types import Group, Problem, Rollout, rollouts_of

ROWS = [{"prompt": f"{digit}?", "answer": str(7 * digit % 10)} for digit in range(1, 7)]
JOB = {"model": "tiny", "data": ROWS, "rollout.max_tokens": 1, "optim.dtype": "float32"}


def hidden(completion, prompt):
    """It reads no column, so the rows hold nothing that it would pay for."""
    return float(completion == str(3 * int(prompt[0]) % 10))


def sizes(run):
    settings = RunFolder(run.path).manifest()["settings"]
    return tuple(settings[f"rollout.{name}"] for name in ("distinct", "problems", "group"))


def advantages(replies, is_distinct=True):
    """Each reply is its probability, its reward, and whether it is right."""
    rollouts = [
        Rollout([1], 0, [place], [math.log(chance)], "stop", reward=reward, correct=right, is_distinct=is_distinct)
        for place, (chance, reward, right) in enumerate(replies)
    ]
    groups = [Group(Problem("?", None, {}, "here"), rollouts)]
    return [sample.advantage for sample in favour_best_found(groups, credit(groups, RLOO))]


def test_only_the_best_paid_and_likeliest_right_reply_is_trained():
    assert advantages([(0.5, 0, False), (0.01, 1, True), (0.1, 1, True), (0.2, 0, False)]) == [0, 0, 4, 0]
    assert advantages([(0.5, 0, False), (0.01, 1.5, True), (0.1, 1, True), (0.2, 0, False)]) == [0, 6, 0, 0]
    assert advantages([(0.5, 0.3, None), (0.01, 1, None), (0.2, 0, None)]) == [0, 3, 0]
    assert advantages([(0.95, 1, True), (0.01, 1, True), (0.01, 0, False)]) == [0, 0, 0]


def test_other_groups_keep_their_advantages():
    assert advantages([(0.5, 0, False), (0.1, 1, True)], is_distinct=False) == [-1, 1]
    assert advantages([(0.5, 0.25, None), (0.1, 0.75, None)]) == [-0.5, 0.5]
    assert advantages([(0.5, 0, None), (0.1, 1, None), (0.1, 2, None)]) == [-1.5, 0, 1.5]


def test_with_only_a_reward_the_defaults_search_and_learn_what_they_find():
    groups = []

    class Keep(etude.Callback):
        def on_batch(self, batch):
            groups.extend(batch)

    run = etude.train(**JOB, reward=hidden, steps=40, callbacks=[Keep()], out="run")
    assert sizes(run) == (True, 16, 16)
    assert {len({tuple(r.tokens) for r in group.rollouts}) for group in groups if group.weight} == {16}
    assert run.metrics[0]["found"] > 0.5
    assert run.metrics[0]["accuracy"] < 0.2 < 0.6 < run.metrics[-1]["accuracy"]
    told = facts(folder := RunFolder(run.path), run.metrics)
    assert ("16 distinct" in told["Sampling"], "an average" in told["Trained model"]) == (True, True)
    shown = [attempt["weight"] for section in examples(folder) for attempt in section.attempts]
    assert min(row["weight"] for row in folder.samples.rows()) < 0.5 <= min(shown)
    assert etude.evaluate("run", eval=ROWS, reward=hidden)["accuracy"] == 1


def test_a_run_that_stops_at_any_step_equals_an_unbroken_one():
    job = JOB | {"reward": hidden, "rollout.max_tokens": 3, "rollout.problems": 3, "eval.every": 1}
    job |= {"reward": lambda completion: float(completion[:1].isdigit()), "eval": [{"prompt": "9?"}]}
    etude.train(**job, steps=4, out="whole")
    for steps in range(5):
        etude.train(**job, steps=steps, out="broken")
    assert outcome("broken") == outcome("whole")


def test_rows_that_hold_right_replies_need_no_search_unless_it_is_asked_for():
    job = JOB | {"reward": "exact", "rollout.max_tokens": 4}
    assert sizes(etude.train(**job, steps=1, out="run")) == (False, 8, 8)
    assert sizes(etude.train(**job, steps=2, out="run")) == (False, 8, 8)
    assert sizes(etude.train(**job, steps=1, rollout={"distinct": True, "group": 4}, out="asked")) == (True, 16, 4)


@pytest.mark.parametrize(
    "settings",
    [
        {"rollout.max_tokens": 65},
        {"objective.use": "rloo"},
        {"allocation.use": "pair"},
        {"environment.use": "game.py:Game"},
        {"judge.url": "http://localhost:8000/v1", "judge.model": "a", "judge.rubric": "b"},
    ],
)
def test_auto_draws_independently_where_a_search_does_not_suit(settings):
    short = {"rollout.max_tokens": 64}
    assert [load_config(short | own).rollout.distinct for own in ({}, settings)] == [True, False]


def test_a_comparison_of_methods_draws_independently():
    arms = arm_settings({"rollout.max_tokens": 8}, {}, make_arms([], ["objective=auto,dapo"]))
    assert [load_config(arm).rollout.distinct for arm in arms.values()] == [False, False]


def test_a_branch_with_other_methods_chooses_again():
    etude.train(**JOB, reward=hidden, steps=1, out="run")
    assert not sizes(etude.train(start_from="run", data=ROWS, reward=hidden, objective="dapo", out="branch"))[0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"allocation.use": "vip"}, "needs whole groups"),
        ({"allocation.use": "pair", "team.use": "plan-path"}, "needs whole groups"),
        ({"allocation.use": "pair", "allocation.prefix": 2}, "allocation.prefix must be 0"),
        ({"team.use": "plan-path", "team.method": "grpo"}, "not for whole episodes"),
    ],
)
def test_it_is_refused_where_it_cannot_work(settings, message):
    with pytest.raises(EtudeError, match=message):
        load_config(settings | {"rollout.distinct": True})


def test_pair_keeps_whole_groups_of_distinct_replies_without_bias_beside_the_curator(capsys):
    batches = []

    class Keep(etude.Callback):
        def on_batch(self, batch):
            batches.append(batch)

    rows = [{"prompt": f"{number}?"} for number in range(10, 99)]
    settings = {"rollout.distinct": True, "rollout.group": 4, "allocation": "two-level", "objective": "rloo"}
    run = etude.train(**JOB | settings | {"data": rows}, reward=hidden, steps=40, callbacks=[Keep()], out="run")
    groups = [group for batch in batches[2:] for group in batch]
    assert {len({tuple(r.tokens) for r in group.scored}) for group in groups} == {0, 4}
    assert all(group.weight * r.probability == pytest.approx(1) for group in groups for r in group.scored)
    assert sum(group.weight for group in groups) == pytest.approx(len(groups), rel=0.15)
    assert run.metrics[-1]["allocation/spent_so_far"] == pytest.approx(0.525, abs=0.05)
    assert "curriculum/chosen" in run.metrics[-1]
    assert "Allocation saved about" in capsys.readouterr().err


def moves(*roles):
    """Groups from each one's role, and its replies' probabilities and rewards. No move ends the episode well."""
    return [
        Group(
            Problem("?", None, {}, "here"),
            [
                Rollout([1], 0, [place], [math.log(chance)], "stop", reward=reward, correct=False, is_distinct=True)
                for place, (chance, reward) in enumerate(replies)
            ],
            labels={"role": role},
        )
        for role, replies in roles
    ]


def test_a_move_is_right_if_none_of_its_role_earned_more():
    groups = moves(("tool", [(0.5, 0), (0.1, 1)]), ("plan", [(0.5, 0), (0.1, 2)]), ("plan", [(0.5, 0), (0.1, 1)]))
    assert [sample.advantage for sample in favour_best_found(groups, credit(groups, RLOO))] == [0, 2, 0, 4, -1, 1]


def test_a_sure_move_is_not_pushed_down_because_its_episode_is_unsolved():
    groups = moves(("tester", [(0.9, 1), (0.9, 1)]), ("tester", [(0.9, 2), (0.9, 2)]))
    for rollout in rollouts_of(groups):
        rollout.is_distinct, rollout.correct = False, rollout.reward == 2
    assert not any(sample.advantage for sample in add_unlikelihood(groups, credit(groups, RLOO))[0])


def test_a_teams_short_moves_have_distinct_candidates_unless_its_methods_are_compared():
    team = {"team.use": "helpers:Digits", "team.turns": 1, "team.transcripts": 8}
    run = etude.train(**JOB | team, steps=1, out="run")
    assert sizes(run) == (True, 8, 8)
    made = [move for episode in RunFolder(run.path).transcripts.rows() for move in episode["moves"]]
    assert made
    assert all(len({each["text"] for each in move["candidates"]}) >= 7 for move in made)
    arms = arm_settings(team | {"rollout.max_tokens": 1}, {}, make_arms([], ["team.method=at-grpo,grpo"]))
    assert {(c.objective.use, c.rollout.distinct) for c in map(load_config, arms.values())} == {("rloo", False)}
