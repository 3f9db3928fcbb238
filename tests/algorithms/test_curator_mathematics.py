"""Two-stage sampling, the payoff and the OSMD update, against enumeration and tables."""

import itertools
import math
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from etude.algorithms.curricula.curator import mixed
from etude.algorithms.curricula.networks import EmbeddingHead, hashed_counts
from etude.algorithms.curricula.osmd import Draw, OsmdCurator
from etude.algorithms.curricula.payoff import Improvement
from etude.algorithms.curricula.selection import draw_candidates, draw_exactly, inclusion
from etude.algorithms.curricula.success import SuccessModel
from etude.types import Group, Problem, Rollout, Update

ALL = Improvement(per_token=False, overhead=1)


class Table:
    """A network that is a table, moved by plain gradient steps."""

    def __init__(self, logits, rate=0.0):
        self.logits, self._rate = torch.tensor(logits).requires_grad_(), rate

    def scores(self, texts):
        return self.logits.detach()[[int(text) for text in texts]]

    def train(self, texts, losses):
        for loss in losses:
            [slope] = torch.autograd.grad(loss(self.logits[[int(text) for text in texts]]), self.logits)
            self.logits.data -= self._rate * slope


class Grid:
    """Stands in for a generator, so that an even grid of offsets gives exact probabilities."""

    def __init__(self, offset):
        self.random = lambda: offset
        self.permutation = np.arange


def bank(size):
    return [Problem(str(place), None, {}, "") for place in range(size)]


def curator_of(problems, network, candidates, **settings):
    return OsmdCurator(bank=problems, network=network, candidates=candidates, seed=0, **settings)


def osmd_loss(scores, draw, estimates, prior_logits=None, **settings):
    prior_logits = torch.zeros_like(scores) if prior_logits is None else prior_logits
    return curator_of([], None, 4, **settings).osmd_loss(scores, draw, estimates, prior_logits)


def rollout(token, reward, weight=1.0):
    return Rollout([0], 0, [token], [0.0], "stop", reward=reward if weight else None, weight=weight)


@given(st.lists(st.floats(1e-6, 1), min_size=1, max_size=12), st.data())
def test_inclusion_is_proportional_up_to_certainty(chances, data):
    count = data.draw(st.integers(1, len(chances)))
    found = inclusion(np.array(chances), count)
    low, high = 0, 1e7
    for _ in range(100):
        scale = (low + high) / 2
        low, high = (scale, high) if sum(min(1, scale * chance) for chance in chances) < count else (low, scale)
    assert found == pytest.approx([min(1, high * chance) for chance in chances], rel=1e-6)
    drawn = draw_exactly(found, np.random.default_rng(count))
    assert len(drawn) == len(set(drawn)) == count


def test_the_payoff_estimate_is_unbiased_over_every_set_of_candidates_and_every_draw():
    logits, gains = torch.tensor([3.0, 0.0, -1.0, 0.5, -4.0]).double(), np.array([0.3, -0.2, 0.7, 0.0, 1.1])
    subsets, offsets, mean = list(itertools.combinations(range(5), 3)), (np.arange(1500) + 0.5) / 1500, np.zeros(5)
    for subset in map(np.array, subsets):
        probabilities = inclusion(mixed(logits[subset], 0.3).numpy(), 2)
        for drawn, times in Counter(tuple(draw_exactly(probabilities, Grid(offset))) for offset in offsets).items():
            drawn = np.array(drawn)
            estimates = Draw(list(map(str, subset)), drawn, probabilities[drawn]).estimate(gains[subset[drawn]])
            mean[subset[drawn]] += estimates * times / len(offsets) / len(subsets)
    assert mean == pytest.approx(gains / 5, rel=0.005)


