"""What a user gets who names no method: the guided curator, and an allocator that shares its predictor."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
from small_runs import lay_out, outcome
from toy_world import CHANCES, ToyWorld

import etude
from etude import EtudeError
from etude.allocation.full import Full
from etude.config import load_config
from etude.credit import credit
from etude.jobs.comparing import compare_job
from etude.methods import make_allocator, make_curriculum
from etude.types import Problem, Update, rollouts_of

PLAIN = {"curriculum": "uniform", "allocation": "full"}


def methods(telling=True, **settings):
    """On a bank in which a problem's sign, if it is `telling`, says how often the problem is solved."""
    rng = random.Random(0)
    kinds = rng.choices(range(len(CHANCES)), [10, 10, 1, 10], k=5000)
    signs = ["+-*/"[kind] if telling else "+" for kind in kinds]
    bank = [
        Problem(sign.join(rng.choices("0123456789", k=4)), None, {"kind": kind}, "")
        for kind, sign in zip(kinds, signs, strict=True)
    ]
    config = load_config(settings)
    curriculum = make_curriculum(config, bank)
    return curriculum, make_allocator(config, curriculum)


def play(curriculum, allocator, steps):
    world, batches = ToyWorld(), []
    for _ in range(steps):
        batches.append(allocator.collect(curriculum.draw, world, world))
        curriculum.observe(batches[-1], Update({}, None))
    return world, batches


def test_the_allocator_skips_the_flat_groups_that_the_curator_had_to_draw_and_adds_no_bias():
    world, batches = play(*methods(), steps=60)
    groups = [group for batch in batches[20:] for group in batch]
    teaching = [group for group in groups if group.problem.row["kind"] == CHANCES.index(0.5)]
    flat = [group for group in groups if group.problem.row["kind"] != CHANCES.index(0.5)]
    assert len(teaching) / len(groups) > 5 / 31
    assert np.mean([group.weight > 0 for group in teaching]) > 0.95
    assert np.mean([group.weight > 0 for group in flat]) < 0.5
    for group in groups:
        assert {bool(rollout.tokens) for rollout in group.rollouts} == {group.weight > 0}

    # Weighted, the groups that ran stand for all that were drawn, and give those groups' own advantages.
    assert np.mean([group.weight for group in flat]) == pytest.approx(1, abs=0.15)
    signal = sum(sample.advantage * (sample.rollout.reward or 0) for sample in credit(groups, "leave-one-out"))
    whole = sum(8 * np.var([world.reward(rollout) for rollout in group.rollouts], ddof=1) for group in groups)
    assert signal == pytest.approx(whole, rel=0.03)


def test_where_the_text_tells_nothing_every_rollout_is_finished():
    _, batches = play(*methods(telling=False), steps=30)
    assert all(rollout.finish for batch in batches for rollout in rollouts_of(batch))


@pytest.mark.parametrize("settings", [{"objective.use": "dapo"}, {"curriculum.use": "pcl"}, {"team.use": "plan-path"}])
def test_auto_is_full_where_it_would_be_biased_or_has_no_predictor(settings):
    assert isinstance(methods(**settings)[1], Full)


def test_a_team_draws_evenly_unless_told_otherwise():
    assert load_config({"team.use": "plan-path"}).curriculum.use == "uniform"
    assert load_config({"team.use": "plan-path", "curriculum.use": "guided"}).curriculum.use == "guided"
    assert load_config({}).curriculum.use == "guided"


@pytest.mark.parametrize("recorded", [True, False], ids=["recorded", "from before they were settings"])
def test_a_run_that_began_with_the_plain_methods_goes_on_with_them(recorded):
    job = lay_out()
    etude.train(job, out="whole", **PLAIN)
    etude.train(job, steps=2, **PLAIN)
    if not recorded:
        manifest = json.loads(Path("run/manifest.json").read_text())
        del manifest["settings"]["curriculum.use"], manifest["settings"]["allocation.use"]
        Path("run/manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(EtudeError, match=r"curriculum\.use was 'uniform' and is now 'guided'"):
        etude.train(job, curriculum="guided")
    etude.train(job)
    assert outcome("run") == outcome("whole")


def test_a_comparison_that_was_made_with_the_plain_methods_still_counts_as_finished(capsys):
    job = lay_out()
    etude.train(job, out="both/base/seed-0", **PLAIN)
    compare_job(job, {"out": "both"}, {"base": {}}, [0], 1)
    assert "0 of 1 runs to train" in capsys.readouterr().err
