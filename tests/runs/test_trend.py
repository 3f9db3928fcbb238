"""How often a run's direction is named rightly, on simulated evaluations whose true curve is known."""

from collections import Counter

import numpy as np
import pytest
from scipy.stats import norm

from etude.runs.trend import Direction, direction_of, held_out_curve, paired_margin
from etude.training.evaluation import interval

STALLED, RUNS = {Direction.LEVEL, Direction.FLAT, Direction.WORSE}, 100


def directions(truth, problems, is_paired):
    """A problem is as hard at each evaluation as at the last, but for some chance."""
    rng, found = np.random.default_rng(0), Counter()
    for _ in range(RUNS):
        difficulty, rows, scores = rng.normal(size=problems), [], {}
        for step in range(0, 101, 20):
            right = (0.92 * difficulty + 0.39 * rng.normal(size=problems) < norm.ppf(truth(step / 100))).tolist()
            rows.append({"step": step, "eval_accuracy": np.mean(right), "eval_pass@1_interval": interval(right, 1)})
            scores[step] = {"accuracy": right}
        curve = held_out_curve(rows, scores if is_paired else {})
        found[direction_of(curve, curve.lately(), is_stuck=False)] += 1
    return found


@pytest.mark.parametrize("is_paired", [True, False])
@pytest.mark.parametrize(
    ("truth", "right"),
    [
        (lambda done: 0.4, Direction.FLAT),
        (lambda done: 0.2 + 0.45 * min(1, done / 0.3), Direction.LEVEL),
        (lambda done: 0.2 + 0.45 * done, Direction.IMPROVING),
        (lambda done: 0.7 - abs(done - 0.5) * 0.7, Direction.WORSE),
    ],
)
def test_with_a_hundred_problems_the_direction_is_mostly_named_and_seldom_wrongly(truth, right, is_paired):
    found = directions(truth, 100, is_paired)
    assert found[right] >= 0.7 * RUNS
    assert found[right] + found[Direction.UNCLEAR] >= 0.93 * RUNS


@pytest.mark.parametrize("problems", [6, 30, 100])
def test_a_slow_rise_that_noise_hides_is_seldom_called_levelled_off(problems):
    found = directions(lambda done: 0.4 + 0.15 * done, problems, is_paired=True)
    assert sum(found[direction] for direction in STALLED) <= 0.1 * RUNS


def test_a_few_problems_that_agree_do_not_look_certain():
    assert paired_margin([0] * 3, [1] * 3, 1) > 1
    assert 0 < paired_margin([0] * 100, [0] * 100, 1) < 0.03
    assert paired_margin([0, None], [None, 1], 1) is None
