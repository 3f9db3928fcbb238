"""The curator, `guided` and `pcl`, under rewards as users shape them."""

import random
from collections import Counter

import numpy as np
import pytest
from helpers import make_curriculum

from etude.algorithms.curricula.reward_scale import contrast
from etude.config import load_config
from etude.runs.events import events
from etude.types import Group, Problem, Rollout, Update

# By its sign, how often a problem is solved and how long its replies are.
KINDS = {"+": (1.0, 10), "-": (0.5, 20), "*": (0.0, 80), "/": (0.0, 40)}


def play(use, reward, steps=40, kinds=lambda step: KINDS):
    """Each step's signs, and the curriculum's metrics. `reward` takes whether a reply is right, and its length."""
    rng = random.Random(0)
    bank = [Problem(rng.choice([*KINDS]).join(rng.choices("0123456789", k=4)), None, {}, "") for _ in range(2000)]
    config = load_config({"curriculum.use": use, "rollout.problems": 16})
    curriculum, drawn, rows = make_curriculum(config, bank), [], []
    for step in range(steps):
        groups = [Group(problem, []) for problem in curriculum.draw(config.rollout.problems)]
        for group in groups:
            chance, usual = kinds(step)[group.problem.prompt[1]]
            for _ in range(8):
                right, length = rng.random() < chance, rng.randint(usual // 2, usual)
                group.rollouts.append(Rollout([0], 0, [1] * length, finish="stop", reward=reward(right, length)))
        curriculum.observe(groups, Update({}, lambda rollouts: [1e-3 * len(r.tokens) for r in rollouts]))
        drawn.append([group.problem.prompt[1] for group in groups])
        rows.append({"step": step} | curriculum.metrics)
    return drawn, rows


def shares(drawn):
    counts = Counter(sign for batch in drawn for sign in batch)
    return {sign: counts[sign] / counts.total() for sign in KINDS}


@pytest.mark.parametrize("use", ["curator", "guided", "pcl"])
def test_scale_and_offset_change_no_draw(use):
    plain = play(use, lambda right, _: float(right), 20)[0]
    assert (
        play(use, lambda right, _: 1e4 * right - 3e5, 20)[0] == play(use, lambda right, _: right / 999, 20)[0] == plain
    )


SHAPES = {
    "length": lambda right, length, rng: right - 0.03 * length,
    "long": lambda right, length, rng: right - 2.0 * (length > 60),
    "bonus": lambda right, length, rng: right + 0.03 * length,
    "outliers": lambda right, length, rng: rng.choice([-1e6, 1e6]) if rng.random() < 0.005 else float(right),
    "noise": lambda right, length, rng: right + rng.gauss(0, 0.15),
}


@pytest.mark.parametrize(
    ("use", "shape"),
    [(use, name) for use in ("curator", "guided") for name in SHAPES]
    + [("pcl", name) for name in ("long", "outliers", "noise")],
)
def test_it_finds_the_problems_that_teach(use, shape):
    rng = random.Random(1)
    drawn, _ = play(use, lambda right, length: SHAPES[shape](right, length, rng))
    assert shares(drawn[20:])["-"] > 0.6


@pytest.mark.parametrize(("use", "most"), [("curator", 0.65), ("guided", 0.5)])
def test_where_most_problems_teach_no_kind_is_starved(use, most):
    kinds = {"+": (0.5, 10), "-": (0.1, 10), "*": (0.9, 10), "/": (0.0, 10)}
    drawn, _ = play(use, lambda right, _: float(right), kinds=lambda _: kinds)
    assert 0.12 < min(shares(drawn[10:]).values()) <= max(shares(drawn[10:]).values()) < most


@pytest.mark.parametrize("use", ["curator", "guided"])
def test_choosing_stops_when_it_does_no_better_than_even_draws(use):
    def kinds(step):
        return KINDS if step < 8 else dict.fromkeys(KINDS, (0.02, 20))

    _, rows = play(use, lambda right, _: float(right), 70, kinds)
    stop = next(row for row in rows if row.get("curriculum/gave_up"))
    assert rows[9]["curriculum/chosen"] > 0.5
    assert rows[4]["curriculum/even_teach"] == pytest.approx(0.25, abs=0.12)
    assert not any(row["curriculum/chosen"] for row in rows[stop["step"] + 1 : stop["step"] + 20])
    assert "went back to even draws" in events(stop)[0]
    assert not any(row.get("curriculum/gave_up") for row in play(use, lambda right, _: float(right))[1])


def group_of(rewards, lengths, texts="abcd"):
    rollouts = [Rollout([0], 0, [1] * n, text=t, reward=r) for r, n, t in zip(rewards, lengths, texts, strict=True)]
    return Group(Problem("?", None, {}, ""), rollouts)


def test_contrast_is_the_spread_that_neither_length_nor_noise_explains():
    rewards = [1.0, 0.9, 0.9, -5.0]
    assert contrast(group_of(rewards, [1, 2, 3, 9]), 0) == pytest.approx(np.std(rewards, ddof=1))
    assert contrast(group_of(rewards, [1, 2, 3, 9]), -1) == 0
    assert contrast(group_of([1, 0, 0, 0], [3] * 4), -1) == 0.5
    assert contrast(group_of([1, 0, 1, 0], [3] * 4, "aabb"), 0) == 0
    assert contrast(group_of([1, 1, 0, 0], [3] * 4, "aabb"), 0) == pytest.approx(3**-0.5)