@pytest.mark.parametrize(("size", "warmup_steps"), [(6, 0), (6, 1), (2, 0)])
def test_the_curators_own_draws_are_unbiased_too(size, warmup_steps):
    curator = curator_of(bank(size), Table([2.0, 0, -1, 0.5, -3, 1]), 4, warmup_steps=warmup_steps, floor=0.4)
    mean = np.zeros(size)
    for _ in range(2500):
        places = [int(problem.prompt) for problem in curator.draw(3)]
        np.add.at(mean, places, curator._pending[-1].estimate(np.ones(3)) / 2500)
    assert mean == pytest.approx(1 / size, rel=0.08)


@pytest.mark.parametrize("finish", [(1.0, 1.0, 1.0), (1.0, 0.5, 0.3)], ids=["full", "pair"])
def test_payoffs_sum_to_the_true_improvement(finish):
    """Three problems, three possible replies, groups of three: every group and inclusion pattern is enumerated."""
    rng = np.random.default_rng(0)
    before, rewards = rng.dirichlet([4] * 3, 3), rng.uniform(-1, 2, (3, 3))
    after = (shifted := before * np.exp(rng.normal(0, 0.4, (3, 3)))) / shifted.sum(1, keepdims=True)
    total = 0.0
    for x, replies, kept in itertools.product(
        range(3), itertools.product(range(3), repeat=3), itertools.product([1, 0], repeat=3)
    ):
        chance = before[x, replies].prod() * math.prod(p if k else 1 - p for p, k in zip(finish, kept, strict=True))
        if chance:
            group = Group(
                None, [rollout(y, rewards[x, y], k / p) for y, k, p in zip(replies, kept, finish, strict=True)]
            )
            update = Update(
                {}, lambda rollouts, x=x: [math.log(after[x, r.tokens[0]] / before[x, r.tokens[0]]) for r in rollouts]
            )
            total += chance * ALL([group], update, rng)[0] / 3
    assert total == pytest.approx(((after - before) * rewards).sum() / 3)


def test_rescoring_a_subset_costs_what_was_allowed_and_is_unbiased():
    groups = [Group(None, [rollout(n, 1.0), rollout(n + 10, float(n < 2)), rollout(n + 20, n / 9)]) for n in range(10)]
    groups.append(Group(None, [rollout(0, 1.0) for _ in range(3)]))
    asked = []

    def log_ratios(rollouts):
        asked.extend(rollouts)
        return [math.sin(rollout.tokens[0]) / 10 for rollout in rollouts]

    rng, partial = np.random.default_rng(0), Improvement(per_token=False, overhead=0.06)
    exact = ALL(groups, Update({}, log_ratios), rng)
    assert len(asked) == 30  # Not the group with equal rewards.
    asked.clear()
    mean = np.mean([partial(groups, Update({}, log_ratios), rng) for _ in range(2000)], 0)
    assert len(asked) / 2000 == pytest.approx(0.06 * (1.5 * 33 + 3 * 30), rel=0.02)
    assert mean == pytest.approx(exact, abs=0.12 * np.abs(exact).max())


def test_a_tiny_change_keeps_its_digits_and_the_geometric_mean_divides_by_length():
    long, short = Rollout([0], 0, [1] * 4, finish="stop", reward=1.0), rollout(1, 0.0)
    update, rng = Update({}, lambda _: [4e-14, -1e-14]), np.random.default_rng(0)
    assert ALL([Group(None, [long, short])], update, rng)[0] / 1e-14 == pytest.approx(2.5)
    assert Improvement(True, 1)([Group(None, [long, short])], update, rng)[0] / 1e-14 == pytest.approx(1)


