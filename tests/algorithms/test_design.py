"""The design problem, against enumeration and a general convex solver."""

import itertools
import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.optimize import minimize

from etude.algorithms.allocation.design import (
    OVERHEAD,
    Design,
    Draws,
    Forecast,
    SecondMoment,
    most_efficient,
    within_budget,
)
from etude.algorithms.allocation.sharing import tree_tokens
from etude.algorithms.allocation.vip import group_sizes
from etude.allocation import pair_advantages

FLOOR = 0.08


def make_forecast(seed, groups=4, size=4):
    """Groups from hopeless to middling, of unlike lengths, with some rollouts that have ended."""
    rng = np.random.default_rng(seed)
    mean = 1 / (1 + np.exp(rng.normal(0, 4, (groups, 1)) + rng.normal(0, 1.5, (groups, size))))
    cost = rng.uniform(5, 60, (groups, 1)) * rng.uniform(0.3, 2, mean.shape) * (rng.random(mean.shape) > 0.1)
    return Forecast(mean, mean * (1 - mean), cost, cost + 4)


def slow_moment(forecast, keep, finish):
    total = 0.0
    for p, n, q, pi in zip(forecast.mean, forecast.length, keep, finish, strict=True):
        for i, j in itertools.permutations(range(len(p)), 2):
            total += n[i] * (p[i] * (1 - p[j]) + p[j] * (1 - p[i])) / (pi[i] * pi[j] * q[0])
        for i, j, k in itertools.permutations(range(len(p)), 3):
            total += n[i] * (p[i] * (1 - p[j]) * (1 - p[k]) + (1 - p[i]) * p[j] * p[k]) / (pi[i] * q[0])
    return total


def general_solution(forecast, draws, tokens=None, fixed=0.0):
    """By SLSQP in log-probabilities, where the problem is convex: the least V, or the least V × cost."""
    groups, size = forecast.cost.shape

    def split(logs):
        return np.exp(logs[:groups, None]), np.exp(logs[groups:].reshape(groups, size))

    def log_spend(logs):
        keep, finish = split(logs)
        own = forecast.own_share * (keep * finish * forecast.cost).sum()
        return math.log(fixed + own + (keep * forecast.shared).sum())

    constraints = [{"type": "ineq", "fun": lambda logs: np.log(np.multiply(*split(logs)) / FLOOR).ravel()}]
    if tokens:
        constraints.append({"type": "ineq", "fun": lambda logs: math.log(tokens) - log_spend(logs)})
    result = minimize(
        lambda logs: math.log(slow_moment(forecast, *split(logs))) + (0 if tokens else log_spend(logs)),
        np.zeros(groups * (size + 1)),
        method="SLSQP",
        bounds=[(-9 if draws is not Draws.ROLLOUTS else 0, 0)] * groups
        + [(0 if draws is Draws.GROUPS else -9, 0)] * (groups * size),
        constraints=constraints,
        options={"maxiter": 300, "ftol": 1e-8},
    )
    assert result.success
    return math.exp(result.fun)


@pytest.mark.parametrize("levels", [(0.0, 1.0), (-2.0, 0.5, 3.0)])
def test_v_is_the_estimators_second_moment(levels):
    rng, size, keep = np.random.default_rng(0), 4, 0.6
    odds, finish, norms = rng.dirichlet([3] * len(levels), size), rng.uniform(0.2, 1, size), rng.uniform(1, 9, size)
    finished = np.array(list(itertools.product([0, 1], repeat=size)))
    chances = np.where(finished, finish, 1 - finish).prod(1)
    exact = 0.0
    for picks in itertools.product(range(len(levels)), repeat=size):
        rewards = torch.tensor([levels[pick] for pick in picks], dtype=torch.float64)
        advantages = pair_advantages(rewards, torch.tensor(finished), torch.tensor(finish)).numpy() / keep
        exact += keep * odds[range(size), picks].prod() * chances @ advantages**2 @ norms
    mean = odds @ levels
    forecast = Forecast(mean[None], (odds @ np.square(levels) - mean**2)[None], norms[None], norms[None])
    found = SecondMoment(forecast)(Design(np.array([[keep]]), finish[None]))
    assert found / (size - 1) ** 2 == pytest.approx(exact)


@pytest.mark.parametrize("draws", [Draws.ROLLOUTS, Draws.BOTH])
@pytest.mark.parametrize(("seed", "share"), [(0, 0.5), (1, 0.25), (2, 0.12), (3, 0.8), (4, 0.35), (5, 0.2)])
def test_the_solver_agrees_with_a_general_one(seed, share, draws):
    forecast = make_forecast(seed)
    tokens = share * forecast.cost.sum()
    design = within_budget(forecast, tokens, FLOOR, draws)
    assert 0.995 * tokens <= design.spend(forecast.cost) <= tokens
    assert (design.keep * design.finish).min() >= FLOOR - 1e-12
    assert max(design.keep.max(), design.finish.max()) <= 1
    assert (design.finish[forecast.cost == 0] == 1).all()
    best = general_solution(forecast, draws, tokens)
    assert slow_moment(forecast, design.keep, design.finish) == pytest.approx(best, rel=0.005)


