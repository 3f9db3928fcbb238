"""The default curator's payoff: its mathematics, what it keeps out of a batch, and what it tells the user."""

import json
import math
import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import make_curriculum
from small_runs import lay_out, outcome

import etude
from etude import EtudeError
from etude.algorithms.curricula import kernel_regression
from etude.algorithms.curricula.agreement import MIN_SPREAD, CommonReplies, agreement, flaky_reply
from etude.algorithms.curricula.kernel_regression import KernelRegression
from etude.algorithms.curricula.suspects import DISPUTED, FLAKY, GUESSED
from etude.config import load_config
from etude.types import Group, Problem, Rollout, rollouts_of

WORDS = [f"{start}{end}" for start in ("car", "bal", "lim", "pa", "ho") for end in ("d", "ance", "it", "yment")]
NONE_COMMON = CommonReplies()


def reply(number, chance, reward, weight=1.0):
    own = {"text": str(number), "reward": float(reward), "correct": reward == 1, "weight": weight}
    return Rollout([0], 0, [number], [math.log(chance)], "stop", **own)


def test_agreement_has_the_sign_and_size_of_the_gain_from_sharpening_the_policy():
    rng = np.random.default_rng(0)
    for _ in range(20):
        chances, rewards = rng.dirichlet([1] * 5), rng.random(5)
        group = Group(None, [reply(n, p, r, 5 * p) for n, (p, r) in enumerate(zip(chances, rewards, strict=True))])
        gain = (np.average(rewards, weights=chances ** (1 + 1e-6)) - chances @ rewards) / 1e-6
        spreads = [math.sqrt(chances @ (each - chances @ each) ** 2) for each in (rewards, np.log(chances))]
        assert agreement(group, NONE_COMMON) == pytest.approx(gain / spreads[0] / (spreads[1] + MIN_SPREAD), abs=1e-4)


def test_some_groups_say_nothing_and_a_flaky_one_says_zero():
    assert agreement(Group(None, [reply(1, 0.5, 1), reply(2, 0.5, 0)]), NONE_COMMON) is None
    assert agreement(Group(None, [reply(1, 0.5, 1), reply(2, 0.1, 1)]), NONE_COMMON) is None
    assert agreement(Group(None, [reply(1, 1e-10, 1), reply(2, 1e-12, 0)]), NONE_COMMON) is None
    assert agreement(Group(None, [reply(1, 0.5, 1), reply(1, 0.5, 0), reply(2, 0.1, 0)]), NONE_COMMON) == 0
    assert not flaky_reply(Group(None, [reply(1, 0.5, 1), reply(1, 0.5, 0.9), reply(2, 0.1, 0)]))
    answered = Group(None, [reply(1, 0.5, 1), reply(1, 0.5, 0)])
    answered.rollouts[0].inserted = {1: [5]}
    assert not flaky_reply(answered)


def test_favouring_the_commonest_right_choice_is_no_agreement_but_reading_the_problem_is():
    def group(place, first):
        return Group(Problem("?", None, {}, place), [reply(1, first, 1), reply(2, 1 - first, 0)])

    common = CommonReplies()
    common.observe([group("one row", 0.8)] * 5)
    assert agreement(group("new", 0.8), common) > 0.5
    common.observe([group(place, 0.8) for place in "ab"])
    assert agreement(group("new", 0.7), common) < 0 < 0.5 < agreement(group("new", 0.97), common)


