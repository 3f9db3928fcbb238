"""What a user gets who names no method: the curator, and an allocator that shares its predictor."""

import random

import numpy as np
import pytest
from helpers import RLOO
from scipy.optimize import minimize
from toy_world import CHANCES, ToyWorld

import etude
from etude.algorithms.allocation.skipping import Skipping, chances_of_keeping
from etude.algorithms.credit import credit
from etude.algorithms.registry import Registry
from etude.config import load_config
from etude.protocols import Run
from etude.types import Problem, Update, rollouts_of

UPDATE = Update({}, lambda rollouts: [0.01 * (rollout.reward - 0.5) for rollout in rollouts])


def methods(telling=True, size=5000, **settings):
    """On a bank in which a problem's sign, if it is `telling`, says how often the problem is solved."""
    rng = random.Random(0)
    kinds = rng.choices(range(len(CHANCES)), [10, 10, 1, 10], k=size)
    signs = ["+-*/"[kind] if telling else "+" for kind in kinds]
    bank = [
        Problem(sign.join(rng.choices("0123456789", k=4)), None, {"kind": kind}, "")
        for kind, sign in zip(kinds, signs, strict=True)
    ]
    config = load_config({"rollout.problems": 16} | settings)  # As many as the toy world draws.
    registry, run = Registry(), Run(config, bank)
    curriculum, objective = (
        registry.curriculum(config.curriculum.use, run),
        registry.objective(config.objective.use, run),
    )
    return curriculum, registry.allocator(config.allocation.use, Run(config, bank, None, curriculum, objective))


def play(curriculum, allocator, steps, reward=float):
    world, batches = ToyWorld(reward), []
    for _ in range(steps):
        batches.append(world.collect(allocator, curriculum=curriculum))
        curriculum.observe(batches[-1], UPDATE)
    return world, batches


BOTH = pytest.mark.parametrize("settings", [{}, {"curriculum.use": "guided"}], ids=["curator", "guided"])


@BOTH
def test_the_allocator_skips_some_flat_groups_that_the_curriculum_had_to_draw(settings):
    _, batches = play(*methods(**{"curriculum.candidates": 128} | settings), steps=60)
    groups = [group for batch in batches[20:] for group in batch]
    teaching = [group for group in groups if group.problem.row["kind"] == CHANCES.index(0.5)]
    flat = [group for group in groups if group.problem.row["kind"] != CHANCES.index(0.5)]
    assert len(teaching) / len(groups) > 5 / 31
    assert np.mean([group.weight > 0 for group in teaching]) > 0.95
    assert np.mean([group.weight > 0 for group in flat]) < 0.9
    for group in groups:
        assert {bool(rollout.tokens) for rollout in group.rollouts} == {group.weight > 0}


def test_skipping_adds_no_bias_even_when_the_predictions_are_wrong():
    world, rng = ToyWorld(length=1), np.random.default_rng(0)
    allocator = Skipping(lambda problems: rng.random(len(problems)) ** 2, 0.2)
    groups = [group for _ in range(900) for group in world.collect(allocator)]
    assert np.mean([group.weight > 0 for group in groups]) < 0.9
    signal = sum(sample.advantage * (sample.rollout.reward or 0) for sample in credit(groups, RLOO))
    whole = sum(8 * np.var([world.reward(rollout) for rollout in group.rollouts], ddof=1) for group in groups)
    assert signal == pytest.approx(whole, rel=0.05)
    lengths = [world.length(rollout) for rollout in rollouts_of(groups)]
    assert allocator.metrics["allocation/spent_so_far"] == pytest.approx(world.tokens / sum(lengths), rel=0.02)


@pytest.mark.parametrize("seed", range(5))
def test_the_chances_of_keeping_are_those_that_a_general_solver_finds(seed):
    variances = np.random.default_rng(seed).random(8) ** 6

    def noise_by_cost(keep):
        return np.log((variances / keep).sum() * (len(keep) + keep.sum()))

    best = minimize(noise_by_cost, np.full(8, 0.5), bounds=[(0.05, 1)] * 8, tol=1e-14).x
    assert chances_of_keeping(variances, 0.05) == pytest.approx(best, abs=1e-3)


@pytest.mark.parametrize(
    ("size", "reward"),
    [(60, float), (5000, lambda right: right + random.random())],
    ids=["small bank", "no flat groups"],
)
def test_where_choosing_is_risky_or_needless_it_is_plain_training(size, reward):
    ours, plain = (
        play(*methods(size=size, **settings), 15, reward)[1] for settings in ({}, {"curriculum.use": "uniform"})
    )
    assert [[(own.problem, own.weight) for own in batch] for batch in ours] == [
        [(own.problem, 1) for own in batch] for batch in plain
    ]


@BOTH
def test_restored_methods_go_on_to_skip_the_same_groups(settings):
    first, second = (methods(**{"curriculum.candidates": 128} | settings) for _ in range(2))
    play(*first, 30)
    for old, new in zip(first, second, strict=True):
        new.restore(old.state())
    one, other = ([(g.problem, g.weight) for batch in play(*own, 5)[1] for g in batch] for own in (first, second))
    assert one == other
    assert any(weight == 0 for _, weight in one)


@BOTH
def test_where_the_text_tells_nothing_every_rollout_is_finished(settings):
    _, batches = play(*methods(telling=False, **settings), steps=30)
    assert all(rollout.finish for batch in batches for rollout in rollouts_of(batch))


@pytest.mark.parametrize("settings", [{"objective.use": "dapo"}, {"curriculum.use": "pcl"}, {"team.use": "plan-path"}])
def test_auto_is_full_where_it_would_be_biased_or_has_no_predictor(settings):
    assert type(methods(**settings)[1]) is etude.Allocator


@pytest.mark.parametrize("size", [60, 5000])
def test_until_the_default_chooses_it_draws_as_uniform_does_and_a_small_bank_is_never_chosen_from(size):
    ours, even = (
        [[group.problem for group in batch] for batch in play(*methods(size=size, **settings), 25)[1]]
        for settings in ({}, {"curriculum.use": "uniform"})
    )
    assert ours[:5] == even[:5]
    assert (ours == even) == (size == 60)
