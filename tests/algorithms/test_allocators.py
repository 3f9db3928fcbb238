"""The allocators as wholes: in a world where the truth is known, and in real runs."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import RLOO
from small_runs import lay_out, outcome
from tiny_models import make_learner, make_policy, make_samples, relative_error, take_gradient
from toy_world import CHANCES, ToyWorld

import etude
from etude import EtudeError
from etude.algorithms.allocation.design import Draws, Forecast
from etude.algorithms.allocation.dynamic import Dynamic
from etude.algorithms.allocation.pair import Pair, Plan
from etude.algorithms.allocation.vip import Vip
from etude.algorithms.credit import credit
from etude.config import load_config
from etude.runs.metrics import batch_metrics
from etude.types import Group, Rollout, rollouts_of

STEPS = 50
MIDDLING = CHANCES.index(0.5)


def history(world, allocator, steps=STEPS, *shape):
    return [(world.collect(allocator, *shape), allocator.metrics) for _ in range(steps)]


def chance_by_kind(batches):
    rollouts = [rollout for groups, _ in batches for rollout in rollouts_of(groups)]
    return [np.mean([r.probability for r in rollouts if r.prompt == [kind]]) for kind in range(len(CHANCES))]


@pytest.mark.parametrize("draws", [Draws.ROLLOUTS, Draws.BOTH])
@pytest.mark.parametrize("reward", [float, lambda right: 250.0 * right - 1000], ids=["0 or 1", "other"])
def test_tokens_go_where_rewards_differ_and_meet_the_budget_without_bias(draws, reward):
    world = ToyWorld(reward)
    batches = history(world, Pair(Plan(0.5, draws=draws), seed=0))
    rollouts = [rollout for groups, _ in batches for rollout in rollouts_of(groups)]
    share = world.tokens / sum(map(world.length, rollouts))
    logged_share = batches[-1][1]["allocation/spent_so_far"]
    assert logged_share == pytest.approx(0.5 + 0.5 * 2 / STEPS, abs=0.015)
    # What was not finished can only be estimated, and less well where whole groups are dropped.
    assert logged_share == pytest.approx(share, abs=0.05 if draws is not Draws.ROLLOUTS else 0.03)
    chances = chance_by_kind(batches[20:])
    assert chances.pop(MIDDLING) > 0.9 > 0.45 > max(chances)
    assert min(rollout.probability for rollout in rollouts) >= 0.05 - 1e-12
    assert batches[-1][1]["predictor/skill"] == pytest.approx(1 - 0.25 / 4 / (0.375 * 0.625), abs=0.12)

    span = reward(True) - reward(False)
    logged = np.mean([batch_metrics(groups)["reward"] for groups, _ in batches])
    assert logged == pytest.approx(np.mean([world.reward(rollout) for rollout in rollouts]), abs=0.06 * span)
    samples = [sample for groups, _ in batches for sample in credit(groups, RLOO)]
    # A right answer's advantage is 1/2 on average, and it comes in 1/2 of the middling quarter of the groups.
    signal = np.mean([s.advantage * (world.reward(r) == reward(True)) for s, r in zip(samples, rollouts, strict=True)])
    assert signal == pytest.approx(np.mean([r.prompt == [MIDDLING] for r in rollouts]) / 4 * span, rel=0.06)


def test_logged_means_carry_both_weights():
    def rollout(reward, weight, finish="stop"):
        return Rollout([1], 0, [2], [-1.0], finish, reward=reward, weight=weight, details={"own": reward})

    kept = Group(None, [rollout(1.0, 1), rollout(0.0, 2), rollout(None, 0, None)], weight=3)
    groups = [kept, Group(None, [rollout(0.0, 1)]), Group(None, [rollout(None, 0)], weight=0)]
    metrics = batch_metrics(groups)
    assert (metrics["reward"], metrics["reward/own"], metrics["informative"]) == pytest.approx((0.3, 0.3, 0.75))


def test_it_finds_the_rewards_that_vary_when_all_have_room_to():
    """Kinds 0 and 1 always get 0.3, kind 3 always 0.7, and kind 2 anything from 0 to 1."""
    world = ToyWorld()
    world.reward = lambda r: (0.3, 0.3, np.random.default_rng(r.seed).random(), 0.7)[r.prompt[0]]
    chances = chance_by_kind(history(world, Pair(Plan(0.5, draws=Draws.BOTH, length_power=1), seed=0))[30:])
    assert chances.pop(MIDDLING) > 0.85 > 0.3 > max(chances)


def rare_successes():
    world = ToyWorld()
    world.reward = lambda r: float(r.prompt == [MIDDLING] and np.random.default_rng(r.seed).random() < 0.3)
    return world


def test_it_finds_rare_successes_within_a_dozen_steps():
    batches = history(rare_successes(), Pair(Plan(0.33, prefix=0, draws=Draws.BOTH), seed=0), 12)
    assert batches[1][1]["predictor/reward"] < 0.2
    chances = chance_by_kind(batches[6:])
    assert chances.pop(MIDDLING) > 0.55 > 0.35 > max(chances)


def test_a_predictor_is_trusted_from_the_start_until_it_proves_useless():
    good, poor = (
        [metrics["predictor/trust"] for _, metrics in history(world, Pair(Plan(0.33, prefix=0), seed=0), 12)[1:]]
        for world in (rare_successes(), ToyWorld(informative=0))
    )
    assert min(good) > 0.7
    assert poor[0] > 0.5 > 0.25 > poor[-1]


@pytest.mark.parametrize(("power", "ratio"), [(0, 3), (1, 1)])
def test_of_two_groups_that_vary_alike_the_cheaper_is_kept_more_unless_length_counts_as_noise(power, ratio):
    cost = np.array([[10.0] * 8, [90.0] * 8])
    forecast = Forecast(np.full((2, 8), 0.5), np.full((2, 8), 0.25), cost, cost)
    short, long = Plan(0.2, draws=Draws.BOTH, length_power=power).design(forecast, 1, float).keep[:, 0]
    assert short / long == pytest.approx(ratio, rel=0.01)


def test_auto_saves_with_a_good_predictor_and_finishes_everything_with_a_poor_one():
    good, poor = (history(ToyWorld(informative=i), Pair(Plan("auto", draws=Draws.BOTH), 0), 30) for i in (1, 0))
    assert np.mean([metrics["allocation/spent"] for _, metrics in good[15:]]) < 0.65
    assert chance_by_kind(good[15:])[MIDDLING] > 0.98
    assert {metrics["allocation/spent"] for _, metrics in poor} == {1}


@pytest.mark.parametrize("reward", [lambda _: 0.0, lambda _: None], ids=["all equal", "all unscored"])
def test_rewards_that_say_nothing_break_nothing(reward):
    batches = history(ToyWorld(reward), Pair(Plan(draws=Draws.BOTH), 0), 6, 4, 4)
    assert all(np.isfinite(list(metrics.values())).all() for _, metrics in batches)


@pytest.mark.parametrize("length", [2, 600])
def test_the_prefix_follows_the_replies_length(length):
    batches = history(ToyWorld(length=length), Pair(Plan(), 0), 12)
    assert batches[-1][1]["allocation/prefix"] == pytest.approx(1.25 * length * 0.45 / 6, rel=0.5, abs=0.5)
    assert np.mean([metrics["allocation/spent"] for _, metrics in batches[4:]]) == pytest.approx(0.5, abs=0.06)


def test_a_prefix_that_takes_the_whole_budget_is_an_error_at_the_first_step():
    with pytest.raises(EtudeError, match=r"budget = 0.5 is impossible here.*allocation.prefix = 60"):
        ToyWorld().collect(Pair(Plan(prefix=60), 0))


def test_vip_gives_more_rollouts_where_rewards_vary_and_weights_problems_alike():
    world = ToyWorld()
    batches = history(world, Vip(8, 0.5, 2, seed=0))
    groups = [group for groups, _ in batches[20:] for group in groups]
    sizes = [np.mean([len(g.rollouts) for g in groups if g.problem.row["kind"] == kind]) for kind in range(4)]
    assert sizes.pop(MIDDLING) > 6 > 3 > max(sizes)
    assert batches[-1][1]["allocation/spent_so_far"] == pytest.approx(0.52, abs=0.02)
    assert len({round(group.weight * len(group.rollouts), 9) for group in batches[-1][0]}) == 1


def test_dynamic_fills_the_batch_and_pays_for_what_it_drops():
    world = ToyWorld()
    groups = world.collect(Dynamic(6, max_batches=20), 6)
    kept = [group for group in groups if not group.dropped]
    assert len(groups) > len(kept) >= 6
    assert all(group.dropped == (len({r.reward for r in group.rollouts}) == 1) for group in groups)
    assert world.tokens == sum(len(rollout.tokens) for rollout in rollouts_of(groups))
    assert len(credit(groups, RLOO)) == 8 * len(kept)
    assert len(ToyWorld(lambda _: 1.0).collect(Dynamic(6, max_batches=3), 6)) == 18


def test_the_kl_term_carries_the_inclusion_weight():
    policy, gradients = make_policy(), []
    learner = make_learner(policy, kl=0.5)
    [sample, *_] = make_samples()
    for weight in (1.0, 3.0):
        sample.weight, sample.advantage = weight, 0.0
        learner.accumulate([sample], {sample: torch.tensor(sample.logprobs, device=policy.device)})
        gradients.append(take_gradient(policy))
    assert relative_error(gradients[1], 3 * gradients[0]) < 1e-5


@pytest.mark.parametrize("allocation", ["pair", "two-level", "vip", "dynamic"])
def test_an_extended_run_equals_an_unbroken_one(allocation):
    job = lay_out()
    settings = {"allocation": allocation, "rollout": {"max_tokens": 30, "group": 8}, "eval": {"every": 1}}
    rows = etude.train(job, out="whole", **settings).metrics
    for steps in (0, 1, 3, 6):
        etude.train(job, steps=steps, **settings)
    assert outcome("run") == outcome("whole")
    if allocation != "dynamic":
        assert {"predictor/brier", "predictor/calibration_error"} < set(rows[-1])
        assert rows[2]["allocation/spent"] == 1 > rows[-1]["allocation/spent_so_far"]


def test_a_budget_of_one_trains_as_full_does():
    job = lay_out()
    etude.train(job, out="full")
    etude.train(job, allocation={"use": "pair", "budget": 1, "prefix": 2})
    assert outcome("run")[1] == outcome("full")[1]
    for name, weight in outcome("full")[2].items():
        np.testing.assert_allclose(outcome("run")[2][name], weight, atol=1e-5)


def test_abandoned_prefixes_count_as_tokens_and_are_neither_scored_nor_shown():
    scored = []

    def length(completion_ids, **_):
        scored.extend(map(len, completion_ids))
        return [float(len(ids)) for ids in completion_ids]

    run = etude.train(
        lay_out(),
        steps=5,
        data={"eval": None},
        reward={"use": length, "check": False},
        rollout={"max_tokens": 30},
        allocation={"use": "pair", "prefix": 2},
    )
    assert 0 < len(scored) < 5 * 12
    assert run.metrics[-1]["tokens"] == sum(scored) + 2 * (5 * 12 - len(scored))
    samples = [json.loads(line) for line in Path("run/samples.jsonl").read_text().splitlines()]
    assert len(samples) == len(scored)
    assert min(sample["probability"] for sample in samples) < 1


def test_a_biased_objective_is_pointed_out(capsys):
    etude.train(lay_out(), steps=1, allocation="pair", objective="dapo")
    assert "pair's gradient is biased" in capsys.readouterr().err


def test_a_budget_that_starves_the_batch_is_pointed_out(capsys):
    etude.train(lay_out(), allocation={"use": "pair", "budget": 0.06, "prefix": 0})
    assert "of rollouts that allocation.budget let finish" in capsys.readouterr().err


def test_a_token_limit_ends_a_run_with_an_evaluation_and_can_be_raised():
    job = lay_out()
    rows = etude.train(job, token_limit=150, eval={"every": 0}).metrics
    assert rows[-2]["tokens"] < 150 <= rows[-1]["tokens"]
    assert "eval_accuracy" in rows[-1]
    assert etude.train(job, eval={"every": 0}).metrics[-1]["step"] == 6


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use": "pair", "budget": 0.1, "floor": 0.2}, "budget = 0.1 is impossible, since allocation.floor = 0.2"),
        ({"use": "two-level", "budget": 0.01}, "budget = 0.01 is impossible"),
        ({"use": "pair", "prefix": 128}, "with allocation.prefix = 128 takes at least 52.5%"),
        ({"use": "vip", "budget": 0.2}, "must be 0.25 to 1"),
        ({"use": "vip", "budget": "auto"}, "Only pair and two-level take 'auto'"),
        ({"prefix": 0.1}, "tokens, not a share"),
        ({"budget": 50}, 'at most 1, or "auto"'),
        ({"budget": True}, 'at most 1, or "auto"'),
        ({"floor": 0}, "allocation.floor = 0"),
    ],
)
def test_impossible_settings_are_named(settings, message):
    with pytest.raises(EtudeError, match=re.escape(message)):
        load_config({f"allocation.{key}": value for key, value in settings.items()})