def test_the_regression_and_its_left_out_predictions_are_those_of_solving_each_system(monkeypatch):
    monkeypatch.setattr(kernel_regression, "WINDOW", 14)
    generator, model = torch.Generator().manual_seed(0), KernelRegression()
    features, new = torch.randn(18, 5, generator=generator), torch.randn(3, 5, generator=generator)
    targets = features[:, 0] + 0.3 * torch.randn(18, generator=generator)
    for part in torch.arange(18).split(6):
        model.add(features[part], targets[part])
    x, y, ages = features[4:].double().numpy(), targets[4:].double().numpy(), np.repeat([2, 1, 0], 6)[4:]
    spread = x.std(0) + kernel_regression.MIN_SPREAD * np.median(x.std(0))
    errors = np.array([np.corrcoef(column, y)[0, 1] for column in x.T]) * math.sqrt(14) * x.std(0) / spread
    scale = np.sqrt(1 + kernel_regression.RELEVANCE * (errors**2 - kernel_regression.CHANCE).clip(0)) / spread
    noise = kernel_regression.RIDGE * np.exp(ages / kernel_regression.MEMORY)

    def likeness(a, b):
        a, b = (a - x.mean(0)) * scale, (b - x.mean(0)) * scale
        return math.exp(kernel_regression.SHARPNESS * (a @ b / np.linalg.norm(a) / np.linalg.norm(b) - 1))

    def predicted(point, known):
        system = [[likeness(x[i], x[j]) + noise[i] * (i == j) for j in known] for i in known]
        return y.mean() + np.linalg.solve(system, y[known] - y.mean()) @ [likeness(point, x[i]) for i in known]

    every = list(range(14))
    assert model.predict(new).tolist() == pytest.approx([predicted(point, every) for point in new.numpy()], abs=1e-4)
    left_out = [predicted(x[i], every[:i] + every[i + 1 :]) for i in every]
    assert model.left_out().tolist() == pytest.approx(left_out, abs=1e-4)


def attempt(problem, rng):
    """A group. On a sound problem the right reply is likelier than any other, and on a hard one it is not."""
    kind, right = problem.row["kind"], problem.row["right"]
    chances = {
        "guessed": [0.5 + (lean := rng.uniform(0.05, 0.25)), 0.5 - lean],
        "sure": [0.96, 0.04],
        "hard": [0.15] * 5 + [0.1] * 2 + [0.05],
    }.get(kind)
    chances = chances or [0.55, 0.2, 0.15, 0.1]
    drawn = rng.choices(range(len(chances)), chances, k=8)
    rewards = [rng.random() < 0.5 if kind == "flaky" else n == right for n in drawn]
    first = (
        0 if kind in ("guessed", "sure") else 10 * int(problem.place.split()[1])
    )  # The others' replies are their own.
    return Group(problem, [reply(first + n, chances[n], reward) for n, reward in zip(drawn, rewards, strict=True)])


def bank_of(*kinds):
    rng, bank = random.Random(0), []
    for number in range(1500):
        kind = rng.choice(kinds)
        right = {"guessed": rng.random() < 0.35, "hard": rng.randrange(8), "sure": rng.random() < 0.1}.get(kind, 0)
        text = f"{kind}: " * (kind != "sound") + " ".join(rng.choices(WORDS, k=6))
        bank.append(Problem(text, None, {"kind": kind, "right": int(right)}, f"row {number}"))
    return bank


def practise(curator, steps, seed=0):
    rng, drawn = random.Random(seed), []
    for _ in range(steps):
        drawn += curator.draw(8)
        curator.observe([attempt(problem, rng) for problem in drawn[-8:]], None)
    return drawn


def curator_on(bank, **settings):
    return make_curriculum(load_config({"rollout.problems": 8} | settings), bank)


@pytest.mark.parametrize(("kind", "reason"), [("flaky", FLAKY), ("guessed", GUESSED)])
def test_problems_that_only_look_half_solved_are_seldom_drawn_and_are_listed(kind, reason):
    bank = bank_of("sound", "sound", kind)
    curator, blind = curator_on(bank), curator_on(bank, **{"curriculum.payoff": "none"})
    ours, theirs = (Counter(problem.row["kind"] for problem in practise(each, 40)[160:]) for each in (curator, blind))
    assert ours[kind] < 25 < 40 < theirs[kind]
    listed = list(curator.suspects())
    assert {suspect.problem.row["kind"] for suspect in listed} == {kind}
    assert reason in {suspect.reason for suspect in listed}
    assert len(listed) > 300

    again = curator_on(bank)
    again.restore(curator.state())
    assert list(again.suspects()) == listed
    assert practise(again, 3, seed=1) == practise(curator, 3, seed=1)


@pytest.mark.parametrize("kinds", [("sound",), ("guessed",)], ids=["a clean bank", "nothing learned yet"])
def test_with_no_better_problems_to_go_by_none_is_held_back_or_listed(kinds):
    curator = curator_on(bank := bank_of(*kinds))
    practise(curator, 30)
    assert curator.soundness([problem.text for problem in bank]).mean() > 0.98
    assert not list(curator.suspects())