@pytest.mark.parametrize("draws", [Draws.ROLLOUTS, Draws.BOTH])
@pytest.mark.parametrize("seed", range(2))
def test_auto_agrees_with_a_general_solver(seed, draws):
    forecast = make_forecast(seed)
    design, fixed = most_efficient(forecast, 64, FLOOR, draws), 64 + OVERHEAD * (64 + forecast.cost.sum())
    found = slow_moment(forecast, design.keep, design.finish) * (fixed + design.spend(forecast.cost))
    assert found == pytest.approx(general_solution(forecast, draws, fixed=fixed), rel=0.002)


@pytest.mark.parametrize("draws", list(Draws))
@pytest.mark.parametrize("seed", range(2))
def test_with_shared_tokens_no_design_has_less_noise_for_the_engines_work(seed, draws):
    plain = make_forecast(seed)
    forecast = replace(plain, own_share=0.3, shared=0.2 * plain.cost.sum(1, keepdims=True) + [[0], [90], [5], [30]])
    design = within_budget(forecast, tokens := 0.4 * forecast.cost.sum(), FLOOR, draws)
    assert 0.99 * tokens <= design.spend(forecast.cost) <= tokens
    best = general_solution(forecast, draws, design.work(forecast))
    assert slow_moment(forecast, design.keep, design.finish) == pytest.approx(best, rel=0.005)


@pytest.mark.parametrize("seed", range(10))
def test_a_groups_nodes_are_those_of_its_prefix_tree(seed):
    rng, prefix = np.random.default_rng(seed), seed % 3
    replies = [rng.integers(2, size=rng.integers(1, 7)).tolist() for _ in range(seed + 1)]
    nodes = Counter(tuple(reply[:end]) for reply in replies for end in range(prefix + 1, len(reply) + 1))
    assert tree_tokens(replies, prefix) == (list(nodes.values()).count(1), len(nodes))


@pytest.mark.parametrize("seed", range(20))
def test_two_level_is_never_worse_than_pair(seed):
    forecast = make_forecast(seed, groups=12, size=8)
    tokens, moment = (0.1 + seed / 25) * forecast.cost.sum(), SecondMoment(forecast)
    pair, two_level = (moment(within_budget(forecast, tokens, FLOOR, draws)) for draws in (Draws.ROLLOUTS, Draws.BOTH))
    assert two_level <= pair * 1.003


def test_when_all_look_alike_two_level_keeps_whole_groups_and_auto_finishes_everything():
    same = np.ones((6, 8))
    forecast = Forecast(same / 2, same / 4, 30 * same, 34 * same)
    design = within_budget(forecast, 15 * same.size, FLOOR, draws=Draws.BOTH)
    assert (design.keep, design.finish) == (pytest.approx(0.5, rel=0.01), pytest.approx(1))
    assert most_efficient(forecast, 4 * same.size, FLOOR, Draws.BOTH).spend(forecast.cost) == forecast.cost.sum()


@pytest.mark.parametrize("draws", [Draws.ROLLOUTS, Draws.BOTH])
def test_the_floor_holds_when_the_tokens_cannot(draws):
    forecast = make_forecast(0)
    design = within_budget(forecast, -10, FLOOR, draws)
    assert design.spend(forecast.cost) == pytest.approx(FLOOR * forecast.cost.sum())


def test_draws_have_the_stated_probabilities_for_each_pair_and_a_tight_count_of_groups():
    rng = np.random.default_rng(0)
    design = Design(np.array([[0.2], [1.0], [0.55], [0.75]]), rng.uniform(0.3, 1, (4, 3)))
    cost = rng.uniform(1, 9, (4, 3))
    kept, finished = design.draw(cost, rng, 8000)
    assert set(kept.sum((1, 2))) == {2, 3}
    assert finished.mean(0) == pytest.approx(design.keep * design.finish, abs=0.02)
    both = design.keep[:, 0] * design.finish[:, 0] * design.finish[:, 1]
    assert (finished[..., 0] & finished[..., 1]).mean(0) == pytest.approx(both, abs=0.02)


def test_vips_sizes_follow_its_formula_within_the_tokens():
    variance, cost = np.array([1e-4, 0.01, 0.04, 0.25]), np.array([10.0, 10, 20, 10])
    # At λ = 1/900, 1 + sqrt(variance / λ) is 1.3, 4, 7 and 16.
    assert group_sizes(variance, cost, 320, 12, np.full(4, 0.5)).tolist() == [2, 4, 7, 12]