def test_unclipped_the_loss_is_minus_the_expected_estimate_and_the_clip_stops_only_further_gain():
    logits, estimates = torch.tensor([1.0, 0.0, -1.0, 0.3], requires_grad=True), torch.tensor([2.0, -1.0])
    draw, chances = Draw([], np.array([0, 2]), np.array([0.5, 0.5])), mixed(logits, 0.1)
    assert osmd_loss(logits, draw, estimates, clip=9).item() == pytest.approx(-(chances[[0, 2]] @ estimates).item())
    # Both were drawn with 1/4. The first is now far likelier, and the second far less likely.
    assert not torch.autograd.grad(osmd_loss(logits, draw, estimates), logits)[0].any()
    slopes = torch.autograd.grad(osmd_loss(logits, draw, -estimates), logits)[0]
    assert slopes[0] > 0 > slopes[2]


@pytest.mark.parametrize("temperature", [None, 0.3], ids=["osmd", "regression"])
def test_it_follows_a_drifting_best_arm(temperature):
    settings = {"floor": 0.1, "entropy": 0.1, "epochs": 2, "regression_temperature": temperature}
    curator, rng = curator_of(bank(8), Table([0.0] * 8, rate=0.5), 6, **settings), np.random.default_rng(0)
    for best in (2, 7, 0, 5):
        for _ in range(160):
            problems = curator.draw(2)
            spreads = [max(0, rng.normal(1.0 if int(p.prompt) == best else 0.2, 0.2)) for p in problems]
            groups = [Group(p, [rollout(0, 0.0), rollout(1, s)]) for p, s in zip(problems, spreads, strict=True)]
            curator.observe(groups, None)
        chances = mixed(curator.logits([str(arm) for arm in range(8)]), 0.1)
        assert chances[best] > 0.4


def test_with_a_prior_the_loss_is_that_of_the_summed_logits_and_pulls_toward_the_prior():
    own, prior = torch.tensor([1.0, 0.0, -1.0, 0.3]), torch.tensor([0.0, -2.0, -0.5, -4.0])
    draw, estimates = Draw([], np.array([0, 2]), np.array([0.5, 0.5])), torch.tensor([2.0, -1.0])
    p, q = (own + prior).softmax(0), prior.softmax(0)
    expected = -mixed(own + prior, 0.1)[[0, 2]] @ estimates + 0.3 * (p * (p / q).log()).sum()
    assert osmd_loss(own, draw, estimates, prior, clip=9, entropy=0.1, prior=2).item() == pytest.approx(expected.item())


def test_the_prior_favours_the_half_solved_and_payoffs_overrule_it():
    def trained(payoff_of):
        success = SuccessModel(Table([0.0] * 4, rate=0.5), 2)
        settings = {"entropy": 0.03, "epochs": 2, "prior": 2, "success": success}

        def improvement(groups, *_):
            return np.array([payoff_of[int(group.problem.prompt)] for group in groups], float)

        improvement.metrics = {}
        curator = curator_of(bank(4), Table([0.0] * 4, rate=0.2), 4, improvement=improvement, **settings)
        for _ in range(100):
            solved = [(problem, (0, 2, 3, 4)[int(problem.prompt)]) for problem in curator.draw(2)]
            curator.observe([Group(p, [rollout(n, float(n < right)) for n in range(4)]) for p, right in solved], None)
        return curator.logits(list("0123")).argsort(descending=True).tolist()

    assert trained([0, 0, 0, 0])[:2] == [1, 2]
    assert trained([0, 0.1, 1, 0])[:2] == [2, 1]


@pytest.mark.parametrize("seed", range(3))
def test_the_prior_finds_the_few_problems_that_are_ever_solved(seed):
    rng = np.random.default_rng(seed)
    easy = rng.random(400) < 0.15
    texts = ["".join(rng.choice(list("abcdefg "), int(rng.normal(130 if own else 240, 30)))) for own in easy]
    success = SuccessModel(EmbeddingHead(hashed_counts, 0.01, seed), 2)
    for _ in range(20):
        solved = [(place, rng.binomial(8, 0.1 * easy[place])) for place in rng.choice(400, 8)]
        groups = [
            Group(Problem(texts[place], None, {}, ""), [rollout(n, float(n < right)) for n in range(8)])
            for place, right in solved
        ]
        success.observe(groups)
    logits = success.logits(texts)
    assert easy[logits.topk(30).indices].mean() > 0.7
    assert logits.sigmoid()[~easy].mean() < 0.03