def test_problems_that_are_only_too_hard_are_not_called_broken():
    curator = curator_on(bank_of("sound", "hard"))
    practise(curator, 40)
    assert len(list(curator.suspects())) < 15


def test_a_sure_reply_that_counts_as_wrong_is_listed_if_sure_replies_are_mostly_right():
    bank = bank_of("sure")
    drawn = practise(curator := curator_on(bank), 20)
    listed = {suspect.problem: (suspect.reason, suspect.reply) for suspect in curator.suspects()}
    assert listed == {problem: (DISPUTED, "0") for problem in drawn if problem.row["right"]} != {}
    for problem in bank:
        problem.row["right"] = 1
    practise(curator := curator_on(bank), 20)
    assert not list(curator.suspects())


def test_a_reward_that_only_jitters_is_not_called_flaky():
    curator, rng = curator_on(bank_of("sure", "sound")), random.Random(0)
    for _ in range(10):
        groups = [attempt(problem, rng) for problem in curator.draw(8)]
        for rollout in rollouts_of(groups):
            rollout.reward += rng.gauss(0, 1e-4)
        curator.observe(groups, None)
    assert FLAKY not in {suspect.reason for suspect in curator.suspects()}


def test_a_run_resumes_exactly_once_old_examples_are_being_dropped(monkeypatch):
    monkeypatch.setattr(kernel_regression, "WINDOW", 5)
    settings = {"data": [{"prompt": f"{n}?"} for n in range(40)], "curriculum": {"warmup_steps": 1}}
    etude.train(lay_out(), **settings, out="whole")
    for steps in (4, 6):
        etude.train(lay_out(), **settings, steps=steps)
    assert outcome("run") == outcome("whole")


def test_a_run_lists_a_flaky_rewards_problems_as_text(capsys):
    def coin_on_some(completion, prompt):
        return random.random() < 0.5 if "<b>" in prompt else completion == "1"

    rows = [{"prompt": f"{n}{'<b>' * (n % 2)}?"} for n in range(6)]
    settings = {"data": rows, "reward": coin_on_some, "rollout": {"group": 16, "max_tokens": 1}}
    etude.train(lay_out(), **settings, steps=10, eval={"every": 0})
    listed = list(map(json.loads, Path("run/suspects.jsonl").read_text().splitlines()))
    assert {(row["prompt"], row["reason"]) for row in listed} == {(f"{n}<b>?", FLAKY) for n in (1, 3, 5)}
    assert "3 training problems may be broken" in capsys.readouterr().err
    section = Path("run/report.html").read_text().partition("Training problems that may be broken")[2]
    assert "1&lt;b&gt;?" in section.partition("</table>")[0]


class Accusing(etude.Curriculum):
    def __init__(self, suspects):
        self._suspects = suspects

    def setup(self, run):
        self._problems = run.problems

    def draw(self, count):
        return self._problems[:count]

    def suspects(self):
        return self._suspects(self._problems[0])


def test_a_users_curriculum_may_list_problems_and_is_told_of_a_wrong_form():
    etude.train(lay_out(), steps=1, curriculum=Accusing(lambda problem: [etude.Suspect(problem, "It is odd.")]))
    assert json.loads(Path("run/suspects.jsonl").read_text())["place"] == "sums.jsonl, line 1"
    with pytest.raises(EtudeError, match=r"suspects.* must give a list of etude.Suspect"):
        etude.train(lay_out(), steps=1, curriculum=Accusing(lambda problem: [problem]), out="other")


@pytest.mark.parametrize(
    ("settings", "payoff"),
    [({}, "agreement"), ({"prior": 0}, "improvement"), ({"update": "regression"}, "improvement")],
)
def test_the_papers_settings_give_the_papers_payoff(settings, payoff):
    assert load_config({f"curriculum.{key}": value for key, value in settings.items()}).curriculum.payoff == payoff


def test_a_setting_of_a_network_that_is_not_trained_is_refused():
    with pytest.raises(EtudeError, match=r"curriculum\.lr is for the network"):
        load_config({"curriculum.payoff": "agreement", "curriculum.lr": 0.1})