@pytest.mark.parametrize("noise", [0, 0.05])
def test_the_prior_counts_noisy_right_replies_and_not_partial_credit(noise):
    rng, success = np.random.default_rng(0), SuccessModel(Table([0.0] * 3, rate=1.0), 2)
    earned = [[0, 0, 1, 1], [0.4, 0.4, 0.6, 0.6], [0, 0, 0, 0]]
    for _ in range(60):
        replies = [[Rollout([0], 0, [1], text=str(r), reward=rng.normal(r, noise)) for r in own] for own in earned]
        success.observe([Group(problem, own) for problem, own in zip(bank(3), replies, strict=True)])
    assert success.logits(list("012")).sigmoid().tolist() == pytest.approx([0.5, 0, 0], abs=0.1)


def test_partial_credit_is_no_success_even_where_it_is_far_commoner():
    success = SuccessModel(Table([0.0] * 16), 2)
    earned = [[0, 0.2, 1, 1]] + [[0, 0.1, 0.2, 0.2 + n / 150] for n in range(15)]
    groups = [Group(p, [rollout(*r) for r in enumerate(own)]) for p, own in zip(bank(16), earned, strict=True)]
    assert success.observe(groups).tolist() == [0.5] + [0] * 15


def test_where_each_problem_has_its_own_offset_the_prior_favours_the_groups_that_teach():
    success = SuccessModel(Table([0.0] * 6, rate=1.0), 2)
    earned = [[0, 1], [2, 3], [4, 5], [1, 1], [3, 3], [5, 5]]
    for _ in range(60):
        success.observe([Group(p, [rollout(*r) for r in enumerate(earned[int(p.prompt)])]) for p in bank(6)])
    assert success.logits(list("012345")).sigmoid().tolist() == pytest.approx([0.5] * 3 + [0] * 3, abs=0.1)


def test_it_neither_learns_while_dormant_nor_chooses_while_warming_up():
    table = Table([0.7] + [0.0] * 7, rate=0.1)
    curator, seen = curator_of(bank(8), table, 8, dormant_steps=2, warmup_steps=2), []
    for _ in range(5):
        before = table.logits.tolist()
        groups = [Group(p, [rollout(0, 0.0), rollout(1, 1.0 + n)]) for n, p in enumerate(curator.draw(2))]
        curator.observe(groups, None)
        seen.append((table.logits.tolist() != before, curator.metrics["curriculum/breadth"] < 0.99))
    assert seen == [(False, False)] * 2 + [(True, False)] * 2 + [(True, True)]


def test_a_step_reads_only_its_candidates_even_of_a_bank_too_large_to_hold():
    class Endless:
        reads = 0

        def __len__(self):
            return 10**12

        def __getitem__(self, place):
            self.reads += 1
            return Problem(str(place % 3), None, {}, "")

    endless = Endless()
    curator_of(endless, Table([0.0] * 3), 32).draw(4)
    assert endless.reads == 32
    assert len(set(draw_candidates(10**12, 32, 4, np.random.default_rng(0)))) == 32


def test_a_batch_that_is_drawn_ahead_is_paid_for_its_own_problems():
    table = Table([0.0] * 8, rate=0.5)
    curator, rng = curator_of(bank(8), table, 8, regression_temperature=1), np.random.default_rng(0)
    waiting = [curator.draw(3)]
    for _ in range(30):
        waiting.append(curator.draw(int(rng.integers(2, 5))))
        curator.observe([Group(p, [rollout(0, 0.0), rollout(1, float(p.prompt == "5"))]) for p in waiting.pop(0)], None)
    assert table.logits.nonzero().flatten().tolist() == [5]
